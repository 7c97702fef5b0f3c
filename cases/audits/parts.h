// This header has what the shipped audits share. No audit uses dropout, because a random operator cannot be checked.
#pragma once

#include "harness/case.h"

namespace ampguard::harness::audits {

// An audit judges only what a parameter's gradient passes through, so this module makes its input a parameter.
struct OnLearnedInput : nn::Module {
  OnLearnedInput(const at::Tensor& values, const nn::Sequential& stack)
      : input(register_parameter("input", values)), layers(register_module("layers", stack)) {}

  // The layers get the input in `type`, as they would from an earlier layer under autocast.
  LossFunction squared_error(at::ScalarType type) {
    return [this, type](const Batch& batch) {
      return torch::mse_loss(layers->forward(input.to(type)).to(at::kFloat), batch[0]);
    };
  }

  at::Tensor input;
  nn::Sequential layers;
};

// Autocast runs norms, softmax and losses in fp32. So a second audit, with narrow weights and no autocast, reaches the
// narrow kernels of those operators.
inline void audit_both_ways(Auditor& audit, ModuleRef model, const LossFunction& loss, const Batch& batch,
                            AuditorOptions options = {}) {
  audit(model, loss, batch, options);
  options.narrow_weights = true;
  const auto without_autocast = [&](const Batch& moved) {
    const Autocast off(audit.device(), at::kFloat);
    return loss(moved);
  };
  audit(model, without_autocast, batch, options);
}

// The tokens follow Zipf's law, as words do: the chance of token k is about proportional to 1 / (k + 1).
inline at::Tensor zipf_tokens(at::IntArrayRef shape, int64_t vocabulary) {
  return torch::pow(vocabulary, torch::rand(shape)).to(at::kLong) - 1;
}

// The lengths are in no order, and the first row is full.
inline at::Tensor uneven_lengths(int64_t rows, int64_t longest) {
  at::Tensor lengths = torch::randint(longest / 4, longest + 1, {rows});
  lengths[0] = longest;
  return lengths;
}

}  // namespace ampguard::harness::audits
