// cast_weights() casts a model's weights, and only those.
//
//   ampguard::AdamW optimizer(model->named_parameters());
//   ampguard::cast_weights(*model, torch::kHalf);  // the optimizer's masters keep the bits that the weights lose
//
// Module::to(dtype) casts every buffer too, which ruins counters, indices and running statistics. cast_weights() leaves
// all buffers alone, and with them the weights of BatchNorm and of other layers that keep running statistics.
#pragma once

#include <c10/core/ScalarType.h>

namespace torch::nn {
class Module;
}

namespace ampguard {

void cast_weights(torch::nn::Module& model, c10::ScalarType dtype);

}  // namespace ampguard
