#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

using Recur = std::function<at::Tensor(nn::LSTM&, const at::Tensor&)>;

at::Tensor as_it_is(nn::LSTM& lstm, const at::Tensor& input) { return std::get<0>(lstm(input)); }

// The rule for cuDNN's RNNs at the time of the report. By 2.16 it asks autocast for the type.
at::Tensor always_in_fp16(nn::LSTM& lstm, const at::Tensor& input) {
  return upstream::under_stock_autocast(input.device(), at::kHalf, [&] { return as_it_is(lstm, input); });
}

template <class Guard>
void norm_then_lstm(Run& run, at::ScalarType type, const Recur& recur) {
  torch::manual_seed(1529);
  nn::LSTM lstm(4, 4);
  lstm->to(run.device());
  const at::Tensor input = torch::randn({5, 2, 4}).to(run.device());
  at::Tensor output;
  {
    const Guard autocast(run.device(), type);
    output = recur(lstm, torch::layer_norm(input, {4}));
  }
  // bf16 training has no loss scale, and a gradient this small is zero in fp16.
  (output.to(at::kFloat).sum() * 0x1p-30).backward();
  run.observe("output", output);
  run.observe("is bf16", output.scalar_type() == at::kBFloat16);
  run.observe("gradient", gradients_of(*lstm));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/rwth-i6/returnn/issues/1529",
                    .symptom = "Under bf16 autocast, an LSTM after a layer norm answers in fp16.",
                    .cause = "Autocast's rule for cuDNN's RNNs cast to fp16, whichever type had been asked for."};

  Check& check = failure.add("no_part_runs_in_fp16", Recipe::kModelled);
  check.no_witness = "cuDNN runs only on a GPU";
  check.needs_cuda_tensors = true;
  check.runs_an_rnn = true;
  check.reference = [](Run& run) { norm_then_lstm<upstream::StockAutocast>(run, at::kFloat, as_it_is); };
  check.expect = [](Expect& expect) {
    expect.as_in_reference("output", {.relative_l2_error = 0.02});
    expect.equal("is bf16", 1);
    expect.as_in_reference("gradient", {.relative_l2_error = 0.05});
  };
  check.reported = [](Run& run) { norm_then_lstm<upstream::StockAutocast>(run, at::kBFloat16, always_in_fp16); };
  check.symptom = {.violates = {"is bf16", "gradient"}};
  check.fixed = [](Run& run) { norm_then_lstm<Autocast>(run, at::kBFloat16, as_it_is); };
}

}  // namespace ampguard::harness
