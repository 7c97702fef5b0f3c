#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/issues/1800",
                    .symptom = "A long accumulation window in bf16 gives a gradient that is far too small.",
                    .cause = "Micro-batches are summed in bf16, where 256 + 1 is 256."};
  static constexpr int64_t kWindow = 512;

  for (const bool by_trainer : {true, false}) {
    Check& check = failure.add(by_trainer ? "in_the_trainer" : "in_a_loop_of_ones_own", Recipe::kStock);
    check.expect = [](Expect& expect) { expect.values("sum of the gradients", {kWindow}); };
    check.reported = [](Run& run) {
      const Scripted model(run, {0}, at::kBFloat16);
      for (int64_t batch = 0; batch < kWindow; ++batch) model.loss({1}).backward();
      run.observe("sum of the gradients", model.w.grad());
    };
    check.symptom = {.violates = {"sum of the gradients"},
                     .shows = [](Expect& shown) { shown.values("sum of the gradients", {256}); }};
    check.fixed = [=](Run& run) {
      Scripted model(run, {0}, at::kBFloat16);
      SGD optimizer(model.named_parameters(), {.lr = by_trainer ? kWindow : 1.0});  // The Trainer takes the mean.
      if (by_trainer) {
        train(run, model, optimizer, std::vector<Batch>(kWindow, gradient({1})), {.accumulate = kWindow});
      } else {
        for (int64_t batch = 0; batch < kWindow; ++batch) model.loss({1}).backward();
        optimizer.step();
        record_last_step(run, optimizer);
      }
      run.observe("sum of the gradients", -model.w);
    };
  }
}

}  // namespace ampguard::harness
