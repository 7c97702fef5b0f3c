// Computes an operator with the CPU's kernel, and mends the result where CUDA's is known to be of another kind.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace ampguard::simulator {

// The tensors on `stack` are the CPU's.
void compute(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

}  // namespace ampguard::simulator
