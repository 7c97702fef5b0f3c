#include "ampguard/checkpoint/internal/entries.h"

#include "ampguard/checkpoint/internal/saved_order.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {

// An optimizer may gain groups in a load, so it comes before whatever else lists its parameters.
Entries::Entries(const Checkpoint& checkpoint, ControlPlane* outer) : checkpoint_(checkpoint) {
  if (outer != nullptr) join(*outer);
  const auto& entries = checkpoint_.entries_;
  for (const auto& [name, entry] : entries) {
    if (entry->optimizer != nullptr) join((adapters_[name] = adapter_of(*entry->optimizer))->shards().control_plane());
    if (entry->control_plane != nullptr) join(*entry->control_plane);
  }
  for (const auto& [name, entry] : entries) {
    if (entry->model != nullptr) add_model(name, *entry->model, entry->base.get());
  }
  std::vector<OptimizerAdapter*> adapters;
  for (const auto& [name, adapter] : adapters_) add_optimizer(name, *adapters.emplace_back(adapter.get()));
  for (const auto& [name, entry] : entries) {
    if (entry->flags) {
      entry->flags->set_optimizers(adapters);
      parts_.push_back({.entry = name, .key = ".switches/" + name, .part = entry->flags});
    }
    const SharedPart part = entry->part_for_ranks ? entry->part_for_ranks(*control_plane_) : entry->part;
    if (part) parts_.push_back({.entry = name, .key = name, .part = part});
  }
}

void Entries::join(ControlPlane& control_plane) {
  if (control_plane.size() == 1) return;
  TORCH_CHECK_VALUE(control_plane_->size() == 1 || control_plane_ == &control_plane,
                    "ampguard: the parts of one checkpoint need the same ranks");
  control_plane_ = &control_plane;
}

void Entries::add_model(const std::string& name, torch::nn::Module& model, FrozenBase* base) {
  OptimizerAdapter* holder = nullptr;
  for (const auto& [owner, adapter] : adapters_) {
    const Shards& shards = adapter->shards();
    if (std::ranges::any_of(model.parameters(),
                            [&](const at::Tensor& parameter) { return shards.is_resharded(parameter); }))
      holder = adapter.get();
  }
  const auto weights = std::make_shared<WeightsState>([&model] { return model.named_parameters(); },
                                                      [&model] { return model.named_buffers(); }, holder);
  if (base != nullptr) weights->leave_out([this, base] { return base->unchanged(*control_plane_); });
  parts_.push_back({.entry = name, .key = name, .part = weights});
}

void Entries::add_optimizer(const std::string& name, OptimizerAdapter& adapter) {
  const auto of_all_models = [this] {
    NamedTensors known;
    for (const auto& [owner, entry] : checkpoint_.entries_) {
      if (entry->model != nullptr) StateWriter(known).in(owner).add(entry->model->named_parameters());
    }
    return known;
  };
  const auto add = [&](const std::string& prefix, const SharedPart& part) {
    parts_.push_back({.entry = name, .key = prefix + name, .part = part});
  };
  const auto save_state = [this, &adapter](const StateWriter& out) {
    if (control_plane_->rank() == 0 || adapter.shards().are_split()) out.add(adapter.borrowed_state());
  };
  const auto numbered = [&adapter, of_all_models] { return numbered_parameters(adapter, of_all_models()); };
  const auto unnamed = [&adapter, of_all_models] { return unnamed_parameters(adapter, of_all_models()); };
  const PositionalKeys fused_keys{.stems = {"parameter/"}, .places = unnamed};
  const PositionalKeys stock_keys{
      .stems = {"stock/state/", "stock/master/"}, .places = numbered, .opaque_key = "stock/archive"};
  add(".groups/", make_part(save_groups, check_groups, std::ref(adapter), of_all_models));
  add("", keyed_by_position(make_part(save_state, std::bind_front(&OptimizerAdapter::check_state, &adapter)),
                            adapter.is_fused() ? fused_keys : stock_keys));
  add(".start/", borrowed(adapter.start_options()));
  add(".gradients/", keyed_by_position(make_part(save_gradients, check_gradients, std::ref(adapter)),
                                       {.stems = {""}, .places = numbered}));
}

void Entries::prepare(const char* call) const {
  for (const auto& [name, entry] : checkpoint_.entries_) {
    if (entry->prepare) entry->prepare(call);
    if (entry->model != nullptr) check_not_swapped(*entry->model, call);
  }
}

at::Device Entries::device() const {
  for (const auto& [name, entry] : checkpoint_.entries_) {
    at::Device found = entry->device;
    if (entry->model != nullptr) found = device_among(named_state(*entry->model).values());
    if (entry->optimizer != nullptr) found = device_among(parameters_of(*entry->optimizer));
    if (found.is_cuda()) return found;
  }
  return at::kCPU;
}

void Entries::save(const StateWriter& out) {
  control_plane_->run_on_all(SyncPoint::kSave, [&] { prepare("save"); });
  for (const auto& [name, entry] : checkpoint_.entries_) out.in(".kind").add_text(name, entry->kind);
  for (const KeyedPart& keyed : parts_)
    control_plane_->run_on_all(SyncPoint::kSave, [&] { keyed.part->save(out.in(keyed.key)); });
}

void Entries::compare_names(const StateReader& in) const {
  const auto& entries = checkpoint_.entries_;
  const StateReader kinds = in.in(".kind");
  for (const auto& [name, entry] : entries) {
    if (!kinds.has(name)) {
      in.in(name).accept_difference(&LoadOptions::other_parts, "it has no part '" + name + "'", "that stays as it is");
    } else {
      TORCH_CHECK_VALUE(kinds.text(name) == entry->kind, "its '", name, "' is ", kinds.text(name), ", not ",
                        entry->kind);
    }
  }
  for (const std::string& name : kinds.tensors().keys()) {
    if (std::ranges::any_of(entries, [&](const auto& entry) { return entry.first == name; })) continue;
    in.in(name).accept_difference(&LoadOptions::other_parts,
                                  "it has a part '" + name + "', which there is no place for here",
                                  "that is passed over");
    for (const char* prefix : {"", ".groups/", ".start/", ".gradients/", ".switches/"}) in.in(prefix + name).skip_all();
  }
}

Part::Restore Entries::check(const StateReader& in) {
  prepare("load");
  compare_names(in);
  LoadReport& report = in.context().report;
  std::vector<Restore> restores;
  std::set<std::string> reported;
  for (const KeyedPart& keyed : parts_) {
    if (!in.in(".kind").has(keyed.entry)) continue;
    const size_t lines = report.kept.size() + report.changed.size();
    restores.push_back(keyed.part->check(in.in(keyed.key)));
    if (report.kept.size() + report.changed.size() != lines) reported.insert(keyed.entry);
  }
  for (const auto& [name, entry] : checkpoint_.entries_) {
    if (entry->base) restores.push_back(entry->base->check(in.in(name), in.in(".switches/" + name)));
    if (!reported.contains(name) && !in.in(name).is_empty()) report.kept.push_back(in.in(name).name());
  }
  return [restores] {
    for (const Restore& restore : restores) restore();
  };
}

}  // namespace ampguard::internal
