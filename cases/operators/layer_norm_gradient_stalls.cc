#include "cases/operators/arms.h"

namespace ampguard::harness {
namespace {

// Each thread keeps a sum of its own, which stops at 256. So many rows are too many for up to 511 threads.
constexpr int64_t kRows = 131072;

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/karpathy/llm.c/pull/476",
                    .symptom = "In bf16, the gradient of LayerNorm's weight is wrong for a batch of many rows.",
                    .cause =
                        "The rows' terms are summed in bf16. The report is about another program's kernel, and "
                        "LibTorch's for the CPU does the same."};

  Check& check = failure.add("every_row_counts", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("gradient", {-kRows, kRows}); };
  add_arms_for_gradient(check, 2, [](const at::Tensor& weight) {
    // With no epsilon, these rows are normalised already.
    const at::Tensor rows = torch::tensor({-1, 1}, weight.options()).repeat({kRows, 1});
    return torch::layer_norm(rows, {2}, weight, {}, 0);
  });
  check.symptom = {.violates = {"gradient"}, .shows = [](Expect& shown) {
                     shown.below("gradient", kRows);
                     shown.above("gradient", -kRows);
                   }};
}

}  // namespace ampguard::harness
