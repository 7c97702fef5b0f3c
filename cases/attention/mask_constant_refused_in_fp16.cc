#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// Three equal keys have the values 2, 4 and 12. The queries may see the first two of them, all of them, and none.
template <class Guard>
void attend(Run& run) {
  const at::Tensor keys = run.tensor({1, 1, 1}).view({1, 3, 1});
  const at::Tensor values = run.tensor({2, 4, 12}).view({1, 3, 1});
  const at::Tensor hidden = run.tensor({0, 0, 1, 0, 0, 0, 1, 1, 1}, at::kBool).view({1, 3, 3});
  const Guard fp16(run.device(), at::kHalf);
  const at::Tensor scores = keys.bmm(keys.transpose(1, 2));
  run.observe("output", scores.masked_fill(hidden, -1e9).softmax(2).bmm(values));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/unit8co/darts/issues/3081",
                    .symptom = "Under fp16 autocast, attention throws when it fills its masked scores with -1e9.",
                    .cause = "Autocast makes the scores fp16, and masked_fill refuses a constant beyond 65504."};

  Check& check = failure.add("the_mask_works_as_in_fp32", Recipe::kStock);
  // In fp32, a query that may see no key gives all keys the same weight.
  check.expect = [](Expect& expect) { expect.values("output", {3, 6, 6}, {.relative = 0x1p-10}); };
  check.reported = attend<upstream::StockAutocast>;
  check.symptom = {.error = "Half without overflow"};
  check.fixed = attend<Autocast>;
}

}  // namespace ampguard::harness
