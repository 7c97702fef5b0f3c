#include "ampguard/checkpoint/internal/switches.h"

#include "ampguard/core/internal/parameters.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {
namespace {

// A switch that the run has changed is saved as 0 or 1. One that it has not is saved as one of these.
constexpr int8_t kAlwaysOff = -1;
constexpr int8_t kAlwaysOn = -2;

void save_flags(const StateWriter& out, const std::string& key, const Switches::Flags& at_first,
                const Switches::Flags& now) {
  std::vector<int8_t> codes;
  for (const auto& item : now) {
    const bool* first = at_first.find(item.key());
    codes.push_back(first == nullptr || *first != *item ? static_cast<int8_t>(*item) : *item ? kAlwaysOn : kAlwaysOff);
  }
  out.add(key, at::tensor(codes, at::kChar));
  out.add_names(key + "_names", now.keys());
}

// A state with no names is in the order of `now`.
std::vector<bool> loaded_flags(const StateReader& in, const std::string& key, const Switches::Flags& at_first,
                               Switches::Flags now) {
  const bool has_names = in.has(key + "_names");
  const std::vector<std::string> names = has_names ? in.names(key + "_names") : now.keys();
  if (!in.has(key) || in.any(key).numel() != std::ssize(names)) return now.values();
  const auto* codes = in.required(key, {std::ssize(names)}, at::kChar).const_data_ptr<int8_t>();
  std::vector<std::string> kept;
  for (size_t index = 0; index < names.size(); ++index) {
    bool* flag = now.find(names[index]);
    if (flag == nullptr) continue;
    const bool* first = at_first.find(names[index]);
    *flag = codes[index] >= 0 ? codes[index] != 0 : first != nullptr ? *first : *flag;
    if (has_names && codes[index] < 0 && *flag != (codes[index] == kAlwaysOn)) kept.push_back(names[index]);
  }
  if (!kept.empty()) {
    in.tell(c10::str("whether '", kept.front(), "' is ", key, " differs from the saved run's start, as for ",
                     kept.size() - 1, " others; this program's choice holds"));
  }
  return now.values();
}

}  // namespace

NamedTensors Switches::parameters() const {
  NamedTensors all = model_.named_parameters();
  if (optimizer_ != nullptr) StateWriter(all).in(".extra").add(parameters_outside(model_, *optimizer_));
  return all;
}

Switches::Flags Switches::frozen() const {
  Flags flags;
  for (const auto& item : parameters()) flags.insert(item.key(), !item->requires_grad());
  return flags;
}

Switches::Flags Switches::training() const {
  Flags flags;
  flags.insert(".", model_.is_training());
  for (const auto& item : model_.named_modules("", /*include_self=*/false))
    flags.insert(item.key(), (*item)->is_training());
  return flags;
}

void Switches::note() { std::tie(frozen_at_first_, training_at_first_) = std::pair(frozen(), training()); }

void Switches::begin_run() {
  if (!std::exchange(has_begun_, true)) note();
}

// A parameter whose start is unknown is left out, and so counts as changed by the run.
Switches::Flags Switches::frozen_at_start(const Flags& noted) const {
  if (optimizer_ != nullptr) return noted;
  std::unordered_map<const void*, std::optional<bool>> seen;
  for (OptimizerAdapter* adapter : adapters_) {
    const auto& frozen = adapter->start_options().frozen();
    for (const at::Tensor& parameter :
         adapter->is_fused() && frozen.empty() ? Tensors() : parameters_of(adapter->optimizer())) {
      const auto found = frozen.find(identity_of(parameter));
      seen[identity_of(parameter)] = found != frozen.end() ? std::optional(found->second) : std::nullopt;
    }
  }
  Flags start;
  for (const auto& item : parameters()) {
    const auto found = seen.find(identity_of(*item));
    const bool* flag = noted.find(item.key());
    const std::optional<bool> was = found != seen.end() ? found->second
                                    : flag != nullptr   ? std::optional(*flag)
                                                        : std::nullopt;
    if (was) start.insert(item.key(), *was);
  }
  return start;
}

void Switches::save(const StateWriter& out) {
  has_begun_ = true;
  save_flags(out, "frozen", frozen_at_start(frozen_at_first_), frozen());
  // A callback may have put the whole model in eval mode for a moment.
  if (model_.is_training()) save_flags(out, "training", training_at_first_, training());
}

Part::Restore Switches::check(const StateReader& in) {
  in.all_unread();
  const std::vector<bool> now_frozen =
      loaded_flags(in, "frozen", frozen_at_start(has_begun_ ? frozen_at_first_ : frozen()), frozen());
  std::vector<bool> modes = model_.is_training()
                                ? loaded_flags(in, "training", has_begun_ ? training_at_first_ : training(), training())
                                : modes_of(model_);
  modes.front() = model_.is_training();
  return [this, now_frozen, modes] {
    begin_run();
    for (size_t index = 0; const at::Tensor& parameter : parameters().values()) {
      const bool wanted = !now_frozen[index++];
      if (parameter.requires_grad() != wanted) parameter.set_requires_grad(wanted);
    }
    set_modes(model_, modes);
  };
}

}  // namespace ampguard::internal
