#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/tracel-ai/cubek/pull/639",
      .symptom = "A pixel that adaptive average pooling spreads over 64 x 64 places gets only a part of its gradient.",
      .cause =
          "The places' gradients are summed in the narrow type. The report is about another library's kernel in fp16, "
          "and LibTorch's for the CPU does the same in fp16 and bf16."};

  Check& check = failure.add("every_place_counts", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("gradient", {64 * 64}); };
  add_arms_for_gradient(
      check, 1, [](const at::Tensor& pixel) { return torch::adaptive_avg_pool2d(pixel.view({1, 1, 1, 1}), {64, 64}); });
  check.symptom = {.violates = {"gradient"}, .shows = [](Expect& shown) { shown.values("gradient", {256}); }};
}

}  // namespace ampguard::harness
