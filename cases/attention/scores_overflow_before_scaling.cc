#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kHeadSize = 64;

// Each of two images has two equal tokens, with the value 9 in one and 11 in the other, and a BatchNorm follows the
// attention. With features of 40, a product of 102400 overflows, though the score of 12800 would fit.
template <class Guard>
void attend_to_two_batches(Run& run) {
  nn::BatchNorm1d norm = batch_norm_layer(run);
  const at::Tensor values = run.tensor({9, 9, 11, 11}).view({2, 2, 1});
  const auto block = [&](double feature) {
    const at::Tensor keys = torch::full({2, 2, kHeadSize}, feature, values.options());
    const Guard fp16(run.device(), at::kHalf);
    const at::Tensor scores = keys.matmul(keys.transpose(1, 2)) / std::sqrt(kHeadSize);
    return norm(scores.softmax(2).matmul(values).transpose(1, 2));
  };
  run.observe("large batch is NaN", block(40).isnan().all());
  block(1);
  norm->eval();
  run.observe("evaluation", block(1));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/ultralytics/ultralytics/pull/24990",
      .symptom = "Under fp16, an attention block turns NaN on some batches, and training has to go back to fp32.",
      .cause = "The product of queries and keys overflows before it is scaled down."};

  // Only the model can scale its queries first, so the large batch is NaN in both arms, and a scaler would skip its
  // step. The report does not say why that is not enough. Here the NaN also reaches a BatchNorm, which no scaler
  // protects.
  Check& check = failure.add("an_overflow_costs_one_batch", Recipe::kStock);
  check.expect = [](Expect& expect) {
    // The sound batch alone, with a mean of 10 and a variance of 4/3, has moved the statistics by a tenth.
    const double deviation = std::sqrt(0.9 + (0.4 / 3) + 1e-5);
    expect.values("evaluation", {8 / deviation, 8 / deviation, 10 / deviation, 10 / deviation}, {.relative = 0x1p-10});
  };
  check.reported = attend_to_two_batches<upstream::StockAutocast>;
  check.symptom = {.violates = {"evaluation"}, .shows = [](Expect& shown) {
                     shown.values("large batch is NaN", {1});
                     shown.values("evaluation", {NAN, NAN, NAN, NAN});
                   }};
  check.fixed = attend_to_two_batches<Autocast>;
}

}  // namespace ampguard::harness
