#include "ampguard/checkpoint/internal/entries.h"

#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/checkpoint/internal/save_and_load.h"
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
    if (entry->model != nullptr) add_model(name, *entry->model);
  }
  std::vector<OptimizerAdapter*> adapters;
  for (const auto& [name, adapter] : adapters_) add_optimizer(name, *adapters.emplace_back(adapter.get()));
  for (const auto& [name, entry] : entries) {
    if (entry->switches) entry->switches->consult(adapters);
    if (entry->switches) pieces_.push_back({.entry = name, .key = ".switches/" + name, .part = entry->switches});
    if (entry->part_for) pieces_.push_back({.entry = name, .key = name, .part = entry->part_for(*control_plane_)});
  }
}

void Entries::join(ControlPlane& control_plane) {
  if (control_plane.size() == 1) return;
  TORCH_CHECK_VALUE(control_plane_->size() == 1 || control_plane_ == &control_plane,
                    "ampguard: the parts of one checkpoint need the same ranks");
  control_plane_ = &control_plane;
}

void Entries::add_model(const std::string& name, torch::nn::Module& model) {
  OptimizerAdapter* holder = nullptr;
  for (const auto& [owner, adapter] : adapters_) {
    const Shards& shards = adapter->shards();
    if (std::ranges::any_of(model.parameters(),
                            [&](const at::Tensor& parameter) { return shards.is_resharded(parameter); }))
      holder = adapter.get();
  }
  pieces_.push_back(
      {.entry = name, .key = name, .part = std::make_shared<WeightsState>(WeightsState::of(model, holder))});
}

void Entries::add_optimizer(const std::string& name, OptimizerAdapter& adapter) {
  const auto of_all_models = [this] {
    NamedTensors known;
    for (const auto& [owner, entry] : checkpoint_.entries_) {
      if (entry->model != nullptr) StateWriter(known).in(owner).add(entry->model->named_parameters());
    }
    return known;
  };
  const auto add = [&](const std::string& prefix, const std::shared_ptr<Part>& part) {
    pieces_.push_back({.entry = name, .key = prefix + name, .part = part});
  };
  add(".groups/", std::make_shared<Groups>(adapter, of_all_models));
  add("", std::make_shared<OptimizerState>(adapter, *control_plane_));
  add(".start/", borrowed(adapter.start_options()));
  add(".gradients/", std::make_shared<WaitingGradients>(adapter));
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
  control_plane_->run_on_all(Call::kSave, [&] { prepare("save"); });
  for (const auto& [name, entry] : checkpoint_.entries_) out.in(".kind").add_text(name, entry->kind);
  for (const Piece& piece : pieces_)
    control_plane_->run_on_all(Call::kSave, [&] { piece.part->save(out.in(piece.key)); });
}

void Entries::compare_names(const StateReader& in) const {
  const auto& entries = checkpoint_.entries_;
  const StateReader kinds = in.in(".kind");
  for (const auto& [name, entry] : entries) {
    if (!kinds.has(name)) {
      in.in(name).differs(&LoadOptions::other_parts, "it has no part '" + name + "'", "that stays as it is");
    } else {
      TORCH_CHECK_VALUE(kinds.text(name) == entry->kind, "its '", name, "' is ", kinds.text(name), ", not ",
                        entry->kind);
    }
  }
  for (const std::string& name : kinds.all().keys()) {
    if (std::ranges::any_of(entries, [&](const auto& entry) { return entry.first == name; })) continue;
    in.in(name).differs(&LoadOptions::other_parts, "it has a part '" + name + "', which there is no place for here",
                        "that is passed over");
    for (const char* prefix : {"", ".groups/", ".start/", ".switches/"}) in.in(prefix + name).all_unread();
  }
}

Part::Restore Entries::check(const StateReader& in) {
  prepare("load");
  compare_names(in);
  LoadReport& report = in.loading().report;
  std::vector<Restore> restores;
  std::set<std::string> told_of;
  for (const Piece& piece : pieces_) {
    if (!in.in(".kind").has(piece.entry)) continue;
    const size_t lines = report.kept.size() + report.changed.size();
    restores.push_back(piece.part->check(in.in(piece.key)));
    if (report.kept.size() + report.changed.size() != lines) told_of.insert(piece.entry);
  }
  for (const auto& [name, entry] : checkpoint_.entries_) {
    if (!told_of.contains(name) && !in.in(name).is_empty()) report.kept.push_back(in.in(name).name());
  }
  return [restores] {
    for (const Restore& restore : restores) restore();
  };
}

void Entries::save_to(const std::filesystem::path& path) {
  PartFrom whole(
      [this](const StateWriter& out) {
        save(out);
        checkpoint_.generators_->save(out.in(".random"), device());
      },
      nullptr);
  save_file(path, *control_plane_, whole);
}

LoadReport Entries::load_from(const std::filesystem::path& path, const LoadOptions& options) {
  PartFrom whole(nullptr, [this](const StateReader& in) -> Restore {
    return [rest = check(in), random = checkpoint_.generators_->check(in.in(".random"))] {
      rest();
      random();
    };
  });
  return load_file(path, *control_plane_, whole, options);
}

}  // namespace ampguard::internal
