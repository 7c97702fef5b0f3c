// GroupSettings holds one parameter group's options, and converts them to and from the classes in which LibTorch's
// schedulers and programs look for them.
#pragma once

#include <functional>
#include <memory>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/internal/orthogonalize.h"
#include "ampguard/optim/optimizers.h"
#include "kernels/step.h"

namespace ampguard::internal {

// A GroupPlan is what the kernels have to know of a group.
struct GroupPlan {
  kernels::GroupRule arithmetic;
  bool first_moment = false;
  bool second_moment = false;
  bool max_second_moment = false;
  bool compact = false;
  std::optional<Orthogonalization> orthogonalization = std::nullopt;  // Only Muon has this.

  bool has_same_arrays(const GroupPlan& other) const {
    return first_moment == other.first_moment && second_moment == other.second_moment &&
           max_second_moment == other.max_second_moment && compact == other.compact;
  }
};

class GroupSettings;

// A program that was written for torch::optim casts a group's options, and a parameter's state, to LibTorch's classes
// without checking, so they have to be of those classes. stock_types() fills in these functions for a pair of them.
struct StockTypes {
  std::unique_ptr<torch::optim::OptimizerOptions> (*make_options)(const GroupSettings& settings);
  // Sets those of `options` that LibTorch's class has. It returns false if the group holds another class.
  bool (*read_options)(const torch::optim::OptimizerOptions& options_in_group, GroupOptions& options);
  std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)();
};

// An UpdateRule describes one kind of optimizer, and is defined in a file of its own, such as sgd.cc.
struct UpdateRule {
  int16_t number;  // The number is part of the saved format.
  const char* name;
  // This function throws for options that do not go together.
  GroupPlan (*plan)(const GroupOptions& options);
  StockTypes stock;
};

class GroupSettings {
 public:
  // Exactly the options that the rule has must be set. The constructor throws if one is out of range.
  GroupSettings(const UpdateRule& rule, const GroupOptions& options);

  // `options_in_group` are a group's options, or the defaults, of an ampguard::Optimizer.
  static GroupSettings of(const torch::optim::Optimizer& optimizer,
                          const torch::optim::OptimizerOptions& options_in_group);
  std::unique_ptr<torch::optim::OptimizerOptions> to_stock() const { return rule_->stock.make_options(*this); }

  const UpdateRule& rule() const { return *rule_; }
  const GroupOptions& options() const { return options_; }
  GroupSettings overridden(const GroupOptions& changes) const;
  GroupPlan plan() const;
  // The factor is already part of the rate. It is kept for a schedule that gives all groups a new base rate.
  double lr_factor() const { return lr_factor_; }
  GroupSettings with_lr_factor(double factor) const;

  // Returns the rule's number and all options, as doubles. Their order is part of the saved format. `compact` is not
  // among them, so that state loads with or without it.
  std::vector<std::pair<std::string, double>> numbers() const;
  void check_is_same_rule(double saved_number) const;
  GroupSettings with_numbers(const at::Tensor& saved) const;

 private:
  // A rule's plan() throws for options that do not go together.
  void check_combination() const { rule_->plan(options_); }

  GroupSettings with_options(const GroupOptions& options) const;

  const UpdateRule* rule_;
  GroupOptions options_;
  double lr_factor_ = 1;
};

// This base holds the options that LibTorch's class lacks.
struct ExtraGroupOptions {
  GroupSettings settings;
  std::function<void()> on_new_rate = nullptr;
};

// Calls `visit` with each option that both LibTorch's class and GroupOptions have.
template <class Stock, class Options, class Visit>
void for_each_shared_option(Stock& stock, Options& ours, Visit visit) {
  visit(stock.lr(), ours.lr);
  if constexpr (requires { stock.weight_decay(); }) visit(stock.weight_decay(), ours.weight_decay);
  if constexpr (requires { stock.momentum(); }) visit(stock.momentum(), ours.momentum);
  if constexpr (requires { stock.dampening(); }) visit(stock.dampening(), ours.dampening);
  if constexpr (requires { stock.nesterov(); }) visit(stock.nesterov(), ours.nesterov);
  if constexpr (requires { stock.betas(); }) visit(stock.betas(), ours.betas);
  if constexpr (requires { stock.eps(); }) visit(stock.eps(), ours.eps);
  if constexpr (requires { stock.amsgrad(); }) visit(stock.amsgrad(), ours.amsgrad);
}

template <class Stock>
struct StockGroupOptions final : Stock, ExtraGroupOptions {
  explicit StockGroupOptions(const GroupSettings& given) : Stock(0), ExtraGroupOptions{given} {
    for_each_shared_option(*this, given.options(), [](auto& theirs, const auto& ours) {
      if (ours) theirs = *ours;
    });
  }
  std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
    return std::make_unique<StockGroupOptions>(*this);
  }
  void set_lr(double rate) override {
    check_non_negative("lr", rate);
    ScopeGuard on_error([this, before = Stock::get_lr()] { Stock::set_lr(before); });
    Stock::set_lr(rate);
    if (on_new_rate) on_new_rate();
    on_error.release();
  }
};

template <class StockOptions, class StockState>
constexpr StockTypes stock_types() {
  return {.make_options = [](const GroupSettings& settings) -> std::unique_ptr<torch::optim::OptimizerOptions> {
            return std::make_unique<StockGroupOptions<StockOptions>>(settings);
          },
          .read_options =
              [](const torch::optim::OptimizerOptions& options_in_group, GroupOptions& options) {
                const auto* stock = dynamic_cast<const StockOptions*>(&options_in_group);
                if (stock == nullptr) return false;
                for_each_shared_option(*stock, options,
                                       []<class Value>(const auto& theirs, std::optional<Value>& ours) {
                                         if constexpr (std::is_arithmetic_v<Value>) {
                                           if (ours) ours = theirs;
                                         } else if (ours) {
                                           ours = std::make_from_tuple<Value>(theirs);
                                         }
                                       });
                return true;
              },
          .make_state = []() -> std::unique_ptr<torch::optim::OptimizerParamState> {
            return std::make_unique<StockState>();
          }};
}

}  // namespace ampguard::internal
