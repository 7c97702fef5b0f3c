#include "ampguard/checkpoint/internal/model_flags.h"

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {
namespace {

// A flag that training has changed is saved as 0 or 1, and any other as one of these codes.
constexpr int8_t kAlwaysOff = -1;
constexpr int8_t kAlwaysOn = -2;

void save_flags(const StateWriter& out, const std::string& key, const ModelFlags::Flags& initial,
                const ModelFlags::Flags& now) {
  std::vector<int8_t> codes;
  for (const auto& item : now) {
    const bool* first = initial.find(item.key());
    codes.push_back(first == nullptr || *first != *item ? static_cast<int8_t>(*item) : *item ? kAlwaysOn : kAlwaysOff);
  }
  out.add(key, at::tensor(codes, at::kChar));
  out.add_names(key + "_names", now.keys());
}

// A file that holds no names has its flags in the order of `now`.
std::vector<bool> loaded_flags(const StateReader& in, const std::string& key, const ModelFlags::Flags& initial,
                               ModelFlags::Flags now) {
  const bool has_names = in.has(key + "_names");
  const std::vector<std::string> names = has_names ? in.names(key + "_names") : now.keys();
  if (!in.has(key) || in.tensor(key).numel() != std::ssize(names)) return now.values();
  const auto* codes = in.tensor(key, {std::ssize(names)}, at::kChar).const_data_ptr<int8_t>();
  std::vector<std::string> kept;
  for (size_t index = 0; index < names.size(); ++index) {
    bool* flag = now.find(names[index]);
    if (flag == nullptr) continue;
    const bool* first = initial.find(names[index]);
    *flag = codes[index] >= 0 ? codes[index] != 0 : first != nullptr ? *first : *flag;
    if (has_names && codes[index] < 0 && *flag != (codes[index] == kAlwaysOn)) kept.push_back(names[index]);
  }
  if (!kept.empty()) {
    in.report_change(c10::str("whether '", kept.front(), "' is ", key, " differs from the saved run's start, as for ",
                              kept.size() - 1, " others; this program's choice holds"));
  }
  return now.values();
}

}  // namespace

NamedTensors ModelFlags::parameters() const {
  NamedTensors all = model_.named_parameters();
  if (optimizer_ != nullptr) StateWriter(all).in(".extra").add(parameters_outside(model_, *optimizer_));
  return all;
}

ModelFlags::Flags ModelFlags::frozen() const {
  Flags flags;
  for (const auto& item : parameters()) flags.insert(item.key(), !item->requires_grad());
  return flags;
}

ModelFlags::Flags ModelFlags::training() const {
  Flags flags;
  flags.insert(".", model_.is_training());
  for (const auto& item : model_.named_modules("", /*include_self=*/false))
    flags.insert(item.key(), (*item)->is_training());
  return flags;
}

void ModelFlags::record_initial_flags() {
  std::tie(initially_frozen_, initially_training_) = std::pair(frozen(), training());
}

void ModelFlags::begin_training() {
  if (!std::exchange(has_begun_, true)) record_initial_flags();
}

// A parameter whose start is unknown is left out, and so counts as changed by the run.
ModelFlags::Flags ModelFlags::frozen_at_start(const Flags& noted) const {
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

void ModelFlags::save(const StateWriter& out) {
  has_begun_ = true;
  save_flags(out, "frozen", frozen_at_start(initially_frozen_), frozen());
  // A callback may have put the whole model in eval mode for a moment.
  if (model_.is_training()) save_flags(out, "training", initially_training_, training());
}

Part::Restore ModelFlags::check(const StateReader& in) {
  in.skip_all();
  const std::vector<bool> now_frozen =
      loaded_flags(in, "frozen", frozen_at_start(has_begun_ ? initially_frozen_ : frozen()), frozen());
  std::vector<bool> modes =
      model_.is_training() ? loaded_flags(in, "training", has_begun_ ? initially_training_ : training(), training())
                           : modes_of(model_);
  modes.front() = model_.is_training();
  return [this, now_frozen, modes] {
    begin_training();
    for (size_t index = 0; const at::Tensor& parameter : parameters().values()) {
      const bool wanted = !now_frozen[index++];
      if (parameter.requires_grad() != wanted) parameter.set_requires_grad(wanted);
    }
    set_modes(model_, modes);
  };
}

std::set<std::string> frozen_all_along(const StateReader& in) {
  if (!in.has("frozen_names")) return {};
  const std::vector<std::string> names = in.names("frozen_names");
  const auto* codes = in.tensor("frozen", {std::ssize(names)}, at::kChar).const_data_ptr<int8_t>();
  std::set<std::string> frozen;
  for (size_t index = 0; index < names.size(); ++index) {
    if (codes[index] == kAlwaysOn) frozen.insert(names[index]);
  }
  return frozen;
}

}  // namespace ampguard::internal
