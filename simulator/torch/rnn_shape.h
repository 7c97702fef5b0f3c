// This header describes an RNN as cuDNN sees it: where its weights lie in one buffer, and what it computes from them.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace ampguard::simulator {

// The values are cuDNN's numbers for these cells.
enum class Cell : uint8_t { kRelu, kTanh, kLstm, kGru };

struct RnnShape {
  Cell cell = Cell::kLstm;
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t projection_size = 0;
  int64_t layers = 1;
  bool bidirectional = false;
  bool has_biases = true;

  // All layers' matrices come first, and then their biases, which have places even if the RNN has none.
  int64_t buffer_size() const;
  // Returns views of `buffer`, in the order of the module's weights.
  std::vector<at::Tensor> weights_in(const at::Tensor& buffer) const;
  // Copies the weights into a new buffer of `type`, in a way that autograd follows.
  at::Tensor packed(at::TensorList weights, at::ScalarType type) const;
  // Returns the buffer that `weights` already lie in from the start of their storage, or else an undefined tensor.
  at::Tensor buffer_under(at::TensorList weights) const;
};

struct RnnCall {
  RnnShape shape;
  bool batch_first = false;
  std::vector<int64_t> batch_sizes;  // The list is empty unless the input is packed.
  double dropout = 0;

  // Computes {output, hidden, cell} from {input, buffer, hidden, cell} on the CPU. Only an LSTM's cell is defined.
  std::vector<at::Tensor> compute(const std::vector<at::Tensor>& operands, uint64_t dropout_seed) const;
};

}  // namespace ampguard::simulator
