#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/facebookresearch/fairscale/pull/565",
      .symptom = "Averaging fp16 gradients over many ranks overflows, or else flushes small ones to zero.",
      .cause =
          "Summing first leaves fp16's range at the top, and dividing first at the bottom. Upstream's remedy does half "
          "of each."};
  const Values on_each_rank = {32768, 0x1p-24};

  Check& check = failure.add("the_sum_is_in_fp32", Recipe::kModelled);
  check.ranks = 4;
  check.expect = [=](Expect& expect) { expect.values("mean gradient", on_each_rank); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0, 0}, at::kHalf);
    model.loss(on_each_rank).backward();
    const double root = std::sqrt(run.ranks()->size());
    const at::Tensor sum = torch::zeros_like(model.w);
    for (const at::Tensor& part : upstream::gather_shards(run, model.w.grad() / root).split(2)) sum.add_(part);
    run.observe("mean gradient", sum / root);
  };
  check.symptom = {.violates = {"mean gradient"},
                   .shows = [](Expect& shown) { shown.values("mean gradient", {INFINITY, 0}); }};
  const auto with_a_trainer = [=](Run& run, size_t batches, const TrainerOptions& options) {
    Scripted model(run, {0, 0}, at::kHalf);
    SGD optimizer(model.named_parameters(), {.lr = 1});
    train(run, model, optimizer, std::vector<Batch>(batches, gradient(on_each_rank)), options);
    run.observe("mean gradient", -model.w);
  };
  check.fixed = [=](Run& run) { with_a_trainer(run, 1, {.scaler = {{.enabled = false}}}); };
  // 32768 fits fp16 only at a scale of 1, so the default scale halves 16 times before the one step that is applied.
  check.also.push_back({.name = "the report's own calls", .arm = [=](Run& run) { with_a_trainer(run, 17, {}); }});
}

}  // namespace ampguard::harness
