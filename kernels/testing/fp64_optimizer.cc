#include "kernels/testing/fp64_optimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ampguard::testing {
namespace {

void update(Fp64Optimizer::Tensor& tensor, size_t at, double gradient, const GroupSpec& group) {
  const Hyperparameters& options = group.options;
  double& weight = tensor.weights[at];
  double& first = tensor.first[at];
  if (options.maximize) gradient = -gradient;
  if (options.rule == Rule::kAdamW) {
    weight *= 1 - (options.lr * options.weight_decay);
  } else {
    gradient += options.weight_decay * weight;
  }
  if (options.rule == Rule::kSgd) {
    if (options.momentum != 0) {
      first = tensor.steps == 1 ? gradient : (options.momentum * first) + ((1 - options.dampening) * gradient);
      gradient = options.nesterov ? gradient + (options.momentum * first) : first;
    }
    weight -= options.lr * gradient;
    return;
  }
  double& second = tensor.second[at];
  first = (options.beta1 * first) + ((1 - options.beta1) * gradient);
  second = (options.beta2 * second) + ((1 - options.beta2) * gradient * gradient);
  tensor.largest_second[at] = std::max(tensor.largest_second[at], second);
  const double used = group.amsgrad ? tensor.largest_second[at] : second;
  const auto steps = static_cast<double>(tensor.steps);
  weight -= options.lr * (first / (1 - std::pow(options.beta1, steps))) /
            (std::sqrt(used / (1 - std::pow(options.beta2, steps))) + options.eps);
}

}  // namespace

Fp64Optimizer::Fp64Optimizer(Problem problem) : problem_(std::move(problem)) {
  for (const TensorSpec& tensor : problem_.tensors) {
    const std::vector<double> zeros(tensor.weights.size());
    tensors_.push_back(
        {.weights = tensor.weights, .first = zeros, .second = zeros, .largest_second = zeros, .average = {}});
  }
}

double Fp64Optimizer::step(const Gradients& gradients) {
  const double unscale = 1 / (problem_.scale * problem_.divisor);
  double sum = 0;
  for (const std::vector<double>& gradient : gradients) {
    for (const double element : gradient) sum += element * unscale * element * unscale;
  }
  const double norm = std::sqrt(sum);
  const double clip = problem_.max_norm > 0 ? std::min(1.0, problem_.max_norm / (norm + 1e-6)) : 1;
  const double limit = problem_.max_value > 0 ? problem_.max_value : INFINITY;

  for (size_t index = 0; index < tensors_.size(); ++index) {
    Tensor& tensor = tensors_[index];
    tensor.steps += gradients[index].empty() ? 0 : 1;
    for (size_t at = 0; at < gradients[index].size(); ++at) {
      update(tensor, at, std::clamp(gradients[index][at] * unscale * clip, -limit, limit),
             problem_.groups[problem_.tensors[index].group]);
    }
    if (problem_.one_minus_ema_decay == 0) continue;
    if (tensor.average.empty()) tensor.average = tensor.weights;
    for (size_t at = 0; at < tensor.weights.size(); ++at) {
      tensor.average[at] += problem_.one_minus_ema_decay * (tensor.weights[at] - tensor.average[at]);
    }
  }
  return norm;
}

}  // namespace ampguard::testing
