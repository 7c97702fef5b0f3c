// Trades time for memory: keeps none of a block's activations, and computes them again in the backward pass.
//
//   hidden = ampguard::recompute(*block, [&](const ampguard::Tensors& in) {
//     return ampguard::Tensors{block->forward(in[0])};
//   }, {hidden})[0];
//
// The second pass has the first one's autocast, modes, random numbers and buffers, and leaves no trace in them, so
// BatchNorm is updated once. Gradients and hooks are as without it, also for weights that `module` does not own.
// `module` and whatever `forward` refers to must live until backward. Pass a computed tensor as an input: the graph
// behind one that `forward` captures is gone through once more. It has no second derivatives.
#pragma once

#include <functional>

#include "ampguard/core/types.h"

namespace torch::nn {
class Module;
}

namespace ampguard {

Tensors recompute(torch::nn::Module& module, std::function<Tensors(const Tensors&)> forward, const Tensors& inputs);

}  // namespace ampguard
