#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/72047",
                    .symptom = "With class weights, an accumulated gradient is not that of one large batch.",
                    .cause = "Each micro-batch's mean is over its own sum of weights, and the means weigh the same."};
  // The rows have equal logits and the labels are 0, 0, 1 and 1. The halves' weights sum to 0.5 and 1.5.
  using Step = std::function<void(Run&, nn::Module&, const LossFunction&, const std::vector<Batch>&)>;
  const auto in_parts = [](int64_t parts, const Step& step) -> Arm {
    return [=](Run& run) {
      nn::Module model;
      const at::Tensor logits = model.register_parameter("logits", run.tensor({0, 0}));
      const at::Tensor weights = run.tensor({0.25, 0.75});
      const auto loss = [&](const Batch& batch) {
        return Loss(torch::cross_entropy_loss(logits.repeat({batch[0].size(0), 1}), batch[0], weights),
                    weights.index_select(0, batch[0]).sum().item<double>());
      };
      std::vector<Batch> window;
      for (const at::Tensor& labels : run.tensor({0, 0, 1, 1}, at::kLong).chunk(parts)) window.push_back({labels});
      step(run, model, loss, window);
      run.observe("logits", logits);
    };
  };
  const Step stock = [](Run&, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& window) {
    for (const Batch& batch : window) (loss(batch).value().mean / std::ssize(window)).backward();
    torch::optim::SGD(model.parameters(), 1).step();
  };

  Check& check = failure.add("it_equals_one_large_batch", Recipe::kStock);
  check.reference = in_parts(1, stock);
  check.expect = [](Expect& expect) { expect.as_in_reference("logits", {.absolute = 1e-6}); };
  check.reported = in_parts(2, stock);
  // The two classes cancel, as if they had no weights.
  check.symptom = {.violates = {"logits"},
                   .shows = [](Expect& shown) { shown.values("logits", {0, 0}, {.absolute = 1e-6}); }};
  check.fixed =
      in_parts(2, [](Run& run, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& window) {
        SGD optimizer(model.named_parameters(), {.lr = 1});
        trainer_for(run, model, optimizer, loss, {.accumulate = 2}).fit(window);
      });
}

}  // namespace ampguard::harness
