// refresh_batch_norm() recomputes BatchNorm statistics after the weights have been replaced by an average.
//
//   ampguard::refresh_batch_norm(*model, batches, [&](const ampguard::Batch& batch) {
//     model->forward(batch[0]);
//     return true;
//   });
//
// The statistics become the plain mean over the batches, and nothing else changes: no weight, no other buffer, no
// mode and no random state. A batch is left out if `forward` returns false or it makes a statistic non-finite.
// A layer that sees no batch, or is frozen in eval mode inside a training model, keeps what it had.
#pragma once

#include <cstdint>
#include <functional>

#include "ampguard/core/batches.h"

namespace torch::nn {
class Module;
}

namespace ampguard {

// Returns how many batches counted. For a model with no BatchNorm the result is 0, and no batch is read.
int64_t refresh_batch_norm(torch::nn::Module& model, const Batches& batches,
                           const std::function<bool(const Batch&)>& forward);

}  // namespace ampguard
