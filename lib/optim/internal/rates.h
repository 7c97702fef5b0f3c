// An optimizer's learning rates, as its base rates times the factors of its schedules.
//
// The groups' options hold the rates in force, and anyone may write them. A rate that is not the one that was last set
// here has been changed by the program or by one of LibTorch's schedulers, and that changes the base.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>
#include <vector>

namespace ampguard::internal {

// What one schedule asks for at its current step.
struct RateFactor {
  double value = 1;
  std::optional<double> momentum = std::nullopt;
  std::optional<double> base = std::nullopt;  // for every group that it meets
  std::weak_ptr<RateFactor> replaced_by = {};
};

// Throws for an optimizer that has none.
double& momentum_in(torch::optim::OptimizerOptions& options);

class Rates {
 public:
  // It counts for as long as it lives. If it `starts_afresh`, the earlier ones no longer do.
  void add(torch::optim::Optimizer& optimizer, const std::shared_ptr<RateFactor>& factor, bool starts_afresh);
  // Sets each group's rate.
  void apply(torch::optim::Optimizer& optimizer);
  // Puts the groups that have been added on the schedules, and leaves the others.
  void follow_groups(torch::optim::Optimizer& optimizer);

  // Whether anything else has changed a rate since it was set here.
  bool was_changed(const torch::optim::Optimizer& optimizer) const;
  // Of the groups that a schedule has met, with any change of their rates taken in.
  std::vector<double> bases(const torch::optim::Optimizer& optimizer) const;
  // The same without such changes.
  std::vector<double> kept_bases() const;
  // The rates in force count as having come from these.
  void set_bases(const torch::optim::Optimizer& optimizer, const std::vector<double>& bases);
  // Takes in any change of the rates.
  void rebase(const torch::optim::Optimizer& optimizer) { set_bases(optimizer, bases(optimizer)); }
  // Lowers one group's rate, and its base in proportion.
  void cut(torch::optim::Optimizer& optimizer, size_t group, double rate);

  // After the rates have been loaded. With no saved bases, a live schedule keeps its own.
  void load(const torch::optim::Optimizer& optimizer, const std::vector<double>& saved);

 private:
  struct Group {
    double base;
    double rate;  // as it was last set
  };

  std::vector<std::shared_ptr<RateFactor>> live_factors() const;
  void apply_from(torch::optim::Optimizer& optimizer, size_t first);

  std::vector<Group> groups_;
  std::vector<std::weak_ptr<RateFactor>> factors_;
};

}  // namespace ampguard::internal
