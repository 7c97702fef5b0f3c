// Python's first activation checkpoint runs the block without a graph, and runs it again in the backward pass.
#pragma once

#include <functional>

#include "harness/run.h"

namespace ampguard::upstream {

// The block's first pass runs under autocast to `precision`, or none for kFloat. Its replay restores only whether
// autocast was on, and so gets the device's default type. `loss_of` is given the block's output.
void checkpointed_backward(const harness::Run& run, at::ScalarType precision, const std::function<at::Tensor()>& block,
                           const std::function<at::Tensor(const at::Tensor&)>& loss_of);

}  // namespace ampguard::upstream
