// This header registers kernels for CUDA tensors with ATen's operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace ampguard::simulator {

// Registers the kernels that are written out in special_operators.cc and cudnn_rnn.cc.
void register_special_operators(torch::Library& aten);
void register_cudnn_rnn(torch::Library& aten);
// Registers every other operator that has a kernel for the CPU. Call it last.
void register_remaining_operators(torch::Library& aten);

// Runs the CPU's kernel on twins of the arguments, after checking that they are on one device.
void run_on_twins(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// Returns a boxed call's argument, by its name in the schema.
inline c10::IValue& argument(const c10::OperatorHandle& op, torch::jit::Stack& stack, const char* name) {
  return torch::jit::peek(stack, op.schema().argumentIndexWithName(name).value(), op.schema().arguments().size());
}

}  // namespace ampguard::simulator
