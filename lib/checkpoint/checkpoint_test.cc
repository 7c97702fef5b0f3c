#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/tensor_memory.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct History : Stateful {
  NamedTensors state_dict() const override { return {{"losses", torch::tensor(losses, at::kDouble)}}; }
  void load_state_dict(const NamedTensors& state) override {
    losses.clear();
    for (const at::Tensor& loss : state["losses"].unbind()) losses.push_back(loss.item<double>());
    if (std::exchange(refuses_once, false)) throw std::runtime_error("not this history");
  }
  std::vector<double> losses;
  bool refuses_once = false;
};

// One optimizer is ours. The other is LibTorch's, on fp16 weights whose masters are in the scaler.
struct Gan {
  explicit Gan(at::Device where) : device(where), scaler(where, {.init_scale = 256, .growth_interval = 3}) {
    checkpoint.add("schedule", schedule).add("maker", maker).add("judge", judge).add("scaler", scaler);
    checkpoint.add("makers", makers)
        .add("judges", judges)
        .add("decay", decay)
        .add("average", average)
        .add("noise", noise);
    checkpoint.add("steps", steps).add("note", note).add("last", last).add("history", history);
  }
  nn::Sequential placed(nn::Sequential model, at::ScalarType type) const {
    model->to(device);
    cast_weights(*model, type);
    return model;
  }
  void train_to(int end) {
    for (; steps < end; ++steps) {
      const Autocast autocast(device, at::kHalf);
      last = maker->forward(torch::randn({6, 2}, noise).to(device));
      judges.zero_grad();
      scaler.scale((judge->forward(last.detach()) - judge->forward(torch::randn({6, 2}, device))).sigmoid().mean())
          .backward();
      scaler.step(judges);
      makers.zero_grad();
      const at::Tensor loss = -judge->forward(last).mean();
      scaler.scale(loss).backward();
      scaler.step(makers);
      scaler.update();
      schedule.step();
      decay.step();
      average.update(makers.master_weights());
      history.losses.push_back(loss.item<double>());
      last = last.detach().cpu();
      note += "x";
      if (steps == 1) maker[0]->parameters()[1].set_requires_grad(false);
    }
  }

  at::Device device;
  nn::Sequential maker =
      placed(nn::Sequential(nn::Linear(2, 4), nn::BatchNorm1d(4), nn::Dropout(), nn::Linear(4, 2)), at::kFloat);
  nn::Sequential judge = placed(nn::Sequential(nn::Linear(2, 4), nn::Tanh(), nn::Linear(4, 1)), at::kHalf);
  AdamW makers{maker->named_parameters(), {.lr = 0.01}};
  torch::optim::Adam judges{judge->parameters(), 0.001};
  OneCycle schedule{makers, {.steps = 10}};
  torch::optim::StepLR decay{judges, 2, 0.5};
  GradScaler scaler;
  WeightAverage average;
  at::Generator noise = at::make_generator<at::CPUGeneratorImpl>(5);
  int steps = 0;
  std::string note;
  at::Tensor last;
  History history;
  Checkpoint checkpoint;
};

class OneCheckpoint : public LibraryTest {
 protected:
  NamedTensors everything(Gan& gan) const {
    gan.checkpoint.save(scratch / "now");
    return read_checkpoint(scratch / "now");
  }
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(OneCheckpoint);

TEST_P(OneCheckpoint, ResumesAGanExactlyFromEachStep) {
  for (int broken_at = 0; broken_at < 5; ++broken_at) {
    Gan unbroken(device());
    unbroken.train_to(broken_at);
    unbroken.checkpoint.save(scratch / "gan");
    unbroken.train_to(7);
    const NamedTensors expected = everything(unbroken);
    Gan resumed(device());
    const LoadReport report = resumed.checkpoint.load(scratch / "gan");
    EXPECT_THAT(report.kept, ::testing::IsSupersetOf({"maker", "judges", "scaler", "history"}));
    EXPECT_THAT(report.changed, ElementsAre());
    resumed.train_to(7);
    EXPECT_TENSORS(everything(resumed), expected) << broken_at;
  }
}

TEST_P(OneCheckpoint, ALoadThatAnyPartRefusesLeavesNoTrace) {
  Gan other(device());
  other.train_to(4);
  other.checkpoint.save(scratch / "other");
  const auto course = [&](bool tries) {
    torch::manual_seed(2);
    Gan gan(device());
    gan.train_to(2);
    gan.history.refuses_once = tries;
    if (tries) {
      EXPECT_THROW(gan.checkpoint.load(scratch / "other"), CheckpointError);
    }
    gan.train_to(4);
    return everything(gan);
  };
  EXPECT_TENSORS(course(/*tries=*/true), course(/*tries=*/false));

  EXPECT_ERROR("its 'maker' is a model, not a number", Checkpoint().add("maker", other.steps).load(scratch / "other"));
  EXPECT_ERROR("already has a part 'maker'", other.checkpoint.add("maker", other.steps));
  EXPECT_ERROR("cannot be named 'a/b'", other.checkpoint.add("a/b", other.steps));
  other.scaler.step(other.makers);
  EXPECT_ERROR("call its update() first", other.checkpoint.save(scratch / "other"));
}

TEST_P(OneCheckpoint, PassesOverOtherPartsOnlyWhenAsked) {
  Gan trained(device());
  trained.train_to(2);
  trained.checkpoint.save(scratch / "gan");
  Gan fresh(device());
  double unsaved = 3;
  const Checkpoint some = Checkpoint().add("maker", fresh.maker).add("unsaved", unsaved);
  EXPECT_ERROR("no part 'unsaved'. To go on all the same, load it with other_parts", some.load(scratch / "gan"));
  const LoadReport report = some.load(scratch / "gan", {.other_parts = true});
  EXPECT_THAT(report.kept, ElementsAre("maker"));
  EXPECT_THAT(report.changed, ::testing::Contains(HasSubstr("judges: it has a part 'judges'")));
  EXPECT_TENSORS(state_of(*fresh.maker), state_of(*trained.maker));
  EXPECT_EQ(unsaved, 3);
}

TEST_P(OneCheckpoint, HoldsTwoTrainersThatTakeTurnsOnSeveralRanks) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const auto course = [&](int64_t end, bool resumes) {
      Slope first(ranks->device());
      Slope second(ranks->device());
      ranks->seed_each_rank(1);
      const auto noisy = [&](Slope& own, Slope& other) {
        return [&](const Batch& /*batch*/) {
          return (own.weight * (other.weight.detach() + torch::rand({1}, ranks->device()))).sum();
        };
      };
      Trainer one(first, first.optimizer, noisy(first, second), {.ranks = ranks});
      Trainer two(second, second.optimizer, noisy(second, first), {.ranks = ranks, .sharded = true});
      int64_t round = 0;
      const Checkpoint both = Checkpoint().add("one", one).add("two", two).add("round", round);
      if (resumes) both.load(scratch / "both");
      while (round++ < end) {
        for (Trainer* trainer : {&one, &two}) trainer->fit(Slope::batches(2), {.epochs = round});
      }
      --round;
      both.save(scratch / "both");
      EXPECT_ERROR("it has no part 'options'", one.load(scratch / "both"));
      return std::pair(first.value(), second.value());
    };
    const auto unbroken = course(3, /*resumes=*/false);
    course(1, /*resumes=*/false);
    EXPECT_EQ(course(3, /*resumes=*/true), unbroken);
  });
}

TEST_P(OneCheckpoint, HoldsAWrappedModelWithItsShardedOptimizer) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const at::Tensor rows = Tagger::rows(8);
    Tagger model(ranks->device());
    Adam optimizer(model.named_parameters());
    Trainer trainer(model, optimizer, model.loss_function(),
                    with_ranks({}, ranks, Split::kModulesToo, model.wrappable()));
    trainer.fit(sampled(rows, 4, ranks));
    const Checkpoint both = Checkpoint().add("model", model).add("optimizer", optimizer);
    both.save(scratch / "both");
    const auto [weights, state] = std::pair(model.whole(), optimizer.state_dict());
    trainer.fit(sampled(rows, 4, ranks), {.epochs = 2});
    const NamedTensors later = model.whole();
    EXPECT_ERROR("belongs to a wrapped module",
                 Checkpoint().add("model", model).load(scratch / "both", {.other_parts = true}));
    EXPECT_TENSORS(model.whole(), later);
    both.load(scratch / "both");
    EXPECT_TENSORS(model.whole(), weights);
    EXPECT_TENSORS(optimizer.state_dict(), state);
  });
}

// Never save this file again: it stands for what users have stored. In it one weight, from 0, has had a step of SGD
// at momentum 0.5 on a gradient of 1, at a quarter of rate 1.
TEST_P(OneCheckpoint, LoadsFormatVersion1) {
  Slope model(device());
  model.optimizer.set_group_options(0, {.momentum = 0.5});
  WarmupConstant schedule(model.optimizer, {.warmup = 4});
  GradScaler scaler(device(), {.init_scale = 8});
  int steps = 0;
  const Checkpoint checkpoint = Checkpoint()
                                    .add("model", model)
                                    .add("optimizer", model.optimizer)
                                    .add("schedule", schedule)
                                    .add("scaler", scaler)
                                    .add("steps", steps);
  const auto step = [&] {
    model.optimizer.zero_grad();
    scaler.scale(model.weight.sum()).backward();
    scaler.step(model.optimizer);
    scaler.update();
    schedule.step();
    ++steps;
  };
  checkpoint.load("lib/testing/saved/parts_v1.safetensors");
  step();
  EXPECT_EQ(model.value(), -0.25 - (0.5 * 1.5));
  EXPECT_EQ(std::pair(steps, scaler.state()), std::pair(2, GradScalerState{.scale = 8, .clean_streak = 2}));
}

// Each file is of a Trainer that has taken one step of torch::optim::SGD, at rate 0.5 with momentum 0.5, on a gradient
// of 1.
TEST_P(OneCheckpoint, LoadsBothCommittedFormsOfAStockOptimizer) {
  for (const std::string form : {"archive", "tensors"}) {
    Slope model(device());
    torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(7).momentum(0.5));
    Trainer trainer(model, optimizer, model.loss_function());
    trainer.load("lib/testing/saved/stock_" + form + "_v1.safetensors");
    trainer.train_batch({torch::ones({1})});
    EXPECT_EQ(model.value(), -0.5 - (0.5 * 1.5)) << form;
  }
}

TEST_P(OneCheckpoint, ResumesEachOfLibTorchsOptimizersAndAClassDerivedFromOne) {
  namespace optim = torch::optim;
  struct Derived : optim::Adam {
    using Adam::Adam;
  };
  using Made = std::shared_ptr<optim::Optimizer>;
  const std::vector<std::function<Made(const Tensors&, double)>> makers = {
      [](const Tensors& all, double rate) {
        return std::make_shared<optim::SGD>(all, optim::SGDOptions(rate).momentum(0.5));
      },
      [](const Tensors& all, double rate) {
        return std::make_shared<optim::Adam>(all, optim::AdamOptions(rate).amsgrad(true));
      },
      [](const Tensors& all, double rate) {
        return std::make_shared<optim::AdamW>(all, optim::AdamWOptions(rate).weight_decay(rate));
      },
      [](const Tensors& all, double rate) {
        return std::make_shared<optim::Adagrad>(all, optim::AdagradOptions(rate).lr_decay(0.5));
      },
      [](const Tensors& all, double rate) {
        return std::make_shared<optim::RMSprop>(all, optim::RMSpropOptions(rate).momentum(0.5).centered(true));
      },
      [](const Tensors& all, double rate) { return std::make_shared<Derived>(all, rate); }};
  for (size_t kind = 0; kind < makers.size(); ++kind) {
    const auto end_of_run = [&](bool resumes) {
      Slope model(device());
      const Made optimizer = makers[kind](model.parameters(), 0.1);
      Trainer trainer(model, *optimizer, model.loss_function());
      for (const float gradient : {9.0F, resumes ? 5.0F : -2.0F}) trainer.train_batch({torch::full({1}, gradient)});
      if (resumes) optimizer->param_groups()[0].options().set_lr(0.9);
      resumes ? static_cast<void>(trainer.load(scratch / "run")) : trainer.save(scratch / "run");
      trainer.train_batch({torch::full({1}, 0.5)});
      return model.value();
    };
    const double unbroken = end_of_run(/*resumes=*/false);
    EXPECT_EQ(end_of_run(/*resumes=*/true), unbroken) << kind;
  }
}

// Its archive can be checked only by loading it, which has to be undone when a later part refuses.
TEST_P(OneCheckpoint, ARefusedLoadLeavesNoTraceInAnOptimizerOfAClassOfTheUsers) {
  struct Derived : torch::optim::SGD {
    using SGD::SGD;
  };
  Slope model(device());
  Derived optimizer(model.parameters(), torch::optim::SGDOptions(1).momentum(0.5));
  History history;
  const Checkpoint checkpoint = Checkpoint().add("optimizer", optimizer).add("history", history);
  const auto step = [&](double gradient) {
    model.weight.mutable_grad() = torch::full({1}, gradient, device());
    optimizer.step();
  };
  step(8);
  checkpoint.save(scratch / "run");
  optimizer.param_groups()[0].options().set_lr(0.5);
  step(2);
  history.refuses_once = true;
  EXPECT_ERROR("not this history", checkpoint.load(scratch / "run"));
  step(1);
  EXPECT_EQ(model.value(), -8 - (0.5 * 6) - (0.5 * 4));
}

TEST_P(OneCheckpoint, AWeightThatWasWrittenSinceTheLastStepIsSavedAsItsOwnMaster) {
  const at::Tensor weight = torch::ones({2}, at::device(device()).dtype(at::kHalf)).requires_grad_();
  SGD optimizer({{"weight", weight}}, {.lr = 0x1p-13});
  weight.mutable_grad() = torch::ones_like(weight);
  optimizer.step();
  weight.detach()[0].fill_(3);
  Checkpoint().add("optimizer", optimizer).save(scratch / "run");
  EXPECT_TENSORS(read_checkpoint(scratch / "run")["optimizer/parameter/weight/master"],
                 torch::tensor({3.0, 1 - 0x1p-13}));
}

TEST_P(OneCheckpoint, HoldsAnOptimizerThatNeedsAClosure) {
  std::vector<double> ends;
  for (const bool resumes : {false, true}) {
    Slope model(at::kCPU);
    torch::optim::LBFGS optimizer(model.parameters(), torch::optim::LBFGSOptions(1).max_iter(2));
    const auto closure = [&] {
      optimizer.zero_grad();
      at::Tensor loss = (model.weight - 3).pow(4).sum();
      loss.backward();
      return loss;
    };
    const Checkpoint checkpoint = Checkpoint().add("model", model).add("optimizer", optimizer);
    if (resumes) {
      checkpoint.load(scratch / "run");
    } else {
      optimizer.step(closure);
      checkpoint.save(scratch / "run");
    }
    optimizer.step(closure);
    ends.push_back(model.value());
  }
  EXPECT_EQ(ends[0], ends[1]);
}

TEST_P(OneCheckpoint, ALoadKeepsNothingOfWhatItRead) {
  // The file has no first step of these groups, so the load has to compare their options after everything is restored.
  const auto group = [&] { return torch::optim::OptimizerParamGroup({torch::zeros({2}, device())}); };
  torch::optim::SGD optimizer({group(), group()}, 0.1);
  std::string note(100000, 'x');
  Checkpoint checkpoint;
  checkpoint.add("optimizer", optimizer).add("note", note).save(scratch / "run");
  const TensorMemory memory;
  checkpoint.load(scratch / "run");
  EXPECT_GT(memory.handed_out(), std::ssize(note));
  EXPECT_LT(memory.held(), std::ssize(note));
}

TEST_P(OneCheckpoint, ATrainerSavesStateOfTheUsersWithItsOwn) {
  for (const int64_t steps : {2, 5}) {
    Slope model(device());
    int64_t told = 0;
    Trainer trainer(model, model.optimizer, model.loss_function(),
                    {.callbacks = {.on_step = [&](const StepResult& /*step*/) { ++told; }},
                     .also_saved = Checkpoint().add("told", told)});
    if (steps == 5) trainer.load(scratch / "run");
    trainer.fit(Slope::batches(3), {.max_steps = steps, .save_to = scratch / "run"});
    EXPECT_EQ(told, steps);
  }
  EXPECT_ERROR("load it with other_parts", Checkpoint().load(scratch / "run"));
}

}  // namespace
}  // namespace ampguard::testing
