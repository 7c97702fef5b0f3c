// Turns the traces of a failed pass into a Diagnosis, which names the operator and its module.
#pragma once

#include "ampguard/diagnose/internal/backward_trace.h"
#include "ampguard/diagnose/internal/replay_pass.h"

namespace ampguard::internal {

struct Blame {
  Diagnosis diagnosis = {};
  // A forward operator has made non-finite values, so it remains to be seen whether it does so in fp32 too.
  bool is_forward_accident = false;
  bool is_narrow_overflow = false;  // This stands in for that answer if the model cannot run in fp32.
  std::string more_text = {};       // These sentences follow that answer.
};

// The pass has to have a trace. `gradients` are those of the pass that `backward` has observed.
class Blamer {
 public:
  Blamer(const torch::nn::Module& model, ReplayPass& pass) : model_(model), pass_(pass), trace_(pass.trace()) {}

  Blame exception(const std::string& message, const std::optional<GraphNode>& thrower) const;
  Blame non_finite_loss() const;
  Blame non_finite_statistics() const;
  Blame non_finite_gradient(const BackwardTrace& backward, const Tensors& gradients) const;
  // With `finds_scale`, backward runs again at each lower scale until it fits.
  Blame scale_too_high(const BackwardTrace& backward, const Tensors& gradients, double scale, bool finds_scale) const;
  Blame spike_in_loss() const;
  Blame spike_in_norm(const BackwardTrace& backward, const Tensors& gradients) const;

 private:
  Diagnosis at_operator(Cause cause, std::optional<size_t> op) const;
  Diagnosis at_node(Cause cause, const std::optional<GraphNode>& node) const;
  Blame from_origin(const Origin& origin, const std::string& victim) const;
  std::vector<std::string> spoiled(const Tensors& gradients) const;

  const torch::nn::Module& model_;
  ReplayPass& pass_;
  const OperatorTrace& trace_;
};

}  // namespace ampguard::internal
