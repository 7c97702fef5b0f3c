// LibTorch's anomaly mode throws on any NaN in a backward pass, and a routine fp16 overflow makes NaNs too. These
// functions keep it from mistaking an overflow for an error.
#pragma once

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

bool libtorch_checks_for_nan();

// While the result lives, anomaly mode goes on recording tracebacks but does not throw. The mode is shared by the whole
// process.
[[nodiscard]] ScopeGuard suspend_nan_check();

// A hook calls this to suspend the check for the rest of its backward pass.
void suspend_nan_check_for_this_pass();

// Lets anomaly mode check a backward pass at scale 1, which keeps the graph and writes no parameter's gradient.
void try_backward_unscaled(const at::Tensor& loss);

}  // namespace ampguard::internal
