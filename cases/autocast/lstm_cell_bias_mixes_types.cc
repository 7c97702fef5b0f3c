#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// How a kernel that was chosen for fp16 gates gets at an operand.
at::Tensor read_as_fp16(const at::Tensor& operand) {
  const at::Tensor host = operand.cpu().contiguous();
  return torch::from_blob(host.data_ptr<at::Half>(), host.sizes(), at::kHalf).clone().to(operand.device());
}

// CUDA's cell before 1.7, from a state of zeros: autocast reaches the product, but not the fused kernel after it.
at::Tensor fused_cell(const nn::LSTMCell& cell, const at::Tensor& input) {
  const at::Tensor product = torch::linear(input, cell->weight_ih);
  const Tensors gates = (read_as_fp16(product) + read_as_fp16(cell->bias_ih) + read_as_fp16(cell->bias_hh)).chunk(4, 1);
  return gates[3].sigmoid() * (gates[0].sigmoid() * gates[2].tanh()).tanh();
}

at::Tensor libtorchs_cell(nn::LSTMCell cell, const at::Tensor& input) { return std::get<0>(cell(input)); }

template <class Guard>
void one_step(Run& run, at::ScalarType type, const std::function<at::Tensor(nn::LSTMCell, const at::Tensor&)>& step) {
  torch::manual_seed(45048);
  nn::LSTMCell cell(3, 3);
  cell->to(run.device());
  const at::Tensor input = torch::randn({2, 3}).to(run.device(), type);
  const Guard autocast(run.device(), type);
  const at::Tensor hidden = step(cell, input);
  run.observe("hidden state", hidden);
  run.observe("is fp16", hidden.scalar_type() == at::kHalf);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/45048",
                    .symptom = "Under autocast an LSTM cell throws on an fp16 input, but only if it has biases.",
                    .cause = "Before 1.7 the cell had no autocast rule, so its fused kernel was given fp32 biases."};

  Check& check = failure.add("the_whole_cell_runs_in_fp16", Recipe::kModelled);
  check.no_witness = "the fused cell runs only on a GPU";
  check.reference = [](Run& run) { one_step<upstream::StockAutocast>(run, at::kFloat, libtorchs_cell); };
  check.expect = [](Expect& expect) {
    expect.as_in_reference("hidden state", {.absolute = 4e-3});
    expect.equal("is fp16", 1);
  };
  check.reported = [](Run& run) { one_step<upstream::StockAutocast>(run, at::kHalf, fused_cell); };
  check.symptom = {.error = "expected scalar type Half but found Float"};
  check.fixed = [](Run& run) { one_step<Autocast>(run, at::kHalf, libtorchs_cell); };
}

}  // namespace ampguard::harness
