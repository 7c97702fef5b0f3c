// Stochastic weight averaging: the average, and the rates that go with it.
#pragma once

#include "ampguard/averaging/weight_average.h"
#include "ampguard/base/internal/snapshots.h"
#include "ampguard/state/internal/parts.h"

namespace ampguard::internal {

class Averages final : public Part {
 public:
  Averages(torch::nn::Module& model, Stepper& stepper, at::Device device, const std::optional<SwaOptions>& options)
      : model_(model), stepper_(stepper), device_(device), options_(options) {}

  const WeightAverage& average() const { return average_; }
  bool covers(int64_t epoch) const { return options_ && epoch >= options_->start_epoch; }
  bool sets_the_rates_of(int64_t epoch) const { return options_ && options_->lr && covers(epoch); }

  void begin_epoch(int64_t epoch) {
    auto& groups = stepper_.optimizer().param_groups();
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
    average_.update(stepper_.own_weights(model_));
  }
  // Before a step. A parameter that has joined the optimizer had its present value in all the epochs before.
  void follow_optimizer() {
    if (average_.count() == 0) return;
    const size_t count = parameters_of(stepper_.optimizer()).size();
    if (std::exchange(followed_count_, count) != count) take_in_new_parameters();
  }

  // Collective. If the run has only paused, the live weights and buffers wait for it to go on.
  void put_into_model(bool has_only_paused) {
    if (has_only_paused) {
      live_ = Live{.weights = stepper_.own_weights(model_), .buffers = BufferSnapshot(model_)};
      for (auto& item : live_->weights)
        *item = item->detach().to(at::kCPU, item->scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    }
    has_replaced_the_weights_ = !has_only_paused;
    stepper_.load_own_weights(model_, average_.weights());
  }
  bool has_replaced_the_weights() const { return has_replaced_the_weights_; }
  // Collective. Weights that the program has changed since then stay.
  void go_on_training(Meetings& meetings) {
    has_replaced_the_weights_ = false;
    std::optional<Live> live = std::exchange(live_, std::nullopt);
    if (!live) return;
    const NamedTensors now = stepper_.own_weights(model_);
    const auto is_the_average = [&](const auto& item) {
      return now.contains(item.key()) && now[item.key()].equal(item->to(now[item.key()].options()));
    };
    if (meetings.on_any_rank(Call::kRefresh, !std::ranges::all_of(average_.weights(), is_the_average))) return;
    for (auto& item : live->weights) *item = item->to(device_);
    stepper_.load_own_weights(model_, live->weights);
    live->buffers.restore();
  }

  void save(const StateWriter& out) override {
    take_in_new_parameters();
    int64_t count = average_.count();
    out.add(Counts{{"count", &count}});
    out.add_numbers("initial_rates", initial_rates_);
    const NamedTensors parameters = stepper_.averaged_parameters(model_);
    const auto save_whole = [&](const NamedTensors& pieces, const StateWriter& to) {
      for (const auto& item : pieces)
        to.add(item.key(), stepper_.shards().join_to_save(*item, parameters[item.key()].sizes()));
    };
    save_whole(average_.weights(), out.in("average"));
    if (!live_) return;
    save_whole(live_->weights, out.in("live"));
    out.in("live_buffer").add(live_->buffers.saved());
  }
  Restore check(const StateReader& in) override {
    int64_t count = 0;
    in.read({{"count", &count}});
    const std::vector<double> rates = in.numbers("initial_rates");
    const auto load_average = check_average(in.in("average"), count, stepper_.shards(), device_);
    std::optional<Live> live;
    if (!in.in("live").is_empty()) {
      live = Live{.weights = in.in("live").all(), .buffers = BufferSnapshot(model_, in.in("live_buffer").numbered())};
      for (auto& item : live->weights) *item = stepper_.shards().cut(*item);
    }
    return [this, rates, load_average, live] {
      load_average(average_);
      std::tie(initial_rates_, live_) = std::tie(rates, live);
      has_replaced_the_weights_ = false;
    };
  }

 private:
  struct Live {
    NamedTensors weights;
    BufferSnapshot buffers;
  };

  void take_in_new_parameters() {
    if (average_.count() == 0 || stepper_.averaged_parameters(model_).keys() == average_.weights().keys()) return;
    NamedTensors weights = stepper_.own_weights(model_);
    for (auto& item : weights) {
      if (const at::Tensor* known = average_.weights().find(item.key())) *item = *known;
    }
    average_.load_state(weights, average_.count());
  }

  torch::nn::Module& model_;
  Stepper& stepper_;
  at::Device device_;
  std::optional<SwaOptions> options_;
  WeightAverage average_;
  std::vector<double> initial_rates_;
  size_t followed_count_ = 0;
  std::optional<Live> live_;
  bool has_replaced_the_weights_ = false;
};

}  // namespace ampguard::internal
