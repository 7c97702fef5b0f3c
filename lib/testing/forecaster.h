// This header has the model of reference/lstm_mse.json.
#pragma once

#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

#include "ampguard/core/batches.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/tensors.h"

namespace ampguard::testing {

// The model takes its weights and its batch from one entry of that file.
struct Forecaster : torch::nn::Module {
  Forecaster(const Json& entry, at::Device device) {
    namespace nn = torch::nn;
    const auto hidden = entry["hidden_size"].get<int64_t>();
    input_norm = register_module("input_norm", nn::LayerNorm(nn::LayerNormOptions({1})));
    lstm = register_module("lstm", nn::LSTM(1, hidden));
    layer_norm = register_module("layer_norm", nn::LayerNorm(nn::LayerNormOptions({hidden})));
    linear = register_module("linear", nn::Linear(hidden, 2));
    load_into(*this, to_tensors(entry["params"]));
    to(device);
    batch = {to_tensor(entry["input"]).to(device), to_tensor(entry["target"]).to(device)};
  }

  // Stock autocast on a CPU cannot run the LSTM unless its input is cast first.
  at::Tensor forward(const at::Tensor& input, at::ScalarType lstm_input = at::kFloat) {
    const at::Tensor states = std::get<0>(lstm(input_norm(input).transpose(0, 1).to(lstm_input)));
    return linear(layer_norm(states[-1].relu().to(at::kFloat)));
  }

  torch::nn::LayerNorm input_norm = nullptr;
  torch::nn::LSTM lstm = nullptr;
  torch::nn::LayerNorm layer_norm = nullptr;
  torch::nn::Linear linear = nullptr;
  Batch batch;
};

}  // namespace ampguard::testing
