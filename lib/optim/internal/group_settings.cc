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

template <class Visit>
void for_each_option_of_muon(Visit visit) {
  visit("ns_coefficients", &GroupOptions::ns_coefficients, "Muon");
  visit("ns_steps", &GroupOptions::ns_steps, "Muon");
  visit("adjust_lr_fn", &GroupOptions::adjust_lr_fn, "Muon");
}

// Calls `visit` with the name of each number in `options`, and a reference to it. An unset option reads as 0,
// but only Muon has numbers for its own options, because the other rules' saved states have none.
template <class Visit>
void for_each_number(GroupOptions& options, Visit visit) {
  const auto visit_numbers = [&]<class Value>(const char* name, std::optional<Value> GroupOptions::* member,
                                              const char* /*of*/) {
    Value unset = {};
    Value& value = options.*member ? *(options.*member) : unset;
    if constexpr (std::is_same_v<Value, Betas>) {
      visit("betas.first", value.first);
      visit("betas.second", value.second);
    } else if constexpr (std::is_same_v<Value, std::array<double, 3>>) {
      visit("ns_coefficients.a", value[0]);
      visit("ns_coefficients.b", value[1]);
      visit("ns_coefficients.c", value[2]);
    } else {
      visit(name, value);
    }
  };
  for_each_option(visit_numbers);
  if (options.ns_steps) for_each_option_of_muon(visit_numbers);
}

}  // namespace

GroupSettings::GroupSettings(const UpdateRule& rule, const GroupOptions& options) : rule_(&rule), options_(options) {
  for_each_number(options_, [](const char* name, auto given) {
    const auto value = static_cast<double>(given);
    if (std::string_view(name).starts_with("ns_coefficients")) {
      AMPGUARD_CHECK_OPTION(is_finite(value), name, value, "finite");
    } else {
      (std::string_view(name).starts_with("betas") ? check_fraction : check_non_negative)(name, value);
    }
  });
  check_combination();
}

GroupSettings GroupSettings::with_options(const GroupOptions& options) const {
  GroupSettings changed(*rule_, options);
  changed.lr_factor_ = lr_factor_;
  return changed;
}

GroupSettings GroupSettings::with_lr_factor(double factor) const {
  check_non_negative("lr_factor", factor);
  GroupSettings scaled = overridden({.lr = options_.lr.value_or(0) * factor});
  scaled.lr_factor_ = factor;
  return scaled;
}

GroupSettings GroupSettings::of(const torch::optim::Optimizer& optimizer,
                                const torch::optim::OptimizerOptions& options_in_group) {
  const auto* own = dynamic_cast<const ExtraGroupOptions*>(&options_in_group);
  const GroupSettings& known =
      (own != nullptr ? *own : dynamic_cast<const ExtraGroupOptions&>(optimizer.defaults())).settings;
  GroupOptions options = known.options_;
  TORCH_CHECK(known.rule_->stock.read_options(options_in_group, options), "ampguard: a parameter group of ",
              known.rule_->name, " holds another optimizer's options; use add_group() or set_group_options()");
  return known.with_options(options);
}

GroupSettings GroupSettings::overridden(const GroupOptions& changes) const {
  GroupOptions options = options_;
  const auto take = [&](const char* name, auto member, const char* of) {
    if (!(changes.*member)) return;
    TORCH_CHECK_VALUE(options.*member, "ampguard: ", name, " is one of the options of ", of, ", not of ", rule_->name);
    options.*member = changes.*member;
  };
  for_each_option(take);
  for_each_option_of_muon(take);
  if (changes.compact) options.compact = changes.compact;
  return with_options(options);
}

GroupPlan GroupSettings::plan() const {
  GroupPlan plan = rule_->plan(options_);
  plan.arithmetic.lr = options_.lr.value_or(0);
  // With an eps of 0, a gradient of 0 would give 0 / 0.
  plan.arithmetic.eps = std::max(plan.arithmetic.eps, std::numeric_limits<float>::min());
  plan.compact = options_.compact.value_or(false);
  plan.arithmetic.rule = rule_->number;
  plan.arithmetic.sign = options_.maximize.value_or(false) ? -1 : 1;
  return plan;
}

std::vector<std::pair<std::string, double>> GroupSettings::numbers() const {
  std::vector<std::pair<std::string, double>> numbers = {{"rule", rule_->number}};
  GroupOptions options = options_;
  for_each_number(options,
                  [&](const char* name, auto value) { numbers.emplace_back(name, static_cast<double>(value)); });
  return numbers;
}

void GroupSettings::check_is_same_rule(double saved_number) const {
  TORCH_CHECK_VALUE(saved_number == rule_->number, "ampguard: the saved state is that of another kind of optimizer");
}

GroupSettings GroupSettings::with_numbers(const at::Tensor& saved) const {
  check_is_same_rule(saved[0].item<double>());
  GroupOptions options = options_;
  int64_t index = 0;
  for_each_number(options, [&]<class Value>(const char* /*name*/, Value& value) {
    value = static_cast<Value>(saved[++index].item<double>());
  });
  return with_options(options);
}

}  // namespace ampguard::internal
