// DataParallel splits a batch over several devices, runs a replica of the model on each at the same time, and joins the
// results. Gradients flow back to the one model that the optimizer knows.
//
//   ampguard::DataParallel parallel(*model, [] {
//     Net net;
//     return ampguard::Replica{net.ptr(), [net](const ampguard::Tensors& in) mutable {
//       return ampguard::Tensors{net->forward(in[0], in[1])};
//     }};
//   }, {torch::Device("cuda:0"), torch::Device("cuda:1")}, {.inputs = {{}, {.stays = true}}});
//   torch::Tensor output = parallel.forward({x, lengths})[0];
//
// A device may be listed more than once. Each replica's thread gets the caller's autocast, grad mode and streams. After
// a pass, BatchNorm's statistics are the replicas' mean, weighted by their rows, and any other buffer that differs
// between them needs a rule. What a forward pass writes to a weight reaches the model. Replicas that share a device
// draw random numbers in no fixed order.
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
  // Build the module as the model was built. Its own weights, dtype, device and mode do not matter.
  std::shared_ptr<torch::nn::Module> module;
  std::function<Tensors(const Tensors&)> forward;
};

struct InputLayout {
  std::optional<int64_t> axis = 0;  // This is the batch axis. With none, every replica gets the whole input.
  bool stays = false;  // An input that stays, as sequence lengths must, is not moved to the replica's device.
};

struct OutputLayout {
  // This is the batch axis. With none, the output is a mean over a replica's rows, and becomes the mean over all rows.
  std::optional<int64_t> axis = 0;
  // With `pad`, the other axes are padded with zeros to the longest replica's. Sequences need that if each replica pads
  // them only to its own longest.
  bool pad = false;
};

struct DataParallelOptions {
  // Give a layout for each input and each output, or none to use batch axis 0 throughout.
  std::vector<InputLayout> inputs = {};
  std::vector<OutputLayout> outputs = {};
  std::optional<at::Device> output_device = std::nullopt;  // The default is the first device.
  // The model holds the first replica's copy of a local buffer.
  BufferRules buffers = {};
};

class DataParallel {
 public:
  // Calls `factory` once for each device, and rewinds the generators afterwards. `model` must outlive this object.
  DataParallel(torch::nn::Module& model, const std::function<Replica()>& factory,
               const std::vector<at::Device>& devices, const DataParallelOptions& options = {});
  ~DataParallel();
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;

  // With fewer rows than devices, or too few for BatchNorm, the last devices stay idle. If replicas throw, the first
  // one's error is rethrown once all have finished, and the model's buffers are unchanged. Calls must not overlap.
  Tensors forward(const Tensors& inputs);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
