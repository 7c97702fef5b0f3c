// These checks refuse a set-up in which a run would seem to train, but would not train what the program means it to.
#pragma once

#include <torch/nn/module.h>

#include <functional>

#include "ampguard/core/batches.h"

namespace ampguard::internal {

// Looks at the graph of `loss` before its backward pass. Throws if the optimizer, whose parameters are `trained`, was
// built for another model, or if a tensor was assigned to a layer in place of a registered parameter.
void refuse_untrained_weights(torch::nn::Module& model, const Tensors& trained, const at::Tensor& loss,
                              const Batch& batch);

// Runs `work`, and then throws if `work` has called a TorchScript module that holds one of `trained` without a
// ScriptModule around it. A Trainer could not see the modes and buffers of such a module.
void refuse_bare_scripts(const Tensors& trained, const std::function<void()>& work);

}  // namespace ampguard::internal
