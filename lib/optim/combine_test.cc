// A combination with a member that is not ampguard's steps as its members would by hand, under one clip.
#include <torch/torch.h>

#include <sstream>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/on_ranks.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

// This optimizer has a class of options of its own, and a count of steps that only Stateful saves.
struct Fading : torch::optim::Optimizer, Stateful {
  struct Options : torch::optim::OptimizerCloneableOptions<Options> {
    explicit Options(double lr) : rate(lr) {}
    double get_lr() const override { return rate; }
    void set_lr(double lr) override { rate = lr; }
    double rate;
  };
  Fading(const Tensors& weights, double rate, std::shared_ptr<bool> breaks = std::make_shared<bool>())
      : Optimizer(weights, std::make_unique<Options>(rate)), fails(std::move(breaks)) {}
  at::Tensor step(LossClosure /*closure*/ = nullptr) override {
    TORCH_CHECK(!*fails, "out of order");
    ++steps;
    for (auto& group : param_groups()) {
      for (const at::Tensor& weight : group.params())
        weight.data().sub_(weight.grad(), group.options().get_lr() / static_cast<double>(steps));
    }
    return {};
  }
  NamedTensors state_dict() const override { return {{"steps", torch::tensor(steps)}}; }
  void load_state_dict(const NamedTensors& saved) override {
    steps = saved["steps"].item<int64_t>();
    TORCH_CHECK(!std::exchange(*fails, false), "out of order");
  }

  int64_t steps = 0;
  std::shared_ptr<bool> fails;
};

// The gradients are the batch, whose numbers are exact in every type, so narrow weights can be held to fp32 ones.
struct ThreeWeights : torch::nn::Module {
  explicit ThreeWeights(at::Device device) {
    for (const char* name : {"a", "b", "c"})
      all.push_back(register_parameter(name, torch::linspace(0.3, 0.9, 4).to(device)));
  }
  at::Tensor loss(const Batch& batch) const { return (torch::stack(all).to(at::kFloat) * batch[0]).sum(); }
  at::Tensor values() const { return torch::stack(all).detach().cpu(); }
  Tensors only(size_t index) const { return {all[index]}; }

  Tensors all;
};

class Combinations : public LibraryTest {
 protected:
  using Model = std::shared_ptr<ThreeWeights>;
  static Model make_model() { return std::make_shared<ThreeWeights>(device()); }
  static Batch batch(int64_t step) {
    return {
        (torch::arange(12).view({3, 4}).mul(step + 2).remainder(7) - 2.5).mul(step % 2 == 0 ? 1 : 0x1p-4).to(device())};
  }
  static LossFunction loss_of(const Model& model) {
    return [model](const Batch& given) { return model->loss(given); };
  }
  static CombinedStockOptimizer three_kinds(const Model& model,
                                            std::shared_ptr<bool> fails = std::make_shared<bool>()) {
    return combine(torch::optim::Adagrad(model->only(0), 0.1), Fading(model->only(1), 0.2, std::move(fails)),
                   AdamW(model->only(2), {.lr = 0.05, .amsgrad = true, .max_grad_norm = 1.0}));
  }
  static void step_alone(const Model& model, torch::optim::Optimizer& optimizer, int64_t step) {
    optimizer.zero_grad();
    model->loss(batch(step)).backward();
    optimizer.step();
  }
  // Takes the steps of three_kinds() with LibTorch alone. The rates are halved after every `halve_every` steps.
  static at::Tensor by_hand(int64_t steps, int64_t halve_every = 100) {
    const Model model = make_model();
    torch::optim::Adagrad first(model->only(0), 0.1);
    Fading second(model->only(1), 0.2);
    torch::optim::AdamW third(model->only(2), torch::optim::AdamWOptions(0.05).amsgrad(true));
    for (int64_t step = 0; step < steps; ++step) {
      model->zero_grad();
      model->loss(batch(step)).backward();
      torch::nn::utils::clip_grad_norm_(model->all, 1.0);
      for (auto* member : std::vector<torch::optim::Optimizer*>{&first, &second, &third}) {
        member->step();
        auto& options = member->param_groups()[0].options();
        if ((step + 1) % halve_every == 0) options.set_lr(options.get_lr() / 2);
      }
    }
    return model->values();
  }

  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Combinations);

// One member's gradient overflows before each good step.
TEST_P(Combinations, StepAsTheirMembersDoByHandOrNotAtAll) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const std::string how : {"step", "scaled step", "scaler", "trainer"}) {
      SCOPED_TRACE(c10::str(type, ", ", how));
      if (how == "step" && type == at::kHalf) continue;  // Gradients that came through fp16 need a scale.
      const Model model = make_model();
      auto optimizer = three_kinds(model);
      cast_weights(*model, type);
      GradScaler scaler(device(), {.init_scale = 1024});
      const auto is_applied = [&](int64_t step, int64_t poisoned) {
        const auto loss = [&](const Batch& given) {
          at::Tensor value = model->loss(given);
          return poisoned < 0 ? value : value + (model->all[poisoned] - model->all[poisoned].detach()).sqrt().sum();
        };
        if (how == "trainer")
          return Trainer(model, optimizer, loss, {.scaler = scaler.options()}).train_batch(batch(step)).step->applied();
        optimizer.zero_grad();
        (how == "step" ? loss(batch(step)) : scaler.scale(loss(batch(step)))).backward();
        if (how == "scaler") {
          scaler.step(optimizer);
          scaler.update();
        } else {
          optimizer.step();
        }
        return optimizer.last_step().applied();
      };
      for (int64_t step = 0; step < 3; ++step) {
        EXPECT_FALSE(is_applied(step, step));
        EXPECT_TRUE(is_applied(step, -1));
      }
      EXPECT_EQ(scaler.state().scale, how.starts_with("scale") ? 1024 / 8 : 1024);
      EXPECT_EQ(model->all[1].scalar_type(), type);
      cast_weights(*model, at::kFloat);
      EXPECT_TENSORS(model->values(), by_hand(3), {.absolute = 1e-6});
    }
  }
}

TEST_P(Combinations, ResumeExactlyFromACheckpointOrFromTorchSave) {
  const auto run = [&](int64_t from, int64_t to, bool by_torch) {
    const Model model = make_model();
    auto optimizer = three_kinds(model);
    cast_weights(*model, at::kBFloat16);
    StepDecay schedule(optimizer, {.step_size = 2, .gamma = 0.5});
    Checkpoint checkpoint = Checkpoint().add("model", model).add("schedule", schedule);
    if (!by_torch) checkpoint.add("optimizer", optimizer);
    if (from > 0) checkpoint.load(scratch / "run");
    if (from > 0 && by_torch) torch::load(optimizer, (scratch / "optimizer").string());
    for (int64_t step = from; step < to; ++step) {
      step_alone(model, optimizer, step);
      schedule.step();
    }
    checkpoint.save(scratch / "run");
    if (by_torch) torch::save(optimizer, (scratch / "optimizer").string());
    cast_weights(*model, at::kFloat);
    return model->values();
  };
  const at::Tensor unbroken = run(0, 6, false);
  EXPECT_TENSORS(unbroken, by_hand(6, 2), {.absolute = 1e-6});
  for (const bool by_torch : {false, true}) {
    run(0, 3, by_torch);
    EXPECT_TENSORS(run(3, 6, by_torch), unbroken);
  }
}

TEST_P(Combinations, AFailedLoadChangesNothingAndAFailedStepIsNotHidden) {
  const Model model = make_model();
  const auto fails = std::make_shared<bool>();
  auto optimizer = three_kinds(model, fails);
  Trainer trainer(model, optimizer, loss_of(model));
  trainer.train_batch(batch(0));
  trainer.save(scratch / "run");
  std::stringstream archive;
  torch::save(optimizer, archive);
  trainer.train_batch(batch(1));
  *fails = true;
  EXPECT_ERROR("out of order", trainer.load(scratch / "run"));
  *fails = true;
  EXPECT_ERROR("out of order", torch::load(optimizer, archive));
  trainer.train_batch(batch(2));
  EXPECT_TENSORS(model->values(), by_hand(3), {.absolute = 1e-6});

  *fails = true;
  EXPECT_ERROR("out of order", trainer.train_batch(batch(3)));
  *fails = false;
  EXPECT_ERROR("load", trainer.train_batch(batch(3)));
  trainer.load(scratch / "run");
  trainer.train_batch(batch(1));
  EXPECT_TENSORS(model->values(), by_hand(2), {.absolute = 1e-6});

  auto other_kind = combine(torch::optim::SGD(model->only(0), 0.1), Fading(model->only(1), 0.2), AdamW(model->only(2)));
  EXPECT_ERROR("another kind of optimizer", Trainer(model, other_kind, loss_of(model)).load(scratch / "run"));
  auto other_order =
      combine(torch::optim::Adagrad(model->only(1), 0.1), Fading(model->only(0), 0.2), AdamW(model->only(2)));
  EXPECT_ERROR("another order", Trainer(model, other_order, loss_of(model)).load(scratch / "run"));
}

// The members have stepped before they are combined, in two stages, and the result is moved.
TEST_P(Combinations, TakeOverStateAndMasters) {
  const Model model = make_model();
  torch::optim::Adagrad first(model->only(0), 0.1);
  Fading second(model->only(1), 0.2);
  AdamW third(model->only(2), {.lr = 0.05, .amsgrad = true});
  Checkpoint().add("first", first).add("second", second);
  cast_weights(*model, at::kBFloat16);
  GradScaler scaler(device(), {.init_scale = 1});
  scaler.scale(model->loss(batch(0))).backward();
  torch::nn::utils::clip_grad_norm_(model->all, 1.0);
  for (auto* member : std::vector<torch::optim::Optimizer*>{&first, &second, &third}) scaler.step(*member);
  scaler.update();

  const auto optimizer =
      std::make_unique<CombinedStockOptimizer>(combine(combine(std::move(first), std::move(second)), std::move(third)));
  optimizer->set_max_grad_norm(1.0);
  for (int64_t step = 1; step < 3; ++step) step_alone(model, *optimizer, step);
  EXPECT_EQ(optimizer->state().size(), 2);
  cast_weights(*model, at::kFloat);
  EXPECT_TENSORS(model->values(), by_hand(3), {.absolute = 1e-6});
}

TEST_P(Combinations, CycleTheMomentumOfEachMemberAndOfAGroupThatIsAddedLater) {
  const auto run = [&](bool is_combined, int64_t from, int64_t to) {
    const Model model = make_model();
    const auto first = [&] { return torch::optim::SGD(model->only(0), torch::optim::SGDOptions(0.1).momentum(0.5)); };
    std::vector<std::unique_ptr<torch::optim::Optimizer>> all;
    if (is_combined) {
      all.push_back(std::make_unique<CombinedStockOptimizer>(first(), AdamW(model->only(1), {.lr = 0.05})));
    } else {
      all.push_back(std::make_unique<torch::optim::SGD>(first()));
      all.push_back(std::make_unique<torch::optim::AdamW>(model->only(1), 0.05));
    }
    std::deque<OneCycle> schedules;
    for (const auto& each : all) schedules.emplace_back(*each, OneCycleOptions{.steps = 8});
    const Checkpoint checkpoint = Checkpoint().add("model", model).add("optimizer", *all[0]).add("cycle", schedules[0]);
    if (from > 0) checkpoint.load(scratch / "run", {.other_groups = true});
    for (int64_t step = from; step < to; ++step) {
      if (step == 2) all.back()->add_param_group(model->only(2));
      for (OneCycle& schedule : schedules) schedule.follow_groups();
      model->zero_grad();
      model->loss(batch(step)).backward();
      for (const auto& each : all) each->step();
      for (OneCycle& schedule : schedules) schedule.step();
    }
    checkpoint.save(scratch / "run");
    return model->values();
  };
  const at::Tensor unbroken = run(true, 0, 6);
  EXPECT_TENSORS(unbroken, run(false, 0, 6), {.absolute = 1e-6});
  run(true, 0, 4);
  EXPECT_TENSORS(run(true, 4, 6), unbroken);
}

TEST_P(Combinations, KeepAnOptionThatTheProgramHasChanged) {
  const Model model = make_model();
  const auto make = [&](double rate, double eps) {
    return combine(Fading(model->only(0), rate), Adam(model->only(1), {.eps = eps}));
  };
  auto earlier = make(0.5, 0.5);
  step_alone(model, earlier, 0);
  Checkpoint().add("optimizer", earlier).save(scratch / "run");
  for (const bool other_rates : {false, true}) {
    auto later = make(0.25, 0.125);
    EXPECT_EQ(Checkpoint().add("optimizer", later).load(scratch / "run", {.other_rates = other_rates}).changed.size(),
              2);
    EXPECT_EQ(later.param_groups()[0].options().get_lr(), 0.25);
    EXPECT_EQ(dynamic_cast<torch::optim::AdamOptions&>(later.param_groups()[1].options()).eps(), 0.125);
  }
}

TEST_P(Combinations, LeaveACompactMemberAsItWouldBeAlone) {
  const auto run = [&](bool is_combined) {
    const Model model = make_model();
    const AdamWOptions options{.lr = 0.05, .compact = true};
    std::unique_ptr<torch::optim::Optimizer> optimizer = std::make_unique<AdamW>(model->only(1), options);
    if (is_combined) {
      optimizer = std::make_unique<CombinedStockOptimizer>(Fading(model->only(0), 0.2), AdamW(model->only(1), options));
    }
    cast_weights(*model, at::kBFloat16);
    for (int64_t step = 0; step < 4; ++step) step_alone(model, *optimizer, step);
    cast_weights(*model, at::kFloat);
    return model->values()[1];
  };
  EXPECT_TENSORS(run(true), run(false));
}

TEST_P(Combinations, RefuseWhatCannotWorkAndLeaveTheMembersAlone) {
  const Model model = make_model();
  torch::optim::SGD stock(model->only(0), 1);
  EXPECT_ERROR("member 1 of combine() is LBFGS", combine(std::move(stock), torch::optim::LBFGS(model->only(1))));
  EXPECT_ERROR("'a', which member 0 has too", combine(std::move(stock), SGD(model->named_parameters())));
  EXPECT_ERROR(
      "max_grad_norm of 1 and another of 2",
      combine(std::move(stock), SGD(model->only(1), {.max_grad_norm = 1}), SGD(model->only(2), {.max_grad_norm = 2})));
  SGD averaged(model->only(1));
  averaged.enable_ema(0.5);
  EXPECT_ERROR("keeps an EMA", combine(std::move(stock), std::move(averaged)));
  Fading scheduled(model->only(1), 1);
  const StepDecay schedule(scheduled, {.step_size = 1});
  EXPECT_ERROR("give those the combination", combine(std::move(stock), std::move(scheduled)));

  auto optimizer = combine(std::move(stock), Fading(model->only(1), 1));
  optimizer.add_param_group({model->only(2), std::make_unique<torch::optim::SGDOptions>(1)});
  const at::Tensor before = model->values();
  EXPECT_ERROR("goes to the last member", step_alone(model, optimizer, 0));
  EXPECT_TENSORS(model->values(), before);
  optimizer.param_groups().pop_back();
  optimizer.add_param_group({model->only(2), std::make_unique<Fading::Options>(2)});
  step_alone(model, optimizer, 0);
  EXPECT_TENSORS(model->values(), before - (batch(0)[0].cpu() * torch::tensor({{1}, {1}, {2}})));
}

// The mean of the two ranks' batches is the batch of by_hand().
TEST_P(Combinations, TrainAndResumeOnRanksButAreNotSharded) {
  on_ranks(2, device(), [](const std::shared_ptr<Ranks>& ranks) {
    const auto path = folder_of_this_test_program() / "combination.safetensors";
    for (int64_t step = 0; step < 3; ++step) {
      const Model model = std::make_shared<ThreeWeights>(ranks->device());
      auto optimizer = three_kinds(model);
      EXPECT_ERROR("sharded", Trainer(model, optimizer, loss_of(model), {.ranks = ranks, .sharded = true}));
      Trainer trainer(model, optimizer, loss_of(model), {.ranks = ranks});
      if (step > 0) trainer.load(path);
      trainer.train_batch({batch(step)[0].to(ranks->device()) + (ranks->rank() == 0 ? 1 : -1)});
      trainer.save(path);
      EXPECT_TENSORS(model->values(), by_hand(step + 1), {.absolute = 1e-6});
    }
  });
}

TEST_P(Combinations, RefuseOneRateForMembersThatDiffer) {
  const Model model = make_model();
  const auto expect_refusals = [&](torch::optim::Optimizer&& optimizer) {
    EXPECT_ERROR("max_lr is one rate for all groups", OneCycle(optimizer, {.steps = 10, .max_lr = 1}));
    EXPECT_ERROR("swa.lr is one rate for all groups",
                 Trainer(model, optimizer, loss_of(model), {.swa = SwaOptions{.lr = 1}}));
  };
  expect_refusals(three_kinds(model));
  expect_refusals(combine(SGD(model->only(0), {.lr = 0.1}), AdamW(model->only(1), {.lr = 0.2})));
}

TEST_P(Combinations, StepNoMemberIfALaterOneRefuses) {
  const Model model = make_model();
  const at::Tensor before = model->values();
  auto optimizer = combine(SGD(model->only(0)), AdamW(model->only(1), {.compact = true}), Fading(model->only(2), 0.2));
  model->loss(batch(0)).backward();
  EXPECT_ERROR("compact state is for BFloat16 weights", optimizer.step());
  EXPECT_TRUE(model->values().equal(before));
}

TEST_P(Combinations, LeaveAFrozenWeightOutOnlyIfNoMemberHasStepped) {
  for (const bool has_stepped : {false, true}) {
    const Scratch scratch;
    const Model model = make_model();
    SGD earlier(model->only(0));
    if (has_stepped) {
      model->loss(batch(0)).backward();
      earlier.step();
      model->zero_grad();
    }
    model->all[0].requires_grad_(false);
    auto optimizer = combine(std::move(earlier), torch::optim::Adagrad(model->only(1)));
    Trainer(model, optimizer, loss_of(model), {.leave_out_frozen = true}).save(scratch / "run");
    EXPECT_EQ(read_checkpoint(scratch / "run").contains("model/a"), has_stepped);
  }
}

}  // namespace
}  // namespace ampguard::testing
