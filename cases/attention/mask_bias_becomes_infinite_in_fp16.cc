#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// Two equal tokens have the values 2 and 6. The second is padding, so it sees no key and no query sees it.
template <class Guard>
void attend(Run& run, at::Device device) {
  const at::Tensor keys = column(run, {1, 1}).to(device);
  const at::Tensor values = column(run, {2, 6}).to(device);
  const at::Tensor visible = run.tensor({1, 0, 0, 0}, at::kBool).view({2, 2}).to(device);
  const Guard fp16(device, at::kHalf);
  const at::Tensor scores = keys.mm(keys.t());
  const at::Tensor bias = torch::where(visible, torch::zeros_like(scores), -1e10);
  run.observe("output", (scores + bias).softmax(1).mm(values));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/google/flax/issues/982",
      .symptom = "Attention with a mask gives NaN in fp16, though it works in fp32 and in bf16.",
      .cause = "The mask becomes a bias of -1e10, which is -inf in fp16, and a row of those has no softmax."};

  Check& check = failure.add("a_padded_row_stays_finite", Recipe::kStock);
  // In fp32, a query that may see no key gives all keys the same weight.
  check.expect = [](Expect& expect) { expect.values("output", {2, 4}); };
  // This arm stays on the CPU, where the constant turns infinite in silence. On CUDA, LibTorch may refuse it instead.
  check.reported = [](Run& run) { attend<upstream::StockAutocast>(run, at::kCPU); };
  check.symptom = {.violates = {"output"}, .shows = [](Expect& shown) { shown.values("output", {2, NAN}); }};
  check.fixed = [](Run& run) { attend<Autocast>(run, at::kCPU); };
  check.also.push_back(
      {.name = "the back end's own device", .arm = [](Run& run) { attend<Autocast>(run, run.device()); }});
}

}  // namespace ampguard::harness
