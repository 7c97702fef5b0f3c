#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {
namespace {

// This layer keeps the largest input that it has seen, as quantization-aware training does.
struct Observed : nn::Module {
  explicit Observed(const Run& run)
      : layer(register_module("layer", scalar_layer(run, 1))),
        maximum(register_buffer("maximum", run.tensor({-INFINITY}))) {}

  at::Tensor loss(const Batch& batch) {
    maximum.copy_(maximum.maximum(batch[0].max()));
    return layer(batch[0]).sum();
  }

  nn::Linear layer;
  at::Tensor maximum;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/85627",
                    .symptom = "The range of an activation observer leaves out what the other ranks have seen.",
                    .cause = "Buffers are overwritten with rank 0's, and cannot be reduced by a minimum or maximum."};
  const auto batches = [](const Run& run) {
    return std::vector<Batch>{{column(run, {run.rank() == 0 ? 2.0 : 10.0})}, {column(run, {1})}};
  };

  Check& check = failure.add("the_maximum_is_over_all_ranks", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) { expect.values("maximum", {10}); };
  check.reported = [=](Run& run) {
    Observed model(run);
    torch::optim::SGD optimizer(model.parameters(), 1);
    for (const Batch& batch : batches(run)) {
      for (const at::Tensor& buffer : model.buffers()) run.ranks()->collectives().broadcast(buffer, 0).wait();
      optimizer.zero_grad();
      model.loss(batch).backward();
      upstream::average_gradients(run, model.parameters());
      optimizer.step();
    }
    run.observe("maximum", model.maximum);
  };
  check.symptom = {.violates = {"maximum"}, .shows = [](Expect& shown) { shown.values("maximum", {2}); }};
  const auto with_a_trainer = [=](Run& run, const BufferRules& rules) {
    Observed model(run);
    SGD optimizer(model.named_parameters(), {.lr = 1});
    const auto loss = [&](const Batch& batch) { return model.loss(batch); };
    trainer_for(run, model, optimizer, loss, {.buffers = rules}).fit(batches(run));
    run.observe("maximum", model.maximum);
  };
  check.fixed = [=](Run& run) { with_a_trainer(run, {{"maximum", BufferRule::kMax}}); };
  check.also.push_back(
      {.name = "the report's own calls", .arm = [=](Run& run) { with_a_trainer(run, {}); }, .refusal = "has no rule"});
}

}  // namespace ampguard::harness
