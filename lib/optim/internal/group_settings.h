// One parameter group's options, and how they are held where LibTorch's schedulers and programs look for them.
#pragma once

#include <functional>
#include <memory>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/optimizers.h"
#include "kernels/step.h"

namespace ampguard::internal {

// What the kernels have to know of a group.
struct GroupPlan {
  kernels::GroupRule arithmetic;
  bool first_moment = false;
  bool second_moment = false;
  bool max_second_moment = false;

  bool has_same_arrays(const GroupPlan& other) const {
    return first_moment == other.first_moment && second_moment == other.second_moment &&
           max_second_moment == other.max_second_moment;
  }
};

class GroupSettings;

// A program that was written for torch::optim casts a group's options, and a parameter's state, to LibTorch's classes
// without asking. So that is what they are. stock_types() makes one of these.
struct StockTypes {
  std::unique_ptr<torch::optim::OptimizerOptions> (*hold)(const GroupSettings& settings);
  // Sets those of `options` that LibTorch's class has. False if `held` is of another class.
  bool (*read)(const torch::optim::OptimizerOptions& held, GroupOptions& options);
  std::unique_ptr<torch::optim::OptimizerParamState> (*empty_state)();
};

// Each is defined in a file of its own, such as sgd.cc.
struct UpdateRule {
  int16_t number;  // part of the saved format
  const char* name;
  // Throws for options that do not go together.
  GroupPlan (*plan)(const GroupOptions& options);
  StockTypes twin;
};

class GroupSettings {
 public:
  // The options that are set are those that the rule has. Throws if one is out of range.
  GroupSettings(const UpdateRule& rule, const GroupOptions& options);

  // `held` are a group's options, or the defaults, of one of our optimizers.
  static GroupSettings of(const torch::optim::Optimizer& optimizer, const torch::optim::OptimizerOptions& held);
  std::unique_ptr<torch::optim::OptimizerOptions> held() const { return rule_->twin.hold(*this); }

  const UpdateRule& rule() const { return *rule_; }
  const GroupOptions& options() const { return options_; }
  GroupSettings overridden(const GroupOptions& changes) const;
  GroupPlan plan() const;

  // The rule's number and all options, as doubles. The order is part of the saved format.
  std::vector<std::pair<std::string, double>> numbers() const;
  GroupSettings with_numbers(const at::Tensor& saved) const;

 private:
  const UpdateRule* rule_;
  GroupOptions options_;
};

// Holds the options that LibTorch's class lacks.
struct ExtraGroupOptions {
  GroupSettings settings;
  std::function<void()> on_new_rate = nullptr;
};

// Calls `visit` with each option that both have.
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
  return {.hold = [](const GroupSettings& settings) -> std::unique_ptr<torch::optim::OptimizerOptions> {
            return std::make_unique<StockGroupOptions<StockOptions>>(settings);
          },
          .read =
              [](const torch::optim::OptimizerOptions& held, GroupOptions& options) {
                const auto* stock = dynamic_cast<const StockOptions*>(&held);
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
          .empty_state = []() -> std::unique_ptr<torch::optim::OptimizerParamState> {
            return std::make_unique<StockState>();
          }};
}

}  // namespace ampguard::internal
