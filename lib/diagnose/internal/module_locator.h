// Finds the submodule that called an operator, from the functions on its call stack and from the weights around it.
#pragma once

#include <torch/nn/module.h>

#include "ampguard/diagnose/internal/operator_trace.h"

namespace ampguard::internal {

// The name is empty for the model itself, and for code outside it. Where a compiler has inlined a module's forward(),
// or the program is stripped, the result may be a module further out.
std::string module_of(const torch::nn::Module& model, const OperatorTrace& trace, size_t op);

}  // namespace ampguard::internal
