// Fused kernels for attention and RNNs have no fp64 form, or hand opaque state from forward to backward. These plain
// formulas stand in for them. Each takes a call in fp64, and returns the first of its results, or None for one that it
// does not compute.
#pragma once

#include "ampguard/diagnose/internal/kernel_call.h"

namespace ampguard::internal {

bool is_fused_attention(const KernelCall& call);
// Fused kernels round the weights and the scores' gradient before they multiply by them. Here those get `inner_type`.
OperatorCall::Values attention_formula(const KernelCall& call, at::ScalarType inner_type);

// This covers cuDNN's RNNs and oneDNN's LSTM. The call's tensors have to be on the CPU.
bool is_fused_rnn(const KernelCall& call);
OperatorCall::Values rnn_formula(const KernelCall& call);

}  // namespace ampguard::internal
