// This file imitates the part of a CUDA LibTorch that hands RNNs to cuDNN, with its demands and its autocast rule.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/RNN.h>
#include <torch/csrc/autograd/autograd.h>

#include "simulator/torch/generator.h"
#include "simulator/torch/operation.h"
#include "simulator/torch/operators.h"
#include "simulator/torch/rnn_shape.h"

namespace ampguard::simulator {
namespace {

using at::Tensor;
using at::TensorList;
using Stack = torch::jit::Stack;
using Tensors = std::vector<Tensor>;

// Arguments reads a boxed call of any _cudnn_rnn operator, since they all give their arguments the same names.
struct Arguments {
  const c10::OperatorHandle& op;
  Stack& stack;

  c10::IValue& operator[](const char* name) const { return argument(op, stack, name); }
  Tensor tensor(const char* name) const { return (*this)[name].toOptional<Tensor>().value_or(Tensor()); }
  void set_results(const Stack& results) const {
    torch::jit::drop(stack, op.schema().arguments().size());
    stack.insert(stack.end(), results.begin(), results.end());
  }

  RnnShape shape(int64_t input_size) const {
    const Arguments& given = *this;
    return {.cell = static_cast<Cell>(given["mode"].toInt()),
            .input_size = input_size,
            .hidden_size = given["hidden_size"].toInt(),
            .projection_size = given["proj_size"].toInt(),
            .layers = given["num_layers"].toInt(),
            .bidirectional = given["bidirectional"].toBool(),
            .has_biases = given["weight_stride0"].toInt() >= 4};
  }
  RnnCall call() const {
    const Arguments& given = *this;
    return {.shape = shape(tensor("input").size(-1)),
            .batch_first = given["batch_first"].toBool(),
            .batch_sizes = given["batch_sizes"].toIntVector(),
            .dropout = given["train"].toBool() ? given["dropout"].toDouble() : 0};
  }
  Tensors operands(Operation& operation) const {
    Tensors twins;
    for (const char* name : {"input", "weight_buf", "hx", "cx"})
      twins.push_back(operation.twin_of(tensor(name), Use::kRead));
    return twins;
  }
};

// cuDNN's dropout has a state of its own, which LibTorch seeds from the generator only after that was set.
int64_t next_dropout_seed(c10::Device device) {
  static std::array<std::atomic<int64_t>, kDevices> states;
  std::atomic<int64_t>& state = states.at(device.index());
  if (take_reset_mark(default_generator(device.index()))) {
    state = at::empty({}, at::device(device).dtype(at::kInt)).random_().item<int64_t>();
  }
  return state++;
}

void flatten_weights(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments given{op, *stack};
  const Tensors weights = given["weight_arr"].toTensorVector();
  const RnnShape shape = given.shape(given["input_size"].toInt());
  const Tensor buffer = shape.packed(weights, weights.at(0).scalar_type());
  for (size_t index = 0; const Tensor& place : shape.weights_in(buffer)) weights[index++].set_(place);
  given.set_results({buffer});
}

void forward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments given{op, *stack};
  const RnnCall call = given.call();
  const Tensor input = given.tensor("input");
  const Tensors weights = given["weight"].toTensorVector();
  at::native::check_attributes(input, weights, {given.tensor("hx"), given.tensor("cx")}, /*check_dtype=*/true);
  for (const char* state : {"hx", "cx"}) {
    TORCH_CHECK(!given.tensor(state).defined() || given.tensor(state).is_contiguous(), "rnn: ", state,
                " is not contiguous");
  }
  if (!given.tensor("weight_buf").defined()) {
    TORCH_WARN("the RNN's weights are not in cuDNN's layout, so each call packs them; call flatten_parameters()");
    given["weight_buf"] = call.shape.packed(weights, input.scalar_type());
  }
  const int64_t seed = call.dropout > 0 ? next_dropout_seed(input.device()) : 0;

  Operation operation("aten::_cudnn_rnn", input.device());
  const Tensors results = call.compute(given.operands(operation), seed);
  const Tensor reserve = at::full({1}, seed, at::kLong).view(at::kByte);
  given.set_results({operation.deliver(results[0]), operation.deliver(results[1]),
                     results[2].defined() ? operation.deliver(results[2]) : input.new_empty({0}),
                     operation.deliver(reserve), given.tensor("weight_buf")});
}

// Runs the forward pass again, under autograd on the CPU.
Tensors gradients_of_operands(const Arguments& given, Operation& operation) {
  const c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set, c10::default_excluded_set);
  const at::AutoGradMode with_grad(true);
  Tensors operands = given.operands(operation);
  if (!operands.back().defined()) operands.pop_back();
  for (Tensor& operand : operands) operand = operand.detach().requires_grad_();
  const auto seed = operation.twin_of(given.tensor("reserve"), Use::kWrite).view(at::kLong).item<int64_t>();
  Tensors results = given.call().compute(operands, seed);
  results.resize(operands.size() - 1);
  Tensors incoming;
  for (const char* name : {"grad_output", "grad_hy", "grad_cy"}) {
    if (incoming.size() == results.size()) break;
    const Tensor gradient = operation.twin_of(given.tensor(name), Use::kRead);
    incoming.push_back(gradient.defined() ? gradient : at::zeros_like(results[incoming.size()]));
  }
  return torch::autograd::grad(results, operands, incoming);
}

void backward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments given{op, *stack};
  TORCH_CHECK(given["train"].toBool(), "cudnn RNN backward can only be called in training mode");
  Operation operation("aten::_cudnn_rnn_backward", given.tensor("input").device());
  Tensors gradients = gradients_of_operands(given, operation);
  gradients.resize(4);
  for (Tensor& gradient : gradients) gradient = operation.deliver(gradient);
  given.set_results({gradients[0], gradients[2], gradients[3], given.call().shape.weights_in(gradients[1])});
}

// LibTorch's rule knows only fp16, whatever type autocast was given.
void forward_under_autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCUDA);
  const Arguments given{op, *stack};
  const Tensors weights = given["weight"].toTensorVector();
  if (at::autocast::is_eligible(weights.at(0)) && weights[0].scalar_type() != at::kHalf) {
    const RnnShape shape = given.call().shape;
    const Tensor buffer = shape.packed(weights, at::kHalf);
    given["weight"] = shape.weights_in(buffer);
    given["weight_buf"] = buffer.detach();
  }
  for (const char* name : {"input", "hx", "cx"}) given[name] = at::autocast::cached_cast(at::kHalf, given.tensor(name));
  op.callBoxed(stack);
}

struct Options {
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train;
  bool bidirectional;
  bool batch_first = false;
};

// `state` is the hidden state and, for an LSTM, the cell.
std::tuple<Tensor, Tensor, Tensor> call_cudnn(Cell cell, const Tensor& input, const Tensor& batch_sizes,
                                              TensorList state, TensorList weights, const Options& options) {
  const int64_t hidden_size = state.back().size(2);
  const RnnShape shape = {.cell = cell,
                          .input_size = input.size(-1),
                          .hidden_size = hidden_size,
                          .projection_size = state[0].size(2) != hidden_size ? state[0].size(2) : 0,
                          .layers = options.layers,
                          .bidirectional = options.bidirectional,
                          .has_biases = options.has_biases};
  const int64_t per_direction = (options.has_biases ? 4 : 2) + (shape.projection_size > 0 ? 1 : 0);
  const at::IntArrayRef sizes = batch_sizes.defined()
                                    ? at::IntArrayRef(batch_sizes.const_data_ptr<int64_t>(), batch_sizes.numel())
                                    : at::IntArrayRef();
  const auto results = at::_cudnn_rnn(input, weights, per_direction, shape.buffer_under(weights), state[0],
                                      state.size() > 1 ? state[1] : Tensor(), static_cast<int64_t>(cell), hidden_size,
                                      shape.projection_size, options.layers, options.batch_first, options.dropout,
                                      options.train, options.bidirectional, sizes, Tensor());
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

template <Cell kCell, class Stub, class PackedStub>
void serve(Stub& stub, PackedStub& packed_stub) {
  stub.set_cuda_dispatch_ptr(
      [](Tensor& output, Tensor& last, const Tensor& input, const Tensor& first, TensorList weights, auto... options) {
        std::tie(output, last, std::ignore) = call_cudnn(kCell, input, {}, first, weights, {options...});
      });
  packed_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& last, const Tensor& input, const Tensor& batch_sizes,
                                       const Tensor& first, TensorList weights, auto... options) {
    std::tie(output, last, std::ignore) = call_cudnn(kCell, input, batch_sizes, first, weights, {options...});
  });
}

}  // namespace

void register_cudnn_rnn(torch::Library& aten) {
  using c10::DispatchKey;
  using torch::CppFunction;
  aten.impl("_cudnn_rnn_flatten_weight",
            torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<flatten_weights>()));
  aten.impl("_cudnn_rnn", torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<forward>()));
  aten.impl("_cudnn_rnn_backward", torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<backward>()));
  aten.impl("_cudnn_rnn",
            torch::dispatch(DispatchKey::AutocastCUDA, CppFunction::makeFromBoxedFunction<forward_under_autocast>()));

  namespace native = at::native;
  serve<Cell::kRelu>(native::rnn_relu_cudnn_stub, native::rnn_relu_packed_cudnn_stub);
  serve<Cell::kTanh>(native::rnn_tanh_cudnn_stub, native::rnn_tanh_packed_cudnn_stub);
  serve<Cell::kGru>(native::gru_cudnn_stub, native::gru_packed_cudnn_stub);
  native::lstm_cudnn_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& hidden, Tensor& cell, const Tensor& input,
                                                   TensorList first, TensorList weights, auto... options) {
    std::tie(output, hidden, cell) = call_cudnn(Cell::kLstm, input, {}, first, weights, {options...});
  });
  native::lstm_packed_cudnn_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& hidden, Tensor& cell,
                                                          const Tensor& input, const Tensor& batch_sizes,
                                                          TensorList first, TensorList weights, auto... options) {
    std::tie(output, hidden, cell) = call_cudnn(Cell::kLstm, input, batch_sizes, first, weights, {options...});
  });
}

}  // namespace ampguard::simulator
