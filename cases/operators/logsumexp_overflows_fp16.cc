#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/google-research/last/pull/43",
                    .symptom = "The logsumexp of 65,536 zeros in fp16 is inf, though it should be about 11.",
                    .cause =
                        "The sum is rounded to fp16, which ends at 65504, before its logarithm is taken. The report is "
                        "about a library for JAX, and LibTorch's operator does the same."};

  Check& check = failure.add("the_logarithm_is_finite", Recipe::kStock);
  // The tolerance is one rounding to fp16.
  check.expect = [](Expect& expect) { expect.equal("result", std::log(65536), {.relative = 0x1p-11}); };
  add_arms_for_result(check, torch::zeros({65536}, at::kHalf),
                      [](const at::Tensor& logits) { return logits.logsumexp(0); });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.equal("result", INFINITY); }};
}

}  // namespace ampguard::harness
