// Mistakes of set-up after which a run would seem to train, and would not train what the program means it to.
#pragma once

#include <torch/nn/module.h>

#include "ampguard/core/batches.h"

namespace ampguard::internal {

// `trained` are the optimizer's parameters. It looks at a loss before its backward pass, and throws if the graph shows
// the optimizer of another model, or a tensor that was assigned to a layer in place of a registered parameter.
void refuse_untrained_weights(torch::nn::Module& model, const Tensors& trained, const at::Tensor& loss,
                              const Batch& batch);

}  // namespace ampguard::internal
