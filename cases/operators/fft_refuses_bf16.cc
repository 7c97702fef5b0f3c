#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/139313",
      .symptom = "rfft throws on a bf16 tensor.",
      .cause = "LibTorch's transform has no complex type made of bf16 for its result, and does not widen the input."};

  Check& check = failure.add("a_wave_has_one_frequency", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("result", {0, 2, 0}, {.absolute = 1e-6}); };
  add_arms_for_result(check, torch::tensor({1, 0, -1, 0}, at::kBFloat16),
                      [](const at::Tensor& wave) { return torch::real(torch::fft::rfft(wave)); });
  check.symptom = {.error = "Unsupported dtype BFloat16"};
}

}  // namespace ampguard::harness
