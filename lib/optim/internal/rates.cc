#include "ampguard/optim/internal/rates.h"

#include <torch/optim.h>

#include <algorithm>

#include "ampguard/optim/internal/group_settings.h"

namespace ampguard::internal {
namespace {

double rate_in_force(const torch::optim::Optimizer& optimizer, size_t group) {
  return optimizer.param_groups()[group].options().get_lr();
}

double& momentum_in(torch::optim::OptimizerOptions& options) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::SGDOptions*>(&options)) return its->momentum();
  if (auto* its = dynamic_cast<optim::RMSpropOptions*>(&options)) return its->momentum();
  if (auto* its = dynamic_cast<optim::AdamOptions*>(&options)) return std::get<0>(its->betas());
  if (auto* its = dynamic_cast<optim::AdamWOptions*>(&options)) return std::get<0>(its->betas());
  TORCH_CHECK_VALUE(false, "ampguard: this optimizer has no momentum to cycle; set cycle_momentum = false");
}

void check_has_momentum(torch::optim::Optimizer& optimizer) {
  for (auto& group : optimizer.param_groups()) momentum_in(group.options());
}

}  // namespace

double lr_factor_in(const torch::optim::OptimizerOptions& options) {
  const auto* ours = dynamic_cast<const ExtraGroupOptions*>(&options);
  return ours != nullptr ? ours->settings.lr_factor() : 1;
}

std::vector<std::shared_ptr<RateFactor>> Rates::live_factors() const {
  std::vector<std::shared_ptr<RateFactor>> live;
  for (const std::weak_ptr<RateFactor>& weak : factors_) {
    if (auto factor = weak.lock(); factor && factor->replaced_by.expired()) live.push_back(std::move(factor));
  }
  return live;
}

void Rates::add(torch::optim::Optimizer& optimizer, const std::shared_ptr<RateFactor>& factor, bool starts_afresh) {
  if (factor->momentum) check_has_momentum(optimizer);
  std::erase_if(factors_, [](const std::weak_ptr<RateFactor>& other) { return other.expired(); });
  // A rate that the program has just set is meant as the new base.
  if (starts_afresh || was_changed(optimizer)) {
    for (const std::weak_ptr<RateFactor>& other : factors_) other.lock()->replaced_by = factor;
  }
  rebase(optimizer);
  if (factor->base) groups_.clear();
  factors_.push_back(factor);
  apply(optimizer);
}

void Rates::apply(torch::optim::Optimizer& optimizer, size_t first) {
  const auto factors = live_factors();
  auto& groups = optimizer.param_groups();
  while (groups_.size() > groups.size()) groups_.pop_back();
  for (size_t index = first; index < groups.size(); ++index) {
    torch::optim::OptimizerOptions& options = groups[index].options();
    double base = options.get_lr();
    double product = 1;
    for (const auto& factor : factors) {
      if (factor->base) base = *factor->base * lr_factor_in(options);
      product *= factor->value;
      if (factor->momentum) momentum_in(options) = *factor->momentum;
    }
    if (index == groups_.size()) groups_.push_back({.base = base, .rate = options.get_lr()});
    options.set_lr(groups_[index].base * product);
    groups_[index].rate = options.get_lr();
  }
}

void Rates::follow_groups(torch::optim::Optimizer& optimizer) {
  if (groups_.size() < optimizer.param_groups().size() && !live_factors().empty()) apply(optimizer, groups_.size());
}

bool Rates::was_changed(const torch::optim::Optimizer& optimizer) const {
  for (size_t index = 0; index < std::min(groups_.size(), optimizer.param_groups().size()); ++index) {
    if (rate_in_force(optimizer, index) != groups_[index].rate) return true;
  }
  return false;
}

std::vector<double> Rates::kept_bases() const {
  std::vector<double> bases;
  bases.reserve(groups_.size());
  for (const Group& group : groups_) bases.push_back(group.base);
  return bases;
}

std::vector<double> Rates::bases(const torch::optim::Optimizer& optimizer) const {
  const bool is_scheduled = !live_factors().empty();
  std::vector<double> bases = kept_bases();
  bases.resize(std::min(bases.size(), optimizer.param_groups().size()));
  for (size_t index = 0; index < bases.size(); ++index) {
    const auto [base, before] = groups_[index];
    const double rate = rate_in_force(optimizer, index);
    if (rate == before) continue;
    // The base changes in proportion, but a rate that is raised early in a warm-up must not multiply it.
    const double limit = std::max(base, rate);
    bases[index] = !is_scheduled ? rate : before > 0 ? std::min(base * (rate / before), limit) : limit;
  }
  return bases;
}

void Rates::set_bases(const torch::optim::Optimizer& optimizer, const std::vector<double>& bases) {
  groups_.clear();
  for (size_t index = 0; index < std::min(bases.size(), optimizer.param_groups().size()); ++index)
    groups_.push_back({.base = bases[index], .rate = rate_in_force(optimizer, index)});
}

void Rates::cut(torch::optim::Optimizer& optimizer, size_t group, double rate) {
  rebase(optimizer);
  const double before = rate_in_force(optimizer, group);
  optimizer.param_groups()[group].options().set_lr(rate);
  if (group < groups_.size()) groups_[group] = {.base = groups_[group].base * (rate / before), .rate = rate};
}

void Rates::load(const torch::optim::Optimizer& optimizer, const std::vector<double>& saved) {
  set_bases(optimizer, saved.empty() && !live_factors().empty() ? kept_bases() : saved);
}

}  // namespace ampguard::internal
