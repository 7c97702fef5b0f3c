#include "kernels/testing/rig.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/narrow_float.h"

namespace ampguard::testing {

using kernels::DType;

double rounded_to(DType type, double value) {
  if (type == DType::kFloat32) return static_cast<float>(value);
  if (!std::isfinite(value) || value == 0) return value;
  const bool fp16 = type == DType::kFloat16;
  const int exponent = std::max(std::ilogb(value), fp16 ? -14 : -126);
  const double spacing = std::ldexp(1.0, exponent - (fp16 ? 10 : 7));
  const double rounded = std::nearbyint(value / spacing) * spacing;
  return std::abs(rounded) >= std::ldexp(1.0, fp16 ? 16 : 128) ? std::copysign(INFINITY, value) : rounded;
}

DeviceMemory::~DeviceMemory() {
  for (void* block : blocks_) backend_.release(block);
}

void* Rig::hold_as(DType type, const std::vector<double>& values, int offset) {
  if (type == DType::kFloat32) return memory_.hold(std::vector<float>(values.begin(), values.end()), offset);
  std::vector<uint16_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [&](double value) { return narrow(static_cast<float>(value), type); });
  return memory_.hold(bits, offset);
}

Rig::Rig(kernels::Backend& backend, Problem problem)
    : backend_(backend), problem_(std::move(problem)), memory_(backend) {
  for (const TensorSpec& tensor : problem_.tensors) {
    const GroupSpec& group = problem_.groups.at(tensor.group);
    const bool adam = group.options.rule != Rule::kSgd;
    const bool has_master = tensor.weight_type != DType::kFloat32;
    const auto zeros_if = [&](bool wanted) {
      return wanted ? memory_.hold(std::vector<float>(tensor.weights.size())) : nullptr;
    };
    slots_.push_back({
        .master = hold_as(DType::kFloat32, tensor.weights, has_master ? 0 : tensor.weight_offset),
        .narrow = has_master ? hold_as(tensor.weight_type, tensor.weights, tensor.weight_offset) : nullptr,
        .first_moment = zeros_if(adam || group.options.momentum != 0),
        .second_moment = zeros_if(adam),
        .max_second_moment = zeros_if(group.amsgrad),
        .average = zeros_if(problem_.one_minus_ema_decay != 0),
        .size = std::ssize(tensor.weights),
        .gradient_type = tensor.gradient_type,
        .narrow_type = tensor.weight_type,
        .group = tensor.group,
    });
  }
  progress_ = memory_.hold(std::vector<kernels::Progress>(slots_.size()));
}

kernels::Decision Rig::step(const Gradients& gradients, const kernels::Context& context) {
  bool has_gradient = false;
  for (size_t index = 0; index < slots_.size(); ++index) {
    const TensorSpec& tensor = problem_.tensors[index];
    const bool present = gradients[index].size() == tensor.weights.size() && !tensor.weights.empty();
    slots_[index].gradient =
        present ? hold_as(tensor.gradient_type, gradients[index], tensor.gradient_offset) : nullptr;
    has_gradient = has_gradient || present;
  }
  std::vector<kernels::GroupRule> rules;
  rules.reserve(problem_.groups.size());
  for (const GroupSpec& group : problem_.groups) rules.push_back(make_group_rule(group.options));
  const std::vector<kernels::Chunk> chunks = kernels::make_chunks(slots_);

  const kernels::Step step{
      .tensors = memory_.hold(slots_),
      .chunks = memory_.hold(chunks),
      .groups = memory_.hold(rules),
      .tensor_count = static_cast<int32_t>(slots_.size()),
      .chunk_count = static_cast<int32_t>(chunks.size()),
      .partials = memory_.allocate<kernels::Partial>(chunks.size()),
      .progress = progress_,
      .coefficients = memory_.allocate<kernels::Coefficients>(slots_.size()),
      .decision = memory_.allocate<kernels::Decision>(1),
      .scale = memory_.hold(std::vector<kernels::ScaleState>{{.scale = problem_.scale}}),
      .policy = {.growth_factor = 2,
                 .backoff_factor = 0.5,
                 .min_scale = 0x1p-20F,
                 .max_scale = 0x1p30F,
                 .growth_interval = 1},
      .divisor = problem_.divisor,
      .max_norm = problem_.max_norm,
      .max_value = static_cast<float>(problem_.max_value),
      .one_minus_ema_decay = static_cast<float>(problem_.one_minus_ema_decay),
      .has_gradient = has_gradient,
  };
  backend_.measure(step, context);
  backend_.decide(step, context);
  backend_.commit(step, context);
  return memory_.read(step.decision, 1).front();
}

std::vector<TensorValues> Rig::values() const {
  const std::vector<kernels::Progress> progress = memory_.read(progress_, slots_.size());
  std::vector<TensorValues> all;
  for (const kernels::TensorSlot& slot : slots_) {
    const auto read = [&](const void* array) {
      const std::vector<float> values = memory_.read(static_cast<const float*>(array), slot.size);
      return std::vector<double>(values.begin(), values.end());
    };
    std::vector<double> narrow;
    for (const uint16_t bits : memory_.read(static_cast<const uint16_t*>(slot.narrow), slot.size)) {
      narrow.push_back(widen(bits, slot.narrow_type));
    }
    all.push_back({.master = read(slot.master),
                   .narrow = narrow,
                   .first_moment = read(slot.first_moment),
                   .second_moment = read(slot.second_moment),
                   .max_second_moment = read(slot.max_second_moment),
                   .average = read(slot.average),
                   .steps = progress[all.size()].steps});
  }
  return all;
}

kernels::GroupRule make_group_rule(const Hyperparameters& options) {
  const bool sgd = options.rule == Rule::kSgd;
  const bool decoupled = options.rule == Rule::kAdamW;
  // Differences are taken in double: 1 - 0.999f is off by one part in 80,000.
  return {
      .lr = options.lr,
      .bias_beta1 = options.beta1,
      .bias_beta2 = options.beta2,
      .init_momentum_from_grad = static_cast<int16_t>(sgd),
      .nesterov = options.nesterov ? 1 : 0,
      .sign = options.maximize ? -1.0F : 1.0F,
      .weight_decay = static_cast<float>(decoupled ? 0 : options.weight_decay),
      .decay_factor = static_cast<float>(decoupled ? 1 - (options.lr * options.weight_decay) : 1),
      .beta1 = static_cast<float>(sgd ? options.momentum : options.beta1),
      .one_minus_beta1 = static_cast<float>(1 - (sgd ? options.dampening : options.beta1)),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .eps = static_cast<float>(options.eps),
  };
}

}  // namespace ampguard::testing
