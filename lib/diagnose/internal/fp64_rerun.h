// These functions make a kernel's call again in fp64.
#pragma once

#include "ampguard/diagnose/internal/deviation.h"
#include "ampguard/diagnose/internal/kernel_call.h"

namespace ampguard::internal {

// This is the rounding of the narrowest type in the call. `results` are its floating-point ones, and not empty.
Rounding rounding_in(const KernelCall& call, const Tensors& results);

// The values are the call's results, followed by its hidden_results(). Those that mean nothing may be left off.
OperatorCall::Values exact_results(const KernelCall& call);

// These are the same, once each input has been moved by as much as rounding can move it. A `direction` of 1 and one of
// -1 move each to its two sides.
OperatorCall::Values results_after_rounding(const KernelCall& call, const Rounding& rounding, double direction);

}  // namespace ampguard::internal
