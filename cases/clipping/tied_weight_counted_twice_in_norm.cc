#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {
namespace {

// One weight has two names. Rank 0 uses it as the embedding and rank 1 as the output layer, as two stages would.
struct Tied : nn::Module {
  explicit Tied(const Run& run)
      : embedding(register_parameter("embedding", run.tensor({0, 0}))),
        output(register_parameter("output", embedding)) {}

  // The mean of the two gradients is {3, 4}.
  at::Tensor loss(const Run& run) const {
    return run.rank() == 0 ? embedding.dot(run.tensor({6, 0})) : output.dot(run.tensor({0, 8}));
  }

  at::Tensor embedding;
  at::Tensor output;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/NVIDIA/Megatron-LM/pull/7227",
      .symptom = "With a tied embedding on two ranks, the gradient norm is too large and steps are clipped needlessly.",
      .cause = "Both copies of the one parameter go into the sum of squares."};
  static constexpr double kLimit = 6;  // The limit is above the norm, and below that of two copies.
  const auto one_step = [](Run& run, const std::function<double(Tied&)>& step) {
    Tied model(run);
    run.observe("norm", step(model));
    run.observe("weights", model.embedding);
  };
  const auto with_a_trainer = [=](bool sharded) {
    return [=](Run& run) {
      one_step(run, [&](Tied& model) {
        SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = kLimit});
        const auto loss = [&](const Batch&) { return model.loss(run); };
        return trainer_for(run, model, optimizer, loss, {.sharded = sharded}).train_batch({}).step.value().grad_norm();
      });
    };
  };

  Check& check = failure.add("each_parameter_counts_once", Recipe::kModelled);
  check.no_witness = "it takes pipeline stages under Megatron's FSDP, which runs only on GPUs";
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.equal("norm", 5);
    expect.values("weights", {-3, -4});
  };
  check.reported = [=](Run& run) {
    one_step(run, [&](Tied& model) {
      const at::Tensor copy = run.rank() == 0 ? model.embedding : model.output;
      model.loss(run).backward();
      upstream::average_gradients(run, {copy});
      const at::Tensor squares = copy.grad().square().sum();
      run.ranks()->collectives().all_reduce(squares).wait();
      copy.grad().mul_((kLimit / squares.sqrt()).clamp_max(1));
      torch::optim::SGD({copy}, 1).step();
      return squares.sqrt().item<double>();
    });
  };
  check.symptom = {.violates = {"norm", "weights"},
                   .shows = [](Expect& shown) { shown.equal("norm", std::sqrt(50), {.relative = 1e-6}); }};
  check.fixed = with_a_trainer(/*sharded=*/false);
  check.also.push_back({.name = "a sharded optimizer, as in the report", .arm = with_a_trainer(/*sharded=*/true)});
}

}  // namespace ampguard::harness
