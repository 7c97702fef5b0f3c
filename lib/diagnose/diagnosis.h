// The answers of a Diagnoser and of a Recording.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/types.h"

namespace ampguard {

// A window fails in one of these ways. An overflow that a lower loss scale would avoid is no failure.
enum class FailureKind { kNonFiniteLoss, kNonFiniteGradient, kNonFiniteStatistics, kSpike, kException, kStall };

// The log and a recording have these names, such as "non_finite_loss".
std::string to_string(FailureKind kind);

enum class Cause {
  kNone,             // The loss and all gradients are finite.
  kScaleTooHigh,     // Backward overflows at this scale and not at a lower one, which is routine.
  kBadInput,         // An inf or a NaN in the batch reaches the loss or a gradient.
  kForwardOverflow,  // The forward pass is finite in fp32 only, and no scale can help.
  kModelFault,       // The forward pass is not finite in fp32 either, or a gradient is not finite at scale 1.
  kSpike,            // The loss or the gradients' norm is above the limit that the run had.
  kException,        // The loss function or backward throws.
  kNoGradient,       // The run has stalled, because the window gives the optimizer no gradient.
};

enum class Untrained {
  kDetached,        // The forward pass reads the parameter, but no gradient comes back to it.
  kUnused,          // The forward pass does not read the parameter.
  kFrozen,          // The parameter does not require a gradient.
  kUnregistered,    // The tensor gets a gradient, but it is neither the model's nor the optimizer's.
  kNotInOptimizer,  // The parameter is the model's, but not the optimizer's.
  kZeroRate,        // The learning rate of the parameter's group is 0.
};

struct UntrainedParameter {
  std::string name;  // An unregistered tensor has no name, so this says its shape and where it is used.
  Untrained reason = Untrained::kDetached;
};

struct Diagnosis {
  Cause cause = Cause::kNone;
  // This ATen operator, or in backward this node, made the non-finite values that reached the loss or a gradient. If
  // those were in the batch or a weight already, it is the first to compute with them. For a spike it is the one that
  // enlarges its input most, and for an exception the one that threw.
  std::string operation = {};
  bool in_backward = false;
  // In forward, these are the parameters that fed the operation, nearest first. In backward, they are the parameters
  // whose gradients it spoiled. If a weight or a buffer was not finite already, this names it.
  std::vector<std::string> parameters = {};
  // For kScaleTooHigh, `value` is a scaled gradient that did not fit, and `fitting_scale` is the first halving of the
  // scale at which all gradients do.
  std::optional<double> value = std::nullopt;
  std::optional<double> fitting_scale = std::nullopt;
  std::string text = {};  // The text says all of this struct in sentences.
  // This submodule called the operation, and has its name from named_modules(). The name is empty for the model itself
  // and for the loss function.
  std::string module = {};
  int64_t batch = 0;  // This counts the window's micro-batches from 0, rank after rank.
  std::vector<UntrainedParameter> untrained = {};
};

struct GradientFlow {
  std::vector<std::string> without_gradient;  // These parameters are trainable, but the loss does not reach them.
  std::vector<std::string> only_zeros;
  // For each parameter with a gradient, this is the share of its elements that are 0 here but not in fp32.
  torch::OrderedDict<std::string, double> underflow;
  std::vector<UntrainedParameter> untrained = {};
  std::string text = {};  // The text says in sentences which parameters do not train, and why.
};

}  // namespace ampguard
