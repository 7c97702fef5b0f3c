#include "kernels/testing/random_problem.h"

#include <array>

namespace ampguard::testing {
namespace {

using kernels::DType;

constexpr std::array kTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
// These sizes are the kernels' edges: a packet, a pack, the vector widths, a warp, a block and a chunk.
constexpr std::array kEdges = {1, 4, 8, 16, 32, 256, 2048, kernels::kChunkSize, 2 * kernels::kChunkSize};

}  // namespace

GroupSpec RandomProblem::random_group() {
  GroupSpec group{.options = {.rule = static_cast<Rule>(below(3)),
                              .lr = chance(0.5) ? 0.05 : 0.01,
                              .weight_decay = chance(0.5) ? 0.1 : 0,
                              .maximize = chance(0.25)}};
  Hyperparameters& options = group.options;
  if (options.rule == Rule::kSgd) {
    options.momentum = chance(0.7) ? 0.9 : 0;
    options.nesterov = options.momentum != 0 && chance(0.5);
    options.dampening = !options.nesterov && chance(0.5) ? 0.3 : 0;
  } else {
    group.amsgrad = chance(0.4);
    options.beta1 = 0.9;
    options.beta2 = group.amsgrad ? 0.5 : 0.999;
    // eps is large, because where decay all but cancels a gradient, a tiny eps makes Adam's step all rounding error.
    options.eps = 1e-3;
  }
  return group;
}

RandomProblem::RandomProblem(uint64_t seed) : random_(seed) {
  problem_.scale = std::array{1.0F, 1024.0F, 1000.0F, 0.25F}.at(below(4));
  problem_.divisor = chance(0.3) ? 3 : 1;
  problem_.max_norm = chance(0.5) ? 20 : 0;
  problem_.max_value = chance(0.2) ? 0.1 : 0;
  problem_.one_minus_ema_decay = chance(0.4) ? 0.1 : 0;
  for (int groups = 1 + below(3); groups > 0; --groups) problem_.groups.push_back(random_group());

  std::normal_distribution<double> normal;
  const auto add_tensor = [&](int size) {
    TensorSpec tensor{.weights = std::vector<double>(size),
                      .weight_type = kTypes.at(below(3)),
                      .gradient_type = kTypes.at(below(3)),
                      .group = below(problem_.groups.size()),
                      .weight_offset = chance(0.2) ? 1 + below(7) : 0,
                      .gradient_offset = chance(0.2) ? 1 + below(7) : 0};
    for (double& weight : tensor.weights) weight = static_cast<float>(normal(random_));
    problem_.tensors.push_back(tensor);
  };
  if (chance(0.3)) add_tensor(0);
  add_tensor(kEdges.at(seed % kEdges.size()) + 1);
  for (int more = below(6); more > 0; --more) add_tensor(kEdges.at(below(kEdges.size())) + below(3) - 1);
  if (chance(0.3)) add_tensor(0);
}

Gradients RandomProblem::next_gradients() {
  std::normal_distribution<double> normal(0, problem_.scale);
  Gradients gradients;
  bool any = false;
  for (const TensorSpec& tensor : problem_.tensors) {
    std::vector<double>& gradient = gradients.emplace_back(any && chance(0.2) ? 0 : tensor.weights.size());
    for (double& element : gradient) element = rounded_to(tensor.gradient_type, normal(random_));
    any = any || !gradient.empty();
  }
  return gradients;
}

}  // namespace ampguard::testing
