#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/96429",
                    .symptom = "In fp16, grid_sample is far from what the same image and grid give in fp32.",
                    .cause =
                        "The place in pixels is worked out in fp16. The report is about CUDA's kernel, which has since "
                        "been mended; the CPU's still does so."};

  Check& check = failure.add("a_place_between_two_pixels_gets_their_mean", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("result", {0.5}); };
  // The pixels are 0 and 1 in turn. The middle of the row is at 2047.5, which fp16 rounds to 2048.
  const at::Tensor stripes = torch::tensor({0, 1}, at::kHalf).repeat({1, 1, 1, 2048});
  add_arms_for_result(check, stripes, [](const at::Tensor& image) {
    const at::Tensor middle = image.new_zeros({1, 1, 1, 2});
    return nn::functional::grid_sample(image, middle, nn::functional::GridSampleFuncOptions().align_corners(false));
  });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.values("result", {0}); }};
}

}  // namespace ampguard::harness
