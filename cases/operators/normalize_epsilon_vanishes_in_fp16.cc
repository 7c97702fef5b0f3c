#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/32137",
                    .symptom = "In fp16, normalize turns a row of zeros into NaN.",
                    .cause = "The norm is clamped to 1e-12, which is 0 in fp16, so the row is 0 / 0."};

  Check& check = failure.add("a_row_of_zeros_stays_zero", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("result", {0, 0, 0, -1}); };
  add_arms_for_result(check, torch::tensor({{0, 0}, {0, -4}}, at::kHalf),
                      [](const at::Tensor& rows) { return nn::functional::normalize(rows); });
  check.symptom = {.violates = {"result"}, .shows = [](Expect& shown) { shown.values("result", {NAN, NAN, 0, -1}); }};
}

}  // namespace ampguard::harness
