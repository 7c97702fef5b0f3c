// recompute() is activation checkpointing: it keeps none of a block's activations, and computes them again in backward.
//
//   hidden = ampguard::recompute(*block, [&](const ampguard::Tensors& in) {
//     return ampguard::Tensors{block->forward(in[0])};
//   }, {hidden})[0];
//
// The second pass has the first one's autocast, modes, random numbers and buffers, and leaves no trace in them, so
// BatchNorm is updated once. Gradients and hooks are as without recompute(), also for weights that `module` does not
// own. `module` and whatever `forward` refers to must live until backward. Pass a computed tensor as an input: if
// `forward` captures it, backward goes through the graph behind it once more. Second derivatives are refused.
#pragma once

#include <functional>

#include "ampguard/core/types.h"

namespace torch::nn {
class Module;
}

namespace ampguard {

Tensors recompute(torch::nn::Module& module, std::function<Tensors(const Tensors&)> forward, const Tensors& inputs);

}  // namespace ampguard
