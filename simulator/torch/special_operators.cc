// This file has the operators that the CPU lacks, or that do something else on a GPU.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "simulator/core/arena.h"
#include "simulator/torch/devices.h"
#include "simulator/torch/operation.h"
#include "simulator/torch/operators.h"

namespace ampguard::simulator {
namespace {

using c10::DispatchKey;
using OptionalTensor = std::optional<at::Tensor>;

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*strided*/,
                 std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on_device(device.value_or(at::kCUDA));
  return at::detail::empty_generic(sizes, &device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*strided*/, std::optional<at::Device> device,
                         std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on_device(device.value_or(at::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

// Between devices, LibTorch copies on the source's stream and has the two current streams wait for each other.
void copy_on_devices(const at::Tensor& to, const at::Tensor& from) {
  const Stream source = current_stream(from.device().index());
  const Stream destination = current_stream(to.device().index());
  if (source != destination) make_stream_wait(source, end_of(destination));
  Operation operation("aten::copy_", from.device());
  const at::Tensor values = operation.twin_of(from, Use::kRead);
  const at::Tensor place = operation.twin_of(to, Use::kWrite).copy_(values);
  if (operation.is_captured()) operation.replay_with([place, values] { place.copy_(values); });
  if (source != destination) make_stream_wait(destination, end_of(source));
}

void copy_with_host(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const at::Tensor& on_host = to.is_cpu() ? to : from;
  // LibTorch converts and gathers through a temporary in pageable memory.
  const bool direct =
      to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
      (on_host.is_contiguous() || (on_host.is_non_overlapping_and_dense() && to.strides() == from.strides()));
  const bool pinned = direct && is_in_arena(on_host.storage().data());
  Operation operation("aten::copy_", to.is_cpu() ? from.device() : to.device());
  const auto twin_of = [&](const at::Tensor& tensor, Use use) {
    return tensor.is_cuda() || pinned ? operation.twin_of(tensor, use) : tensor.variable_data();
  };
  const at::Tensor values = twin_of(from, Use::kRead);
  const at::Tensor place = twin_of(to, Use::kWrite).copy_(values);
  if (operation.is_captured() && pinned) operation.replay_with([place, values] { place.copy_(values); });
  if (!non_blocking || (!pinned && to.is_cpu())) {
    operation.make_host_wait();
  } else if (!pinned) {
    count_wait("aten::copy_ from pageable memory");
  }
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0 || to.is_same(from)) return to;
  if (to.is_cuda() && from.is_cuda()) {
    copy_on_devices(to, from);
  } else {
    copy_with_host(to, from, non_blocking);
  }
  return to;
}

void record_tensors_stream(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data(), stream_of(stream));
}

void assert_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor condition = argument(op, *stack, "self").toTensor();
  Operation operation("aten::_assert_async", condition.device());
  if (!operation.twin_of(condition, Use::kRead).is_nonzero()) fail_on_device("device-side assert triggered");
  torch::jit::drop(*stack, op.schema().arguments().size());
}

// On a GPU, the softmax operators can read fp16 and write fp32.
void softmax(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (c10::IValue& half_to_float = argument(op, *stack, "half_to_float"); half_to_float.toBool()) {
    c10::IValue& input = argument(op, *stack, "self");
    TORCH_CHECK(input.toTensor().scalar_type() == at::kHalf, "conversion is supported for Half type only");
    input = input.toTensor().to(at::kFloat);
    half_to_float = false;
  }
  run_on_twins(op, keys, stack);
}

void softmax_backward(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::ScalarType wide = argument(op, *stack, "grad_output").toTensor().scalar_type();
  const at::ScalarType wanted = std::exchange(argument(op, *stack, "input_dtype"), wide).toScalarType();
  run_on_twins(op, keys, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

// On a GPU, the gradients of a token are added up in fp32.
void embedding_bag_backward(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::ScalarType type = argument(op, *stack, "grad").toTensor().scalar_type();
  for (const char* name : {"grad", "per_sample_weights"}) {
    c10::IValue& value = argument(op, *stack, name);
    if (value.isTensor() && value.toTensor().defined())
      value = value.toTensor().to(at::promote_types(type, at::kFloat));
  }
  run_on_twins(op, keys, stack);
  stack->back() = stack->back().toTensor().to(type);
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double share, std::optional<bool> training) {
  if (!training.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - share);
  return {input.mul(mask).mul_(share < 1 ? 1 / (1 - share) : 0), mask};
}

void decline(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

at::Tensor plus(const at::Tensor& gates, const OptionalTensor& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& from_input, const at::Tensor& from_state,
                                                         const at::Tensor& cell, const OptionalTensor& input_bias,
                                                         const OptionalTensor& state_bias) {
  const auto gates = (plus(from_input, input_bias) + plus(from_state, state_bias)).chunk(4, 1);
  const at::Tensor next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, at::Tensor()};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& from_input, const at::Tensor& from_state,
                                            const at::Tensor& state, const OptionalTensor& input_bias,
                                            const OptionalTensor& state_bias) {
  const auto input = plus(from_input, input_bias).chunk(3, 1);
  const auto old = plus(from_state, state_bias).chunk(3, 1);
  const at::Tensor fresh = (input[2] + ((input[0] + old[0]).sigmoid() * old[2])).tanh();
  return {fresh + ((input[1] + old[1]).sigmoid() * (state - fresh)), at::Tensor()};
}

}  // namespace

void register_special_operators(torch::Library& aten) {
  using torch::CppFunction;
  const auto add = [&](const char* name, auto kernel) {
    aten.impl(name, torch::dispatch(DispatchKey::CUDA, std::move(kernel)));
  };
  add("empty.memory_format", empty);
  add("empty_strided", empty_strided);
  add("copy_", copy);
  add("record_stream", record_tensors_stream);
  add("native_dropout", dropout);
  add("_embedding_bag_backward", CppFunction::makeFromBoxedFunction<embedding_bag_backward>());
  for (const char* name : {"_assert_async", "_assert_async.msg"}) {
    add(name, CppFunction::makeFromBoxedFunction<assert_on_device>());
  }
  for (const char* name : {"_softmax", "_log_softmax"}) add(name, CppFunction::makeFromBoxedFunction<softmax>());
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    add(name, CppFunction::makeFromBoxedFunction<softmax_backward>());
  }
  // Without kernels of ours, convolutions would ask for parts of cuDNN that are not simulated.
  for (const char* name : {"convolution", "convolution_backward"}) {
    add(name, CppFunction::makeFromBoxedFunction<run_on_twins>());
  }
  for (const char* name :
       {"_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"}) {
    add(name, CppFunction::makeFromBoxedFunction<decline>());
  }
  // These kernels are also registered above autograd, which then differentiates their parts.
  for (const DispatchKey key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA}) {
    aten.impl("_thnn_fused_lstm_cell", torch::dispatch(key, lstm_cell));
    aten.impl("_thnn_fused_gru_cell", torch::dispatch(key, gru_cell));
  }
}

}  // namespace ampguard::simulator
