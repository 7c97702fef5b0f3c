#include "cases/upstream/distributed.h"
#include "cases/upstream/python_scaler.h"
#include "harness/case.h"

namespace ampguard::harness {
namespace {

constexpr double kRate = 0.1;
// The loss is unbounded, so the model diverges by design and only the start of the epoch can be compared.
constexpr size_t kComparedBatches = 12;

// The report's model and its 64 rows, with the same fp16 values whatever the type.
struct Scenario {
  Scenario(at::Device device, at::ScalarType type) {
    torch::manual_seed(834);
    model = nn::Sequential(nn::Linear(32, 32), nn::ReLU(), nn::Linear(32, 2));
    model->to(at::kHalf);
    model->to(device, type);
    batches = torch::randn({64, 32}).to(at::kHalf).to(device, type).split(2);
  }

  at::Tensor loss(const at::Tensor& rows) { return model->forward(rows).sum(); }

  nn::Sequential model;
  Tensors batches;
};

NamedTensors as_one_vector(const Tensors& weights) { return {{"", nn::utils::parameters_to_vector(weights)}}; }

NamedTensors fp32_run_on_applied_batches(const Run& run, double max_norm = INFINITY) {
  Scenario plain(at::kCPU, at::kFloat);
  torch::optim::SGD optimizer(plain.model->parameters(), kRate);
  for (size_t batch = 0; batch < kComparedBatches; ++batch) {
    if (!run.steps().at(batch).applied) continue;
    optimizer.zero_grad();
    plain.loss(plain.batches[batch]).backward();
    nn::utils::clip_grad_norm_(plain.model->parameters(), max_norm);
    optimizer.step();
  }
  return as_one_vector(plain.model->parameters());
}

// The batch's two rows are dealt out to the ranks, so of three, one never has any.
void train_fully_sharded(Run& run, double max_norm) {
  Scenario half(run.device(), at::kHalf);
  SGD optimizer(half.model->named_parameters(), {.lr = kRate, .max_grad_norm = max_norm});
  const auto loss = [&](const Batch& batch) {
    const Gathered weights(*half.model);
    // The mean over all rows is then the report's sum over two.
    return Loss(half.loss(batch[0]) * 2 / batch[0].size(0), batch[0].size(0));
  };
  Trainer trainer = trainer_for(run, *half.model, optimizer, loss, {.sharded = true, .wrapped = {half.model.get()}});
  for (const at::Tensor& rows : half.batches) {
    trainer.train_batch({rows.tensor_split(run.ranks()->size())[run.rank()]});
    if (run.steps().size() != kComparedBatches) continue;
    run.observe("steps applied in 12 batches", run.steps_applied());
    run.observe("masters after 12 batches", as_one_vector(optimizer.master_weights().values()));
  }
  const Gathered whole(*half.model);
  run.observe("weights after the epoch", state_of(*half.model));
}

void add_sharded_check(Case& failure, int ranks) {
  // The norm is about 10, so every step is clipped, and a norm over one shard would give another step.
  static constexpr double kMaxNorm = 2;
  Check& check = failure.add(c10::str("d_sharded_over_", ranks), Recipe::kModelled);
  check.ranks = ranks;
  check.expect = [](Expect& expect) {
    expect.above("steps applied in 12 batches", 5);
    expect.equal("masters after 12 batches", fp32_run_on_applied_batches(expect.run(), kMaxNorm), {.norm = 1e-3});
    expect.finite("weights after the epoch");
    expect.same_on_all_ranks("weights after the epoch");
  };
  check.reported = [](Run& run) {
    Scenario half(run.device(), at::kHalf);
    upstream::PythonScaler scaler(run);
    scaler.scale(half.loss(half.batches[0])).backward();
    const at::Tensor shard = upstream::own_shard(*run.ranks(), as_one_vector(half.model->parameters())[""]);
    shard.mutable_grad() =
        upstream::own_shard(*run.ranks(), as_one_vector(gradients_of(*half.model).values())[""]).detach();
    torch::optim::SGD optimizer({shard}, kRate);
    scaler.step(optimizer);
  };
  check.symptom = {.error = "Attempting to unscale FP16 gradients."};
  check.fixed = [](Run& run) { train_fully_sharded(run, kMaxNorm); };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/facebookresearch/fairscale/issues/834",
      .symptom = "With fp16 weights the scaler refuses the gradients: \"Attempting to unscale FP16 gradients.\"",
      .cause =
          "Unscaling in place would flush small fp16 gradients to zero, so the scaler forbids it, and it has no "
          "fp32 masters to unscale into."};

  Check& accepted = failure.add("a_fp16_gradients_are_accepted", Recipe::kModelled);
  accepted.expect = [](Expect& expect) {
    expect.equal("bytes in a weight and in its gradient", torch::tensor({2, 2}));
    expect.above("steps applied in 12 batches", 5);
    expect.equal("masters after 12 batches", fp32_run_on_applied_batches(expect.run()), {.norm = 1e-3});
    expect.finite("weights after the epoch");
  };
  accepted.reported = [](Run& run) {
    Scenario half(run.device(), at::kHalf);
    torch::optim::SGD optimizer(half.model->parameters(), kRate);
    upstream::PythonScaler scaler(run);
    scaler.scale(half.loss(half.batches[0])).backward();
    scaler.step(optimizer);
  };
  accepted.symptom = {.error = "Attempting to unscale FP16 gradients."};
  accepted.fixed = [](Run& run) {
    Scenario half(run.device(), at::kHalf);
    SGD optimizer(half.model->named_parameters(), {.lr = kRate});
    GradScaler scaler(run.device());
    for (const at::Tensor& rows : half.batches) {
      optimizer.zero_grad();
      const at::Tensor loss = half.loss(rows);
      scaler.scale(loss).backward();
      run.record(loss, scaler.step(optimizer));
      scaler.update();
      if (run.steps().size() != kComparedBatches) continue;
      run.observe("steps applied in 12 batches", run.steps_applied());
      run.observe("masters after 12 batches", as_one_vector(optimizer.master_weights().values()));
    }
    const at::Tensor weight = half.model->parameters().front();
    run.observe("bytes in a weight and in its gradient",
                torch::tensor({weight.element_size(), weight.grad().element_size()}));
    run.observe("weights after the epoch", state_of(*half.model));
  };

  // Upstream's fix lets the scaler unscale in fp16, which throws away what scaling saved.
  const auto zeros = [](const Run& run) {
    return torch::zeros({1000}, torch::device(run.device()).dtype(at::kHalf).requires_grad(true));
  };
  const auto loss_of = [](const at::Tensor& weight) { return (weight.to(at::kFloat) * 1e-8).sum(); };
  Check& tiny = failure.add("b_tiny_gradients_reach_the_masters", Recipe::kModelled);
  // Scaled, the gradient is rounded to fp16's 11 bits once. Two steps, so that the first must have been kept.
  tiny.expect = [](Expect& expect) { expect.equal("masters", torch::full({1000}, -2e-8), {.relative = 0x1p-11}); };
  tiny.reported = [=](Run& run) {
    const at::Tensor weight = zeros(run);
    torch::optim::SGD optimizer({weight}, 1);
    upstream::PythonScaler scaler(run, {.unscale_fp16_in_place = true});
    scaler.scale(loss_of(weight)).backward();
    run.observe("scaled gradient", weight.grad());
    scaler.step(optimizer);
    // Even an fp32 master would get only this, at each step.
    run.observe("masters", -2 * weight.grad().to(at::kFloat));
  };
  tiny.symptom = {.violates = {"masters"}, .shows = [](Expect& shown) {
                    shown.above("scaled gradient", 6e-4);
                    shown.equal("masters", torch::zeros({1000}));
                  }};
  tiny.fixed = [=](Run& run) {
    const at::Tensor weight = zeros(run);
    SGD optimizer({{"weight", weight}}, {.lr = 1});
    GradScaler scaler(run.device());
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      const at::Tensor loss = loss_of(weight);
      scaler.scale(loss).backward();
      run.record(loss, scaler.step(optimizer));
      scaler.update();
    }
    run.observe("masters", optimizer.master_weights()["weight"]);
  };

  // That fix also looked for inf in the first tensor only (fairscale's pull request 890).
  static constexpr int kTensors = 4;
  const auto after_inf_in = [](int tensor) { return c10::str("weights after an inf in tensor ", tensor); };
  const auto with_inf_in_each = [=](Run& run, const std::function<void(nn::Module&)>& step) {
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      Scenario half(run.device(), at::kHalf);
      half.loss(half.batches[0]).backward();
      half.model->parameters()[tensor].grad().view(-1)[-1] = INFINITY;
      step(*half.model);
      run.observe(after_inf_in(tensor), state_of(*half.model));
    }
  };
  Check& any_inf = failure.add("c_an_inf_in_any_tensor_skips", Recipe::kModelled);
  any_inf.expect = [=](Expect& expect) {
    const NamedTensors untouched = state_of(*Scenario(at::kCPU, at::kHalf).model);
    for (int tensor = 0; tensor < kTensors; ++tensor) expect.equal(after_inf_in(tensor), untouched);
  };
  any_inf.reported = [=](Run& run) {
    with_inf_in_each(run, [&](nn::Module& model) {
      torch::optim::SGD optimizer(model.parameters(), kRate);
      upstream::PythonScaler(run, {.init_scale = 1, .unscale_fp16_in_place = true, .check_first_tensor_only = true})
          .step(optimizer);
    });
  };
  any_inf.symptom = {.violates = {after_inf_in(1), after_inf_in(2), after_inf_in(3)}};
  any_inf.fixed = [=](Run& run) {
    with_inf_in_each(run, [&](nn::Module& model) {
      SGD optimizer(model.named_parameters(), {.lr = kRate});
      const StepResult step = GradScaler(run.device(), {.init_scale = 1}).step(optimizer);
      run.record({.loss = std::nullopt, .scale = step.scale(), .applied = step.applied()});
    });
  };

  add_sharded_check(failure, 1);
  add_sharded_check(failure, 2);
  add_sharded_check(failure, 3);
}

}  // namespace ampguard::harness
