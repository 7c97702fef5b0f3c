// A Diagnoser finds where an inf or a NaN came from, by running one batch again and observing each operator.
//
//   const std::optional<ampguard::StepResult> step = trainer.train_batch(batch).step;  // none inside a window
//   if (step && !step->applied()) std::cerr << trainer.diagnoser().explain(batch).text << '\n';
//
// A Diagnoser costs nothing until one of its methods is called. Each method leaves weights, gradients, buffers and
// random state as they were. Dropout draws new masks, so a failure that depends on them may not recur.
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
  kNone,             // The loss and all gradients are finite.
  kScaleTooHigh,     // Backward overflows at this scale and not at a lower one, which is routine.
  kBadInput,         // The batch holds an inf or a NaN.
  kForwardOverflow,  // The loss is finite in fp32 only, and no scale can help.
  kModelFault,       // The loss is not finite in fp32 either, or a gradient is not finite at scale 1.
};

struct Diagnosis {
  Cause cause = Cause::kNone;
  // This is the first ATen operator, or in backward the first node, that made non-finite values of finite ones.
  std::string operation = {};
  bool in_backward = false;
  // In forward, these are the parameters that fed the operation, nearest first. In backward, they are the parameters
  // whose gradients it spoiled.
  std::vector<std::string> parameters = {};
  // For kScaleTooHigh, `value` is a scaled gradient that did not fit, and `fitting_scale` is the first halving of the
  // scale at which all gradients do.
  std::optional<double> value = std::nullopt;
  std::optional<double> fitting_scale = std::nullopt;
  std::string text = {};  // The text says all of the above in sentences.
};

struct GradientFlow {
  std::vector<std::string> without_gradient;  // These parameters are trainable, but the loss does not reach them.
  std::vector<std::string> only_zeros;
  // For each parameter with a gradient, this is the share of its elements that are 0 here but not in fp32.
  torch::OrderedDict<std::string, double> underflow;
};

struct DiagnoserOptions {
  at::ScalarType precision = at::kFloat;
  double scale = 1;
};

class Diagnoser {
 public:
  // `model` must outlive the Diagnoser.
  Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options = {});

  Diagnosis explain(const Batch& batch) const;

  // Returns the rows that on their own give no loss, a non-finite one, or gradients that overflow at their share of the
  // scale. `axes` has each tensor's batch axis, or none for a tensor that has no rows; by default all have axis 0. The
  // search takes a forward and a backward pass for each row.
  std::vector<int64_t> bad_rows(const Batch& batch, std::vector<std::optional<int64_t>> axes = {}) const;

  GradientFlow gradient_flow(const Batch& batch) const;

 private:
  torch::nn::Module* model_;
  LossFunction loss_;
  DiagnoserOptions options_;
};

}  // namespace ampguard
