// Stochastic weight averaging: the average, and the rates that go with it.
#pragma once

#include <ATen/ops/tensor.h>

#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class Averages final : public Part {
 public:
  explicit Averages(Setup& setup) : setup_(setup), options_(setup.options.swa) {}

  const WeightAverage& average() const { return average_; }
  bool covers(int64_t epoch) const { return options_ && epoch >= options_->start_epoch; }
  bool sets_the_rates_of(int64_t epoch) const { return options_ && options_->lr && covers(epoch); }

  void begin_epoch(int64_t epoch) {
    auto& groups = setup_.optimizer.param_groups();
    for (size_t group = 0; options_ && sets_the_rates_of(epoch) && group < groups.size(); ++group) {
      if (group == initial_rates_.size()) initial_rates_.push_back(groups[group].options().get_lr());
      groups[group].options().set_lr(
          swa_learning_rate(*options_, initial_rates_[group], epoch - options_->start_epoch));
    }
  }
  // With our optimizers, of the masters: an average of rounded weights would keep their rounding.
  void end_epoch(int64_t epoch) {
    if (!covers(epoch)) return;
    take_in_new_parameters();
    average_.update(setup_.stepper->own_weights(setup_.model));
  }
  // Before a step. A parameter that has joined the optimizer had its present value in all the epochs before.
  void follow_optimizer() {
    if (average_.count() == 0) return;
    const size_t count = parameters_of(setup_.optimizer).size();
    if (std::exchange(followed_count_, count) != count) take_in_new_parameters();
  }

  void save(const StateWriter& out) override {
    take_in_new_parameters();
    int64_t count = average_.count();
    out.add(Counts{{"count", &count}});
    out.add("initial_rates", at::tensor(initial_rates_, at::kDouble));
    const NamedTensors parameters = setup_.stepper->averaged_parameters(setup_.model);
    for (const auto& item : average_.weights()) {
      out.in("average").add(item.key(), setup_.whole_to_save(*item, parameters[item.key()]));
    }
  }
  Restore check(const StateReader& in) override {
    int64_t count = 0;
    in.read({{"count", &count}});
    std::vector<double> rates;
    for (const at::Tensor& rate : in.any("initial_rates").unbind()) rates.push_back(rate.item<double>());
    NamedTensors weights = in.in("average").all();
    for (auto& item : weights) *item = setup_.stepper->shards().cut(*item).to(setup_.device);
    WeightAverage loaded;
    loaded.load_state(weights, count);
    return [this, rates, loaded] { std::tie(initial_rates_, average_) = std::tie(rates, loaded); };
  }

 private:
  void take_in_new_parameters() {
    if (average_.count() == 0 || setup_.stepper->averaged_parameters(setup_.model).keys() == average_.weights().keys())
      return;
    NamedTensors weights = setup_.stepper->own_weights(setup_.model);
    for (auto& item : weights) {
      if (const at::Tensor* known = average_.weights().find(item.key())) *item = *known;
    }
    average_.load_state(weights, average_.count());
  }

  Setup& setup_;
  std::optional<SwaOptions> options_;
  WeightAverage average_;
  std::vector<double> initial_rates_;
  size_t followed_count_ = 0;
};

}  // namespace ampguard::internal
