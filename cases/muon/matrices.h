// Muon's cases give a matrix a diagonal gradient, because its update can then be worked out one number at a time.
#pragma once

#include "harness/case.h"

namespace ampguard::harness {

inline constexpr double kLinear = 3.4445;
inline constexpr double kCubic = -4.7750;
inline constexpr double kQuintic = 2.0315;
inline constexpr int kIterations = 5;

// The Newton-Schulz iteration runs in bf16, and each of its rounds enlarges the errors of the one before.
inline constexpr Tolerance kIterationInBf16 = {.relative = 0.05};

// This model's `w` has the given sizes and begins at 0. Its batches list the gradient row by row.
struct Matrix : Scripted {
  Matrix(const Run& run, at::IntArrayRef sizes, at::ScalarType type = at::kFloat) : Scripted(run, {}, type) {
    w.set_data(at::zeros(sizes, w.options()));
  }

  at::Tensor loss_of(const Values& elements) const { return scripted_loss({w}, gradient(elements)); }
};

// The result lists, row by row, a matrix that has `diagonal` at its top and zeros elsewhere.
inline Values diagonal_matrix(const Values& diagonal, size_t rows) {
  Values elements(rows * diagonal.size());
  for (size_t i = 0; i < diagonal.size(); ++i) elements[i * diagonal.size() + i] = diagonal[i];
  return elements;
}

// The result is the diagonal of a step at this rate, from the polynomial that defines Muon, in fp64.
inline Values exact_step(Values diagonal, double rate = 1) {
  const auto norm = at::tensor(diagonal, at::kDouble).norm().item<double>();
  for (double& x : diagonal) {
    x /= norm;
    for (int i = 0; i < kIterations; ++i) x = kLinear * x + kCubic * std::pow(x, 3) + kQuintic * std::pow(x, 5);
    x *= -rate;
  }
  return diagonal;
}

inline at::Tensor momentum_of(Muon& optimizer) { return adam_state(optimizer)["first_moment"]; }

// Reported arms orthogonalize with this function, which begins by normalizing its argument in place.
inline at::Tensor newton_schulz(at::Tensor x) {
  x.div_(x.norm());
  for (int i = 0; i < kIterations; ++i) {
    const at::Tensor gram = x.t().mm(x);
    x = at::addmm(x, x, at::addmm(gram, gram, gram, kCubic, kQuintic), kLinear);
  }
  return x;
}

// DeepSpeed moves the momentum and replaces the gradient with this update while it reduces the gradients.
inline at::Tensor deepspeed_update(const at::Tensor& grad, const at::Tensor& momentum, double beta) {
  momentum.lerp_(grad, 1 - beta);
  return newton_schulz(grad.lerp(momentum, beta));
}

}  // namespace ampguard::harness
