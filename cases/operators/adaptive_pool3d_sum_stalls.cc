#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/140696",
                    .symptom = "In bf16, adaptive_avg_pool3d gives other means on the CPU than on a GPU.",
                    .cause = "The CPU's kernel sums each window in bf16, so the error grows with the window."};

  Check& check = failure.add("the_mean_of_ones_is_one", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("result", {1, 1}); };
  // Each of the clip's two windows has 8 x 16 x 16 elements, and their sum stops at 256.
  add_arms_for_result(check, torch::ones({1, 1, 16, 16, 16}, at::kBFloat16),
                      [](const at::Tensor& clip) { return torch::adaptive_avg_pool3d(clip, {2, 1, 1}); });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.values("result", {0.125, 0.125}); }};
}

}  // namespace ampguard::harness
