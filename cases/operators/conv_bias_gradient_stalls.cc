#include <c10/util/ScopeExit.h>

#include "cases/operators/arms.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kImages = 320;

// The arm then takes the path of a processor on which oneDNN has no bf16.
Arm without_onednn(const Arm& arm) {
  return [=](Run& run) {
    at::Context& context = at::globalContext();
    const auto restore =
        c10::make_scope_exit([&, was = context.userEnabledMkldnn()] { context.setUserEnabledMkldnn(was); });
    context.setUserEnabledMkldnn(false);
    arm(run);
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/68048",
                    .symptom = "On a CPU, the gradient of a bf16 convolution's bias stops at 256.",
                    .cause =
                        "Its terms are summed in bf16. LibTorch has mended the report's plain convolution, but without "
                        "oneDNN a dilated one still adds up a batch's images that way."};

  Check& check = failure.add("every_image_counts", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("gradient", {kImages}); };
  add_arms_for_gradient(check, 1, [](const at::Tensor& bias) {
    const at::Tensor images = torch::ones({kImages, 1, 5, 5}, bias.options());
    const at::Tensor weight = torch::ones({1, 1, 3, 3}, bias.options());
    return nn::functional::conv2d(images, weight, nn::functional::Conv2dFuncOptions().bias(bias).dilation(2));
  });
  check.symptom = {.violates = {"gradient"}, .shows = [](Expect& shown) { shown.values("gradient", {256}); }};
  check.also.push_back({.name = "without oneDNN", .arm = without_onednn(check.fixed)});
  check.reported = without_onednn(check.reported);
}

}  // namespace ampguard::harness
