// Two golden runs train this transformer.
#pragma once

#include "cases/golden/recipe.h"

namespace ampguard::harness {

// The model is one causal block, with its output tied to its embedding. It learns to count on from its input token.
struct Counter : nn::Module {
  static constexpr int64_t kTokens = 11;
  static constexpr int64_t kLength = 6;
  static constexpr int64_t kWidth = 16;

  static Batch batch(int64_t index) {
    const at::Tensor tokens = ((scattered({rows_of_batch(index), kLength}, 100 + index) + 1) * 5.5).to(at::kLong);
    return {tokens, (tokens + 1).remainder(kTokens)};
  }
  Loss loss(const Batch& batch) {
    at::Tensor stream = embedding(batch[0]) + positions;
    const Tensors parts = attend(first_norm(stream)).unflatten(2, {3, 2, kWidth / 2}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor heads = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    stream = stream + project(heads.transpose(1, 2).flatten(2));
    stream = stream + narrow(torch::gelu(widen(second_norm(stream))));
    const at::Tensor logits = torch::linear(stream, embedding->weight);
    return {nn::functional::cross_entropy(logits.flatten(0, 1), batch[1].flatten()), batch[1].numel()};
  }

  at::Tensor positions = register_parameter("positions", torch::zeros({kLength, kWidth}));
  nn::Embedding embedding = register_module("embedding", nn::Embedding(kTokens, kWidth));
  nn::LayerNorm first_norm = register_module("first_norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear attend = register_module("attend", nn::Linear(nn::LinearOptions(kWidth, 3 * kWidth).bias(false)));
  nn::Linear project = register_module("project", nn::Linear(kWidth, kWidth));
  nn::LayerNorm second_norm = register_module("second_norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear widen = register_module("widen", nn::Linear(kWidth, 2 * kWidth));
  nn::Linear narrow = register_module("narrow", nn::Linear(2 * kWidth, kWidth));
};

}  // namespace ampguard::harness
