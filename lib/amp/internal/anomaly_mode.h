// LibTorch's anomaly mode raises on any NaN in backward, and a routine overflow makes NaNs too.
#pragma once

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

bool libtorch_checks_for_nan();

// While the result lives, the mode, if it is on, goes on recording tracebacks but does not raise. It is one for the
// whole process.
[[nodiscard]] ScopeGuard suspend_nan_check();

// From a hook: likewise, for the rest of the backward pass that called the hook.
void suspend_nan_check_for_this_pass();

// Lets the mode judge a backward pass at scale 1, which keeps the graph and writes no parameter's gradient.
void try_backward_unscaled(const at::Tensor& loss);

}  // namespace ampguard::internal
