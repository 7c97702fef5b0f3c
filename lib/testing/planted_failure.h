// A planted failure is a small model with a known fault, a batch that sets the fault off, and the true diagnosis.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ampguard/core/loss.h"
#include "ampguard/diagnose/diagnosis.h"

namespace ampguard::testing {

struct PlantedModel {
  std::shared_ptr<torch::nn::Module> model;
  LossFunction loss;  // The function keeps the model alive.
};

// A failure depends only on the batch, the weights and LibTorch's random draws. The mended model passes on the bad
// batch with the faulty model's weights, and also on any of that batch's rows and time steps.
struct PlantedFailure {
  std::string name;
  // The model is on the CPU. Both variants have the same parameters and buffers.
  std::function<PlantedModel(bool mended)> build;
  // The batch is on the CPU, and is drawn from the default generator.
  std::function<Batch(bool is_bad)> batch;
  at::ScalarType precision = at::kFloat;  // The loss function runs under an Autocast of this type.

  FailureKind kind = FailureKind::kNonFiniteLoss;
  Cause cause = Cause::kModelFault;
  // In forward, this is the outermost ATen operator, such as aten::softmax and not aten::_softmax. LibTorch's Linear
  // calls aten::addmm or aten::matmul itself.
  std::string operation;
  std::string module;

  // These are the fewest rows and time steps that still fail at that operation. They count along the first two axes of
  // the batch's first tensor. `steps` is unset for images, and where it depends on how the lengths are cut.
  int64_t rows = 1;
  std::optional<int64_t> steps = std::nullopt;
  int64_t row_axis = 0;
  bool needs_luck = false;  // A random draw sets the fault off, on any batch, so a test trains until it happens.
};

}  // namespace ampguard::testing
