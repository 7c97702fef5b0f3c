#include "ampguard/state/internal/members.h"

#include "ampguard/base/internal/modules.h"
#include "ampguard/state/internal/file.h"
#include "ampguard/state/internal/generators.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {

// An optimizer may gain groups in a load, so it comes before whatever else lists its parameters.
Members::Members(const Checkpoint& checkpoint, Meetings* outer) : checkpoint_(checkpoint) {
  if (outer != nullptr) join(*outer);
  const auto& members = checkpoint_.members_;
  for (const auto& [name, member] : members) {
    if (member->optimizer != nullptr) join((steppers_[name] = adapter_of(*member->optimizer))->shards().meetings());
    if (member->meetings != nullptr) join(*member->meetings);
  }
  for (const auto& [name, member] : members) {
    if (member->model != nullptr) add_model(name, *member->model);
  }
  std::vector<Stepper*> steppers;
  for (const auto& [name, stepper] : steppers_) add_optimizer(name, *steppers.emplace_back(stepper.get()));
  for (const auto& [name, member] : members) {
    if (member->switches) member->switches->consult(steppers);
    if (member->switches) pieces_.push_back({.member = name, .key = ".switches/" + name, .part = member->switches});
    if (member->part_for) pieces_.push_back({.member = name, .key = name, .part = member->part_for(*meetings_)});
  }
}

void Members::join(Meetings& meetings) {
  if (meetings.size() == 1) return;
  TORCH_CHECK_VALUE(meetings_->size() == 1 || meetings_ == &meetings,
                    "ampguard: the parts of one checkpoint need the same ranks");
  meetings_ = &meetings;
}

void Members::add_model(const std::string& name, torch::nn::Module& model) {
  Stepper* holder = nullptr;
  for (const auto& [owner, stepper] : steppers_) {
    const Shards& shards = stepper->shards();
    if (std::ranges::any_of(model.parameters(),
                            [&](const at::Tensor& parameter) { return shards.is_hollow(parameter); }))
      holder = stepper.get();
  }
  pieces_.push_back(
      {.member = name, .key = name, .part = std::make_shared<WeightsState>(WeightsState::of(model, holder))});
}

void Members::add_optimizer(const std::string& name, Stepper& stepper) {
  const auto of_all_models = [this] {
    NamedTensors known;
    for (const auto& [owner, member] : checkpoint_.members_) {
      if (member->model != nullptr) StateWriter(known).in(owner).add(member->model->named_parameters());
    }
    return known;
  };
  const auto add = [&](const std::string& prefix, const std::shared_ptr<Part>& part) {
    pieces_.push_back({.member = name, .key = prefix + name, .part = part});
  };
  add(".groups/", std::make_shared<Groups>(stepper, of_all_models));
  add("", std::make_shared<OptimizerState>(stepper, *meetings_));
  add(".start/", borrowed(stepper.start_options()));
  add(".gradients/", std::make_shared<WaitingGradients>(stepper));
}

void Members::prepare(const char* call) const {
  for (const auto& [name, member] : checkpoint_.members_) {
    if (member->prepare) member->prepare(call);
    if (member->model != nullptr) check_not_swapped(*member->model, call);
  }
}

at::Device Members::device() const {
  for (const auto& [name, member] : checkpoint_.members_) {
    at::Device found = member->device;
    if (member->model != nullptr) found = device_among(named_state(*member->model).values());
    if (member->optimizer != nullptr) found = device_among(parameters_of(*member->optimizer));
    if (found.is_cuda()) return found;
  }
  return at::kCPU;
}

void Members::save(const StateWriter& out) {
  meetings_->together(Call::kSave, [&] { prepare("save"); });
  for (const auto& [name, member] : checkpoint_.members_) out.in(".kind").add_text(name, member->kind);
  for (const Piece& piece : pieces_) meetings_->together(Call::kSave, [&] { piece.part->save(out.in(piece.key)); });
}

void Members::compare_names(const StateReader& in) const {
  const auto& members = checkpoint_.members_;
  const StateReader kinds = in.in(".kind");
  for (const auto& [name, member] : members) {
    if (!kinds.has(name)) {
      in.in(name).differs(&LoadOptions::other_parts, "it has no part '" + name + "'", "that stays as it is");
    } else {
      TORCH_CHECK_VALUE(kinds.text(name) == member->kind, "its '", name, "' is ", kinds.text(name), ", not ",
                        member->kind);
    }
  }
  for (const std::string& name : kinds.all().keys()) {
    if (std::ranges::any_of(members, [&](const auto& member) { return member.first == name; })) continue;
    in.in(name).differs(&LoadOptions::other_parts, "it has a part '" + name + "', which there is no place for here",
                        "that is passed over");
    for (const char* prefix : {"", ".groups/", ".start/", ".switches/"}) in.in(prefix + name).all_unread();
  }
}

Part::Restore Members::check(const StateReader& in) {
  prepare("load");
  compare_names(in);
  LoadReport& report = in.loading().report;
  std::vector<Restore> restores;
  std::set<std::string> told_of;
  for (const Piece& piece : pieces_) {
    if (!in.in(".kind").has(piece.member)) continue;
    const size_t lines = report.kept.size() + report.changed.size();
    restores.push_back(piece.part->check(in.in(piece.key)));
    if (report.kept.size() + report.changed.size() != lines) told_of.insert(piece.member);
  }
  for (const auto& [name, member] : checkpoint_.members_) {
    if (!told_of.contains(name) && !in.in(name).is_empty()) report.kept.push_back(in.in(name).name());
  }
  return [restores] {
    for (const Restore& restore : restores) restore();
  };
}

void Members::save_to(const std::filesystem::path& path) {
  PartFrom whole(
      [this](const StateWriter& out) {
        save(out);
        checkpoint_.generators_->save(out.in(".random"), device());
      },
      nullptr);
  save_file(path, *meetings_, whole);
}

LoadReport Members::load_from(const std::filesystem::path& path, const LoadOptions& options) {
  PartFrom whole(nullptr, [this](const StateReader& in) -> Restore {
    return [rest = check(in), random = checkpoint_.generators_->check(in.in(".random"))] {
      rest();
      random();
    };
  });
  return load_file(path, *meetings_, whole, options);
}

}  // namespace ampguard::internal
