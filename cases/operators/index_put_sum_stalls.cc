#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/156173",
      .symptom = "When index_put accumulates many fp16 values in one place, the CPU and the GPU give different sums.",
      .cause = "The CPU's kernel rounds the sum to fp16 after each value, and 2048 + 1 is 2048 there."};

  Check& check = failure.add("every_value_counts", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("result", Values(4, 2 * 64 * 64)); };
  add_arms_for_result(check, torch::ones({2, 4, 64, 64}, at::kHalf), [](const at::Tensor& values) {
    const at::Tensor channels = torch::arange(4, values.device()).view({1, 4, 1, 1}).expand_as(values);
    return values.new_zeros({4}).index_put({channels}, values, /*accumulate=*/true);
  });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.values("result", Values(4, 2048)); }};
}

}  // namespace ampguard::harness
