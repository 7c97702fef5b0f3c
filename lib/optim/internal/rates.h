// Rates computes an optimizer's learning rates, as its base rates times the factors of its schedules.
//
// The groups' options hold the rates in force, and anyone may write them. A rate that is not the one that was last set
// here has been changed by the program or by one of LibTorch's schedulers, and that changes the base.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>
#include <vector>

namespace ampguard::internal {

// A RateFactor is what one schedule asks for at its current step.
struct RateFactor {
  double value = 1;
  std::optional<double> momentum = std::nullopt;
  std::optional<double> base = std::nullopt;  // If set, this times a group's lr_factor replaces its base rate.
  std::weak_ptr<RateFactor> replaced_by = {};
};

// Returns the ParameterGroup::lr_factor that is part of a group's rate, which is 1 unless the group is one of ours.
double lr_factor_in(const torch::optim::OptimizerOptions& options);

class Rates {
 public:
  // The factor counts for as long as it lives. If it `starts_afresh`, it replaces the earlier factors.
  void add(torch::optim::Optimizer& optimizer, const std::shared_ptr<RateFactor>& factor, bool starts_afresh);
  // Sets the rate of each group from `first` on.
  void apply(torch::optim::Optimizer& optimizer, size_t first = 0);
  // Puts the groups that have been added on the schedules, and leaves the others.
  void follow_groups(torch::optim::Optimizer& optimizer);

  bool has_a_schedule() const { return !live_factors().empty(); }
  // Returns whether anything else has changed a rate since it was set here.
  bool was_changed(const torch::optim::Optimizer& optimizer) const;
  // Returns the base rates of the groups that a schedule has seen, adjusted for any outside change of their rates.
  std::vector<double> bases(const torch::optim::Optimizer& optimizer) const;
  // Returns the base rates as they are stored, with no such adjustment.
  std::vector<double> kept_bases() const;
  // Stores these bases, and takes the rates in force to have come from them.
  void set_bases(const torch::optim::Optimizer& optimizer, const std::vector<double>& bases);
  // Makes any outside change of the rates part of the bases.
  void rebase(const torch::optim::Optimizer& optimizer) { set_bases(optimizer, bases(optimizer)); }
  // Lowers one group's rate, and its base in proportion.
  void cut(torch::optim::Optimizer& optimizer, size_t group, double rate);

  // Call this after the rates have been loaded. With no saved bases, a live schedule keeps its own.
  void load(const torch::optim::Optimizer& optimizer, const std::vector<double>& saved);

 private:
  struct Group {
    double base;
    double rate;  // This is the rate as it was last set here.
  };

  std::vector<std::shared_ptr<RateFactor>> live_factors() const;

  std::vector<Group> groups_;
  std::vector<std::weak_ptr<RateFactor>> factors_;
};

}  // namespace ampguard::internal
