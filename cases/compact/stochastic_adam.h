// This header models the stochastic rounding of adv_optm's AdamW, for reported arms.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "harness/case.h"

namespace ampguard::upstream {

// The noise is drawn on the CPU, as the witnesses' is, so that every back end rounds as they do.
inline at::Tensor rounded_stochastically(const at::Tensor& exact, const at::Generator& generator) {
  const at::Tensor noise = at::randint(1 << 16, exact.sizes(), generator, at::kInt).to(exact.device());
  return (exact.view(at::kInt) + noise).bitwise_and(-(1 << 16)).view(at::kFloat).to(at::kBFloat16);
}

// This Adam computes in fp32, and rounds its moments and its weights stochastically. Its generator always starts from
// one seed, and is no part of its state.
struct StochasticAdam {
  struct State {
    at::Tensor first_moment;
    at::Tensor second_moment;
    int steps = 0;
  };

  StochasticAdam(const at::Tensor& parameter, double lr)
      : weights(parameter.detach()), rate(lr), state{at::zeros_like(weights), at::zeros_like(weights)} {}

  void step(double gradient) {
    const at::Tensor second = (state.second_moment.to(at::kFloat) * 0.999) + (0.001 * gradient * gradient);
    const at::Tensor first = (state.first_moment.to(at::kFloat) * 0.9) + (0.1 * gradient);
    state.second_moment = rounded_stochastically(second, generator);
    state.first_moment = rounded_stochastically(first, generator);
    ++state.steps;
    const at::Tensor size = (second / (1 - std::pow(0.999, state.steps))).sqrt() + 1e-8;
    const at::Tensor update = first / size * (rate / (1 - std::pow(0.9, state.steps)));
    weights.copy_(rounded_stochastically(weights.to(at::kFloat) - update, generator));
  }

  at::Tensor weights;
  double rate;
  State state;
  at::Generator generator = at::detail::createCPUGenerator(42);
};

}  // namespace ampguard::upstream
