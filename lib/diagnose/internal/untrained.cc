#include "ampguard/diagnose/internal/untrained.h"

#include "ampguard/core/internal/modules.h"
#include "ampguard/diagnose/internal/module_locator.h"
#include "ampguard/diagnose/internal/wording.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {

Trained trained_by(const torch::optim::Optimizer& optimizer, const torch::nn::Module& model) {
  std::unordered_map<const void*, bool> has_zero_rate;
  for (const auto& group : optimizer.param_groups()) {
    bool is_zero = false;
    // A program's own class of options need not have a rate.
    error_of([&] { is_zero = group.options().get_lr() == 0; });
    for (const at::Tensor& parameter : group.params()) has_zero_rate.emplace(identity_of(parameter), is_zero);
  }
  Trained trained{.outside = parameters_outside(model, optimizer)};
  std::erase_if(trained.outside, std::not_fn(&at::Tensor::requires_grad));
  for (const auto& item : model.named_parameters()) {
    const auto found = has_zero_rate.find(identity_of(*item));
    if (found == has_zero_rate.end()) {
      trained.not_in_optimizer.insert(item.key());
    } else if (found->second) {
      trained.at_zero_rate.insert(item.key());
    }
  }
  return trained;
}

void UntrainedSearch::add(const ReplayPass& pass) {
  if (!pass.loss()) return;
  has_seen_a_loss_ = true;
  const OperatorTrace& trace = pass.trace();
  for (const TracedOperator& op : trace.operators()) {
    for (const size_t weight : op.weights) read_.insert(identity_of(*trace.weights()[weight]));
  }
  for (const at::Tensor& leaf : pass.leaves()) reached_.insert(identity_of(leaf));

  Tensors known = pass.trained().values();
  for (const Tensors& more : {trace.weights().values(), pass.batch()})
    known.insert(known.end(), more.begin(), more.end());
  // A leaf that the pass has made itself, as a gradient penalty does, is no layer's weight.
  const Tensors unknown = distinct(pass.leaves(), known);
  std::vector<std::string> names;
  for (const at::Tensor& leaf : unknown) {
    const std::optional<size_t> op = trace.first_reader_of(leaf);
    if (!op) continue;
    names.push_back(c10::str("a tensor of ", leaf.sizes(), " that ", trace.operators()[*op].name, " reads",
                             in_module(module_of(model_, trace, *op))));
  }
  if (names.size() > unregistered_.size()) unregistered_ = names;
}

std::vector<UntrainedParameter> UntrainedSearch::found() const {
  std::vector<UntrainedParameter> untrained;
  if (!has_seen_a_loss_) return untrained;
  std::unordered_set<const void*> seen;
  for (const auto& item : model_.named_parameters()) {
    const void* identity = identity_of(*item);
    if (!seen.insert(identity).second) continue;
    const auto add_as = [&](Untrained reason) { untrained.push_back({.name = item.key(), .reason = reason}); };
    if (!item->requires_grad()) {
      add_as(Untrained::kFrozen);
    } else if (!reached_.contains(identity)) {
      add_as(read_.contains(identity) ? Untrained::kDetached : Untrained::kUnused);
    } else if (optimizer_.not_in_optimizer.contains(item.key())) {
      add_as(Untrained::kNotInOptimizer);
    } else if (optimizer_.at_zero_rate.contains(item.key())) {
      add_as(Untrained::kZeroRate);
    }
  }
  for (const std::string& name : unregistered_) untrained.push_back({.name = name, .reason = Untrained::kUnregistered});
  return untrained;
}

std::string sentences_on(const std::vector<UntrainedParameter>& untrained) {
  // These are in the order of Untrained.
  constexpr std::array kBecause = {
      "they are detached from the loss, as by detach() or a NoGradGuard",
      "the forward pass does not use them",
      "they are frozen, and require no gradient",
      "they are unregistered, and so need register_module() or register_parameter() before the optimizer is built",
      "they are missing from the optimizer",
      "their learning rate is 0"};
  std::string text;
  for (size_t reason = 0; reason < kBecause.size(); ++reason) {
    std::vector<std::string> names;
    for (const UntrainedParameter& each : untrained) {
      if (static_cast<size_t>(each.reason) == reason) names.push_back(each.name);
    }
    text += sentence_listing(c10::str("These do not train, because ", kBecause.at(reason), ":"), names);
  }
  return text;
}

}  // namespace ampguard::internal
