#include <cstdlib>

#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// The scenario runs on the CPU, whatever the back end's device is.
template <class Guard>
void forward_and_backward(Run& run, at::ScalarType type) {
  torch::manual_seed(100);
  nn::LSTM lstm(3, 4);
  at::Tensor output;
  {
    const Guard autocast(at::kCPU, type);
    output = std::get<0>(lstm(torch::randn({5, 2, 3})));
  }
  output.sum().backward();
  run.observe("output", output);
  run.observe("is bf16", output.scalar_type() == at::kBFloat16);
  run.observe("gradient", gradients_of(*lstm));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/AOSSIE-Org/OpenVerifiableLLM/issues/100",
                    .symptom = "Under bf16 autocast on a CPU, an LSTM throws because oneDNN cannot make its primitive.",
                    .cause =
                        "LibTorch picks oneDNN because the input is fp32. Only then does autocast cast it to bf16, "
                        "for which oneDNN has no LSTM on a processor with just AVX2."};
  // Any processor then behaves as such a one. oneDNN reads this once, before its first use.
  setenv("ONEDNN_MAX_CPU_ISA", "AVX2", /*overwrite=*/1);

  Check& check = failure.add("an_lstm_runs_in_bf16_on_any_processor", Recipe::kStock);
  check.reference = [](Run& run) { forward_and_backward<upstream::StockAutocast>(run, at::kFloat); };
  check.expect = [](Expect& expect) {
    expect.as_in_reference("output", {.relative_l2_error = 0.02});
    expect.equal("is bf16", 1);
    expect.as_in_reference("gradient", {.relative_l2_error = 0.05});
  };
  check.reported = [](Run& run) { forward_and_backward<upstream::StockAutocast>(run, at::kBFloat16); };
  check.symptom = {.error = "could not create a primitive descriptor"};
  check.fixed = [](Run& run) { forward_and_backward<Autocast>(run, at::kBFloat16); };
}

}  // namespace ampguard::harness
