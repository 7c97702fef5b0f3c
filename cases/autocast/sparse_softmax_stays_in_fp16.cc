#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// The layer's fp16 results are 1 and 2. The zero between them is not stored, and so takes no part in the softmax.
template <class Guard>
void softmax_of_sparse_scores(Run& run) {
  const Run on_cpu(at::kCPU);
  nn::Linear layer = scalar_layer(on_cpu, 1);
  const Guard fp16(at::kCPU, at::kHalf);
  const at::Tensor shares = torch::_sparse_softmax(layer(column(on_cpu, {1, 0, 2})).to_sparse(), 0).to_dense();
  shares[2].sum().backward();
  run.observe("shares", shares);
  run.observe("gradient", layer->weight.grad());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/63078",
                    .symptom = "Under autocast a sparse softmax throws, where a dense one works.",
                    .cause =
                        "Autocast has no rule that runs it in fp32, and it has no kernel for fp16. The report is about "
                        "CUDA; this is the CPU's operator, which has the same gap."};

  Check& check = failure.add("it_runs_in_fp32", Recipe::kStock);
  check.expect = [](Expect& expect) {
    // The last share is the sigmoid of the weight. Its gradient passes through the layer in fp16.
    const double share = 1 / (1 + std::exp(-1.0));
    expect.values("shares", {1 - share, 0, share}, {.relative = 1e-6});
    expect.values("gradient", {share * (1 - share)}, {.relative = 0x1p-10});
  };
  check.reported = softmax_of_sparse_scores<upstream::StockAutocast>;
  check.symptom = {.error = "not implemented for 'Half'"};
  check.fixed = softmax_of_sparse_scores<Autocast>;
}

}  // namespace ampguard::harness
