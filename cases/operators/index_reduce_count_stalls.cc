#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/139242",
                    .symptom = "In bf16, index_reduce gives 1 as the mean of 256 zeros and 256 ones.",
                    .cause = "The elements are counted in bf16, and that count stops at 256."};

  Check& check = failure.add("every_element_is_counted", Recipe::kStock);
  // The target's own zero is an element too, and the tolerance is one rounding to bf16.
  check.expect = [](Expect& expect) { expect.values("result", {256.0 / 513}, {.relative = 0x1p-8}); };
  add_arms_for_result(check, torch::tensor({0, 1}, at::kBFloat16).repeat({256}), [](const at::Tensor& values) {
    return values.new_zeros({1}).index_reduce(0, torch::zeros_like(values, at::kInt), values, "mean");
  });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.values("result", {1}); }};
}

}  // namespace ampguard::harness
