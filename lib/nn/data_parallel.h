// Splits a batch over several devices, runs a replica of the model on each at the same time, and joins the results.
// Gradients flow back to the one model that the optimizer knows.
//
//   ampguard::DataParallel parallel(*model, [] {
//     Net net;
//     return ampguard::Replica{net.ptr(), [net](const ampguard::Tensors& in) mutable {
//       return ampguard::Tensors{net->forward(in[0], in[1])};
//     }};
//   }, {torch::Device("cuda:0"), torch::Device("cuda:1")}, {.inputs = {{}, {.stays = true}}});
//   torch::Tensor output = parallel.forward({x, lengths})[0];
//
// A device may stand more than once. Each replica's thread gets the caller's autocast, grad mode and streams.
// After a pass, BatchNorm's statistics are the replicas' mean, weighted by their rows, and any other buffer that
// differs between them needs a rule. What a forward pass writes to a weight reaches the model. Replicas that share a
// device draw random numbers in no fixed order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ampguard/core/types.h"
#include "ampguard/distributed/buffer_rules.h"

namespace torch::nn {
class Module;
}

namespace ampguard {

struct Replica {
  // Built as the model was. Its own weights, dtype, device and mode do not matter.
  std::shared_ptr<torch::nn::Module> module;
  std::function<Tensors(const Tensors&)> forward;
};

struct InputLayout {
  std::optional<int64_t> axis = 0;  // the batch axis; with none, every replica gets all of it
  bool stays = false;               // is not moved to the replica's device, as sequence lengths must not be
};

struct OutputLayout {
  // The batch axis. With none the output is a mean over the replica's rows, and becomes the mean over all rows.
  std::optional<int64_t> axis = 0;
  // Pads the other axes with zeros to the longest replica's, for sequences that each pads only to its own longest.
  bool pad = false;
};

struct DataParallelOptions {
  // One for each input and output, or none for batch axis 0 throughout.
  std::vector<InputLayout> inputs = {};
  std::vector<OutputLayout> outputs = {};
  std::optional<at::Device> output_device = std::nullopt;  // the first device, unless set
  // The model holds the first replica's copy of a local buffer.
  BufferRules buffers = {};
};

class DataParallel {
 public:
  // Calls `factory` once for each device, and gives back the random numbers that it uses. `model` must outlive this.
  DataParallel(torch::nn::Module& model, const std::function<Replica()>& factory,
               const std::vector<at::Device>& devices, const DataParallelOptions& options = {});
  ~DataParallel();
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;

  // With fewer rows than devices, or too few for BatchNorm, the last devices stay idle. If replicas throw, the first
  // one's error is rethrown once all have finished, and the model's buffers are unchanged. One call at a time.
  Tensors forward(const Tensors& inputs);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
