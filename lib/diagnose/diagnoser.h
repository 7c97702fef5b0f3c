// Answers "where did this inf come from?", by running one batch again under watch.
//
//   const std::optional<ampguard::StepResult> step = trainer.train_batch(batch).step;  // none inside a window
//   if (step && !step->applied()) std::cerr << trainer.diagnoser().explain(batch).text << '\n';
//
// Nothing is watched until one of these methods is called, so they cost nothing otherwise. Each leaves weights,
// gradients, buffers and random state as they were. Dropout draws anew, so a fault that hangs on it may not recur.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/loss.h"

namespace torch::nn {
class Module;
}

namespace ampguard {

enum class Cause {
  kNone,             // the loss and all gradients are finite
  kScaleTooHigh,     // routine: backward overflows at this scale and not at a lower one
  kBadInput,         // the batch holds an inf or a NaN
  kForwardOverflow,  // the loss is finite in fp32 only, and no scale can help
  kModelFault,       // not finite in fp32, or at scale 1, either
};

struct Diagnosis {
  Cause cause = Cause::kNone;
  // The first operation that made non-finite values of finite ones: an ATen operator, or in backward a node.
  std::string operation = {};
  bool in_backward = false;
  // Forward, those that it was computed from, nearest first. Backward, those whose gradients it spoiled.
  std::vector<std::string> parameters = {};
  // For kScaleTooHigh: a scaled gradient that did not fit, and the first halving of the scale at which all do.
  std::optional<double> value = std::nullopt;
  std::optional<double> fitting_scale = std::nullopt;
  std::string text = {};  // all of the above, for a person
};

struct GradientFlow {
  std::vector<std::string> without_gradient;  // trainable, but not reached by the loss
  std::vector<std::string> only_zeros;
  // For each parameter with a gradient, the share of its elements that are 0 here but not in fp32.
  torch::OrderedDict<std::string, double> underflow;
};

struct DiagnoserOptions {
  at::ScalarType precision = at::kFloat;
  double scale = 1;
};

class Diagnoser {
 public:
  // `model` must outlive this.
  Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options = {});

  Diagnosis explain(const Batch& batch) const;

  // The rows that on their own give no loss, a non-finite one, or gradients that overflow at their share of the
  // scale. `axes` has each tensor's batch axis, or none for one that has no rows; by default all have axis 0.
  // It takes a forward and a backward pass for each row.
  std::vector<int64_t> bad_rows(const Batch& batch, std::vector<std::optional<int64_t>> axes = {}) const;

  GradientFlow gradient_flow(const Batch& batch) const;

 private:
  torch::nn::Module* model_;
  LossFunction loss_;
  DiagnoserOptions options_;
};

}  // namespace ampguard
