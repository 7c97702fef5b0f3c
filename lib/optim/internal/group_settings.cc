#include "ampguard/optim/internal/group_settings.h"

#include <algorithm>
#include <limits>

namespace ampguard::internal {
namespace {

using Betas = std::pair<double, double>;

// Calls `visit` with each option's name, its member of GroupOptions, and a rule that has it.
template <class Visit>
void for_each_option(Visit visit) {
  visit("lr", &GroupOptions::lr, "SGD");
  visit("weight_decay", &GroupOptions::weight_decay, "SGD");
  visit("maximize", &GroupOptions::maximize, "SGD");
  visit("momentum", &GroupOptions::momentum, "SGD");
  visit("dampening", &GroupOptions::dampening, "SGD");
  visit("nesterov", &GroupOptions::nesterov, "SGD");
  visit("betas", &GroupOptions::betas, "Adam");
  visit("eps", &GroupOptions::eps, "Adam");
  visit("amsgrad", &GroupOptions::amsgrad, "Adam");
}

// Calls `visit` with the name of each number in `options`, and a reference to it. An unset option reads as 0.
template <class Visit>
void for_each_number(GroupOptions& options, Visit visit) {
  for_each_option([&]<class Value>(const char* name, std::optional<Value> GroupOptions::* member, const char* /*of*/) {
    Value unset = {};
    Value& value = options.*member ? *(options.*member) : unset;
    if constexpr (std::is_same_v<Value, Betas>) {
      visit("betas.first", value.first);
      visit("betas.second", value.second);
    } else {
      visit(name, value);
    }
  });
}

}  // namespace

GroupSettings::GroupSettings(const UpdateRule& rule, const GroupOptions& options) : rule_(&rule), options_(options) {
  for_each_number(options_, [](const char* name, double value) {
    (std::string_view(name).starts_with("betas") ? check_fraction : check_non_negative)(name, value);
  });
  check_combination();
}

GroupSettings GroupSettings::of(const torch::optim::Optimizer& optimizer,
                                const torch::optim::OptimizerOptions& options_in_group) {
  const auto* own = dynamic_cast<const ExtraGroupOptions*>(&options_in_group);
  const GroupSettings& known =
      (own != nullptr ? *own : dynamic_cast<const ExtraGroupOptions&>(optimizer.defaults())).settings;
  GroupOptions options = known.options_;
  TORCH_CHECK(known.rule_->stock.read_options(options_in_group, options), "ampguard: a parameter group of ",
              known.rule_->name, " holds another optimizer's options; use add_group() or set_group_options()");
  return {*known.rule_, options};
}

GroupSettings GroupSettings::overridden(const GroupOptions& changes) const {
  GroupOptions options = options_;
  for_each_option([&](const char* name, auto member, const char* of) {
    if (!(changes.*member)) return;
    TORCH_CHECK_VALUE(options.*member, "ampguard: ", name, " is one of the options of ", of, ", not of ", rule_->name);
    options.*member = changes.*member;
  });
  return {*rule_, options};
}

GroupPlan GroupSettings::plan() const {
  GroupPlan plan = rule_->plan(options_);
  plan.arithmetic.lr = options_.lr.value_or(0);
  // With an eps of 0, a gradient of 0 would give 0 / 0.
  plan.arithmetic.eps = std::max(plan.arithmetic.eps, std::numeric_limits<float>::min());
  plan.arithmetic.rule = rule_->number;
  plan.arithmetic.sign = options_.maximize.value_or(false) ? -1 : 1;
  return plan;
}

std::vector<std::pair<std::string, double>> GroupSettings::numbers() const {
  std::vector<std::pair<std::string, double>> numbers = {{"rule", rule_->number}};
  GroupOptions options = options_;
  for_each_number(options, [&](const char* name, double value) { numbers.emplace_back(name, value); });
  return numbers;
}

GroupSettings GroupSettings::with_numbers(const at::Tensor& saved) const {
  TORCH_CHECK_VALUE(saved[0].item<double>() == rule_->number,
                    "ampguard: the saved state is that of another kind of optimizer");
  GroupOptions options = options_;
  int64_t index = 0;
  for_each_number(options, [&]<class Value>(const char* /*name*/, Value& value) {
    value = static_cast<Value>(saved[++index].item<double>());
  });
  return {*rule_, options};
}

}  // namespace ampguard::internal
