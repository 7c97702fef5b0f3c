#include "ampguard/diagnose/internal/fused_formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <array>
#include <cmath>

namespace ampguard::internal {
namespace {

bool is_a_backward(const KernelCall& call) { return call.name().ends_with("_backward"); }

// All tensors here are [heads, length, width]. The result is the output, or the gradients of query, key, value and
// mask.
Tensors attention_of_row(const KernelCall& call, int64_t row, at::ScalarType inner_type) {
  const auto rounded = [&](const at::Tensor& values) { return values.to(inner_type).to(at::kDouble); };
  const at::Tensor all_queries = call.tensor({"query"});
  const at::Tensor query = all_queries[row];
  const int64_t shared_heads = call.tensor({"key"}).size(1);
  const int64_t sharing = query.size(0) / shared_heads;
  const at::Tensor key = call.tensor({"key"})[row].repeat_interleave(sharing, 0);
  const at::Tensor value = call.tensor({"value"})[row].repeat_interleave(sharing, 0);
  const double scale =
      call.argument({"scale"}).toOptional<double>().value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));

  at::Tensor scores = query.matmul(key.mT()) * scale;
  if (const at::Tensor mask = call.tensor({"attn_bias", "attn_mask"}); mask.defined())
    scores += mask.expand({all_queries.size(0), query.size(0), query.size(1), key.size(1)})[row];
  if (call.argument({"is_causal"}).toBool())
    scores.masked_fill_(at::ones(scores.sizes().slice(1), scores.options().dtype(at::kBool)).triu(1), -INFINITY);
  // LibTorch's attention gives zeros for a query that may see no key.
  const at::Tensor weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, /*keepdim=*/true), 0);
  if (!is_a_backward(call)) return {rounded(weights).matmul(value)};

  // The kernel is given the rounded output, so the formula takes that one too.
  const at::Tensor incoming = call.tensor({"grad_out", "grad_out_"})[row];
  const at::Tensor of_scores = rounded(
      weights * (incoming.matmul(value.mT()) - (incoming * call.tensor({"out"})[row]).sum(-1, /*keepdim=*/true)));
  const auto over_shared_heads = [&](const at::Tensor& each) {
    return each.unflatten(0, {shared_heads, sharing}).sum(1);
  };
  Tensors gradients = {of_scores.matmul(key) * scale, over_shared_heads(of_scores.mT().matmul(query) * scale),
                       over_shared_heads(rounded(weights).mT().matmul(incoming))};
  const c10::IValue wanted = call.argument({"grad_input_mask"});
  if (wanted.isList() && wanted.toListRef().back().toBool()) gradients.push_back(of_scores);
  return gradients;
}

struct RnnOperands {
  at::Tensor input;
  Tensors states;
  Tensors weights;
};

// The result is the output, followed by the last states.
Tensors plain_rnn(const KernelCall& call, const RnnOperands& operands, int64_t layers, bool bidirectional,
                  bool batch_first) {
  constexpr std::array kCells = {"aten::rnn_relu", "aten::rnn_tanh", "aten::lstm", "aten::gru"};
  const std::vector<int64_t> batch_sizes = call.argument({"batch_sizes"}).toIntVector();
  const bool has_biases = std::ssize(operands.weights) / layers / (bidirectional ? 2 : 1) >= 4;
  OperatorCall::Values stack = {operands.input};
  if (!batch_sizes.empty()) stack.emplace_back(at::tensor(batch_sizes, at::kLong));
  stack.push_back(operands.states.size() > 1 ? c10::IValue(operands.states) : c10::IValue(operands.states[0]));
  stack.insert(stack.end(), {operands.weights, has_biases, layers, /*dropout=*/0.0, /*train=*/false, bidirectional});
  if (batch_sizes.empty()) stack.emplace_back(batch_first);
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(kCells.at(call.argument({"mode"}).toInt()), batch_sizes.empty() ? "input" : "data")
      .callBoxed(stack);
  return tensors_among(stack);
}

RnnOperands gradients_of(const KernelCall& call, RnnOperands operands,
                         const std::function<Tensors(const RnnOperands&)>& forward) {
  const at::AutoGradMode with_grad(true);
  Tensors leaves = {operands.input};
  leaves.insert(leaves.end(), operands.states.begin(), operands.states.end());
  leaves.insert(leaves.end(), operands.weights.begin(), operands.weights.end());
  for (const at::Tensor& leaf : leaves) leaf.requires_grad_();
  const Tensors results = forward(operands);
  Tensors incoming = {call.tensor({"grad_output"}), call.tensor({"grad_hy"}), call.tensor({"grad_cy"})};
  incoming.resize(results.size());
  for (size_t index = 0; index < results.size(); ++index) {
    if (!incoming[index].defined()) incoming[index] = at::zeros_like(results[index]);
  }
  const Tensors all = torch::autograd::grad(results, leaves, incoming);
  const auto first_weight = all.begin() + 1 + std::ssize(operands.states);
  return {.input = all[0], .states = {all.begin() + 1, first_weight}, .weights = {first_weight, all.end()}};
}

OperatorCall::Values cudnn_formula(const KernelCall& call) {
  constexpr int64_t kLstmMode = 2;
  RnnOperands operands{.input = call.tensor({"input"}),
                       .states = {call.tensor({"hx"})},
                       .weights = call.argument({"weight"}).toTensorVector()};
  if (call.argument({"mode"}).toInt() == kLstmMode) operands.states.push_back(call.tensor({"cx"}));
  const auto forward = [&](const RnnOperands& given) {
    return plain_rnn(call, given, call.argument({"num_layers"}).toInt(), call.argument({"bidirectional"}).toBool(),
                     call.argument({"batch_first"}).toBool());
  };
  if (!is_a_backward(call)) {
    const Tensors results = forward(operands);
    return {results.begin(), results.end()};
  }
  RnnOperands gradients = gradients_of(call, operands, forward);
  gradients.states.resize(2);
  return {gradients.input, gradients.states[0], gradients.states[1], gradients.weights};
}

// oneDNN's operator is one direction of one layer, with time as the first axis whatever its arguments say.
OperatorCall::Values onednn_formula(const KernelCall& call) {
  const Tensors tensors = tensors_among(call.arguments());
  const bool has_biases = call.argument({"has_biases"}).toBool();
  const RnnOperands operands{.input = tensors[0],
                             .states = {tensors[5], tensors[6]},
                             .weights = {tensors.begin() + 1, tensors.begin() + (has_biases ? 5 : 3)}};
  const auto in_order = [&](const at::Tensor& steps) {
    return call.argument({"reverse"}).toBool() ? steps.flip(0) : steps;
  };
  const auto forward = [&](const RnnOperands& given) -> Tensors {
    const RnnOperands layer{.input = in_order(given.input),
                            .states = {given.states[0].unsqueeze(0), given.states[1].unsqueeze(0)},
                            .weights = given.weights};
    const Tensors results = plain_rnn(call, layer, /*layers=*/1, /*bidirectional=*/false, /*batch_first=*/false);
    return {in_order(results[0]), results[1][0], results[2][0]};
  };
  if (!is_a_backward(call)) {
    const Tensors results = forward(operands);
    return {results.begin(), results.end()};
  }
  RnnOperands gradients = gradients_of(call, operands, forward);
  gradients.weights.resize(4);
  OperatorCall::Values results = {gradients.input};
  results.insert(results.end(), gradients.weights.begin(), gradients.weights.end());
  results.insert(results.end(), gradients.states.begin(), gradients.states.end());
  return results;
}

}  // namespace

bool is_fused_attention(const KernelCall& call) {
  return call.name().starts_with("aten::") && call.has_in_its_name({"_scaled_dot_product_"});
}

// The scores of one row of the batch at a time keep the memory in bounds.
OperatorCall::Values attention_formula(const KernelCall& call, at::ScalarType inner_type) {
  std::vector<Tensors> rows;
  for (int64_t row = 0; row < call.tensor({"query"}).size(0); ++row) {
    const Tensors results = attention_of_row(call, row, inner_type);
    rows.resize(results.size());
    for (size_t index = 0; index < results.size(); ++index) rows[index].push_back(results[index]);
  }
  OperatorCall::Values results;
  for (const Tensors& each : rows) results.emplace_back(at::stack(each));
  return results;
}

bool is_fused_rnn(const KernelCall& call) {
  return call.name().starts_with("aten::") && call.has_in_its_name({"cudnn_rnn", "mkldnn_rnn_layer"});
}

OperatorCall::Values rnn_formula(const KernelCall& call) {
  return call.has_in_its_name({"cudnn"}) ? cudnn_formula(call) : onednn_formula(call);
}

}  // namespace ampguard::internal
