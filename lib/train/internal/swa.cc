#include "ampguard/train/internal/swa.h"

#include "ampguard/checkpoint/internal/parts.h"
#include "ampguard/core/internal/modules.h"

namespace ampguard::internal {

NamedTensors SwaState::averaged_parameters() const {
  NamedTensors averaged_parameters;
  for (const auto& item : adapter_.averaged_parameters(model_)) {
    if (item->requires_grad() || average_.weights().contains(item.key())) averaged_parameters.insert(item.key(), *item);
  }
  return averaged_parameters;
}

// A parameter that joins late enters with its present value, which it had in all the epochs before.
void SwaState::add_new_parameters() {
  if (average_.count() == 0 || averaged_parameters().keys() == average_.weights().keys()) return;
  NamedTensors weights = adapter_.local_weights(averaged_parameters());
  for (auto& item : weights) {
    if (const at::Tensor* known = average_.weights().find(item.key())) *item = *known;
  }
  average_.load_state(weights, average_.count());
}

void SwaState::before_step(int64_t epoch) {
  auto& groups = adapter_.optimizer().param_groups();
  for (size_t group = 0; options_ && sets_the_rates_of(epoch) && group < groups.size(); ++group) {
    if (group == initial_rates_.size()) initial_rates_.push_back(groups[group].options().get_lr());
    SwaOptions own = *options_;
    if (own.lr) *own.lr *= lr_factor_in(groups[group].options());
    groups[group].options().set_lr(swa_learning_rate(own, initial_rates_[group], epoch - options_->start_epoch));
  }
  if (average_.count() == 0) return;
  std::vector<const void*> trained;
  for (const at::Tensor& parameter : parameters_of(adapter_.optimizer())) {
    if (parameter.requires_grad()) trained.push_back(identity_of(parameter));
  }
  if (std::exchange(trained_, trained) != trained) add_new_parameters();
}

// With a fused optimizer the masters are averaged, because an average of rounded weights would keep their rounding.
void SwaState::end_epoch(int64_t epoch) {
  if (!covers(epoch)) return;
  add_new_parameters();
  average_.update(adapter_.local_weights(averaged_parameters()));
}

void SwaState::put_into_model() {
  live_ = Live{.weights = adapter_.local_weights(averaged_parameters()), .buffers = BufferSnapshot(model_)};
  for (auto& item : live_->weights)
    *item = item->detach().to(at::kCPU, item->scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  adapter_.load_local_weights(model_, average_.weights());
}

void SwaState::restore_live_weights(ControlPlane& control_plane) {
  std::optional<Live> live = std::exchange(live_, std::nullopt);
  if (!live) return;
  const NamedTensors now = adapter_.local_weights(averaged_parameters());
  const auto is_the_average = [&](const auto& item) {
    return now.contains(item.key()) && now[item.key()].equal(item->to(now[item.key()].options()));
  };
  if (control_plane.on_any_rank(SyncPoint::kRefresh, !std::ranges::all_of(average_.weights(), is_the_average))) return;
  for (auto& item : live->weights) *item = item->to(device_);
  adapter_.load_local_weights(model_, live->weights);
  // Only BatchNorm's statistics were replaced. Any other buffer may have been redistributed by a load on another number
  // of ranks.
  std::unordered_set<const void*> statistics;
  for (torch::nn::Module* module : all_modules(model_)) {
    for (const at::Tensor& buffer : batch_norm_options(*module) != nullptr ? module->buffers() : Tensors())
      statistics.insert(identity_of(buffer));
  }
  live->buffers.restore_only([&](const at::Tensor& buffer) { return statistics.contains(identity_of(buffer)); });
}

void SwaState::save(const StateWriter& out) {
  int64_t count = average_.count();
  out.add(Counts{{"count", &count}});
  out.add_numbers("initial_rates", initial_rates_);
  const NamedTensors parameters = adapter_.averaged_parameters(model_);
  const auto save_whole = [&](const NamedTensors& shards, const StateWriter& to) {
    for (const auto& item : shards) {
      if (const at::Tensor* parameter = parameters.find(item.key()))
        to.add(item.key(), adapter_.shards().deferred_full_tensor(*item, parameter->sizes()));
    }
  };
  save_whole(average_.weights(), out.in("average"));
  if (!live_) return;
  save_whole(live_->weights, out.in("live"));
  out.own().in("live_buffer").add(live_->buffers.saved());
}

Part::Restore SwaState::check(const StateReader& in) {
  int64_t count = 0;
  in.read({{"count", &count}});
  const std::vector<double> rates = in.numbers("initial_rates");
  const auto load_average = check_average(in.in("average"), count, adapter_.shards(), device_);
  std::optional<Live> live;
  if (!in.in("live").is_empty())
    live = Live{.weights = in.in("live").deferred_tensors(),
                .buffers = BufferSnapshot(model_, in.own().in("live_buffer").numbered())};
  return [this, rates, load_average, live] {
    load_average(average_);
    std::tie(initial_rates_, live_) = std::tie(rates, live);
    trained_.clear();
    if (!live_) return;
    for (auto& item : live_->weights) *item = fetched(adapter_.shards().make_shard(*item)).cpu();
  };
}

}  // namespace ampguard::internal
