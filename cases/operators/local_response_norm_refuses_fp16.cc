#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/171948",
                    .symptom = "LocalResponseNorm throws for fp16 on the CPU, though it works on CUDA.",
                    .cause = "It averages over channels with avg_pool3d, which has no narrow kernel for the CPU."};

  Check& check = failure.add("channels_are_divided_by_their_neighbourhood", Recipe::kStock);
  // Each channel is divided by 1 plus the mean of its own square and that of the channel before it.
  check.expect = [](Expect& expect) { expect.values("result", {2.0 / 3, 4.0 / 11}, {.relative = 0x1p-11}); };
  add_arms_for_result(check, torch::tensor({2, 4}, at::kHalf).view({1, 2, 1, 1}), [](const at::Tensor& image) {
    // Only the CPU lacks the kernel, so every arm runs there.
    return nn::LocalResponseNorm(nn::LocalResponseNormOptions(2).alpha(1).beta(1))(image.cpu());
  });
  check.symptom = {.error = "\"avg_pool3d_out_frame\" not implemented for 'Half'"};
}

}  // namespace ampguard::harness
