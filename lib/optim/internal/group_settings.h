// One parameter group's options, in the place where LibTorch's schedulers look for them.
#pragma once

#include <memory>

#include "ampguard/optim/optimizers.h"
#include "kernels/step.h"

namespace ampguard::internal {

// What the kernels have to know of a group.
struct GroupPlan {
  kernels::GroupRule arithmetic;
  bool first_moment = false;
  bool second_moment = false;
  bool max_second_moment = false;
};

// Each is defined in a file of its own, such as sgd.cc.
struct UpdateRule {
  int16_t number;  // part of the saved format
  const char* name;
  // Throws for options that do not go together.
  GroupPlan (*plan)(const GroupOptions& options);
};

class GroupSettings final : public torch::optim::OptimizerOptions {
 public:
  // The options that are set are those that the rule has. Throws if one is out of range.
  GroupSettings(const UpdateRule& rule, const GroupOptions& options);

  static const GroupSettings& of(const torch::optim::OptimizerParamGroup& group);

  GroupSettings overridden(const GroupOptions& changes) const;
  GroupPlan plan() const;

  // The rule's number and all options, as doubles. The order is part of the saved format.
  std::vector<std::pair<std::string, double>> numbers() const;
  GroupSettings with_numbers(const at::Tensor& saved) const;

  std::unique_ptr<OptimizerOptions> clone() const override { return std::make_unique<GroupSettings>(*this); }
  double get_lr() const override { return options_.lr.value_or(0); }
  void set_lr(double lr) override { *this = overridden({.lr = lr}); }

 private:
  const UpdateRule* rule_;
  GroupOptions options_;
};

}  // namespace ampguard::internal
