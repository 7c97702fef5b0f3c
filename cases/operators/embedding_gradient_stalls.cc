#include "cases/operators/arms.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/tenstorrent/tt-metal/pull/53386",
                    .symptom = "In bf16, the embeddings of frequent tokens get only a part of their gradient.",
                    .cause =
                        "Each use of a token is added to its row in bf16, where 256 + 1 is 256. The report is about "
                        "another library's kernel, and LibTorch's for the CPU does the same."};

  Check& check = failure.add("every_use_of_a_token_counts", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("gradient", {1000, 24}); };
  add_arms_for_gradient(check, 2, [](const at::Tensor& weight) {
    // The first token comes 1,000 times, and the second 24 times.
    const at::Tensor tokens = torch::arange(1024, weight.device()).ge(1000).to(at::kLong);
    return torch::embedding(weight.view({2, 1}), tokens.view({16, 64}));
  });
  check.symptom = {.violates = {"gradient"}, .shows = [](Expect& shown) { shown.values("gradient", {256, 24}); }};
}

}  // namespace ampguard::harness
