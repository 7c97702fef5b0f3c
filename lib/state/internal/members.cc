#include "ampguard/state/internal/members.h"

#include "ampguard/base/internal/modules.h"
#include "ampguard/optim/internal/stock_optimizer.h"
#include "ampguard/state/internal/switches.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {

Members::Members(const Checkpoint& checkpoint, Meetings& meetings)
    : members_(checkpoint.members_), meetings_(&meetings) {
  for (const auto& [name, member] : members_) {
    if (member->optimizer != nullptr) add_optimizer(name, *member->optimizer);
    if (member->meetings != nullptr) join(*member->meetings);
  }
  for (const auto& [name, member] : members_) {
    if (member->scaler != nullptr) add_scaler(name, *member->scaler);
    if (member->model != nullptr) add_model(name, *member->model);
    if (member->part) pieces_.push_back({.member = name, .key = name, .part = member->part});
  }
}

void Members::join(Meetings& meetings) {
  if (meetings.size() == 1) return;
  TORCH_CHECK_VALUE(meetings_->size() == 1 || meetings_ == &meetings,
                    "ampguard: the parts of one checkpoint need the same ranks");
  meetings_ = &meetings;
}

void Members::add_optimizer(const std::string& name, torch::optim::Optimizer& optimizer) {
  Stepper& stepper = *steppers_.emplace_back(name, adapter_of(optimizer)).second;
  join(stepper.shards().meetings());
  const auto of_all_models = [this] {
    NamedTensors known;
    for (const auto& [owner, member] : members_) {
      if (member->model != nullptr) StateWriter(known).in(owner).add(member->model->named_parameters());
    }
    return known;
  };
  pieces_.push_back(
      {.member = name, .key = ".groups/" + name, .part = std::make_shared<Groups>(stepper, of_all_models)});
  pieces_.push_back(
      {.member = name, .key = name, .part = std::make_shared<OptimizerState>(stepper, stepper.shards().meetings())});
}

void Members::add_scaler(const std::string& name, GradScaler& scaler) {
  pieces_.push_back({.member = name, .key = name, .part = std::make_shared<ScalerState>(loss_scale_of(scaler))});
  // A file may hold a torch::optim optimizer's masters under the scaler's name.
  for (const auto& [owner, stepper] : steppers_) {
    auto* stock = dynamic_cast<StockOptimizer*>(stepper.get());
    if (stock == nullptr) continue;
    const auto masters =
        std::make_shared<PartFrom>([](const StateWriter& /*out*/) {},
                                   [stock](const StateReader& in) -> Part::Restore {
                                     if (in.is_empty()) return [] {};
                                     return stock->masters().check(parameters_of(stock->optimizer()), in);
                                   });
    pieces_.push_back({.member = name, .key = c10::str(".masters/", name, "/", owner), .part = masters});
  }
}

void Members::add_model(const std::string& name, torch::nn::Module& model) {
  Stepper* holder = nullptr;
  for (const auto& [owner, stepper] : steppers_) {
    const Shards& shards = stepper->shards();
    if (std::ranges::any_of(model.parameters(),
                            [&](const at::Tensor& parameter) { return shards.is_hollow(parameter); }))
      holder = stepper.get();
  }
  const auto switches = std::make_shared<Switches>(model, nullptr);
  switches->take_all_as_changed();
  pieces_.push_back(
      {.member = name, .key = name, .part = std::make_shared<WeightsState>(WeightsState::of(model, holder))});
  pieces_.push_back({.member = name, .key = ".switches/" + name, .part = switches});
}

void Members::check_ready_for(const char* call) const {
  for (const auto& [name, member] : members_) {
    if (member->model != nullptr) check_not_swapped(*member->model, call);
    TORCH_CHECK(member->scaler == nullptr || !loss_scale_of(*member->scaler).is_inside_an_iteration(),
                "ampguard: ", call, "() in the middle of an iteration of '", name, "'; call its update() first");
  }
}

at::Device Members::device() const {
  for (const auto& [name, member] : members_) {
    at::Device found = member->device.value_or(at::kCPU);
    if (member->model != nullptr) found = device_among(named_state(*member->model).values());
    if (member->optimizer != nullptr) found = device_among(parameters_of(*member->optimizer));
    if (member->scaler != nullptr) found = loss_scale_of(*member->scaler).device();
    if (found.is_cuda()) return found;
  }
  return at::kCPU;
}

void Members::save(const StateWriter& out) {
  if (members_.empty()) return;
  meetings_->together(Call::kSave, [&] { check_ready_for("save"); });
  for (const auto& [name, member] : members_) out.in(".kind").add_text(name, member->kind);
  for (const Piece& piece : pieces_) meetings_->together(Call::kSave, [&] { piece.part->save(out.in(piece.key)); });
}

Part::Restore Members::check(const StateReader& in) {
  check_ready_for("load");
  const StateReader kinds = in.in(".kind");
  for (const auto& [name, member] : members_) {
    if (!kinds.has(name)) {
      in.in(name).differs(&LoadOptions::other_parts, "it has no part '" + name + "'", "that stays as it is");
    } else {
      TORCH_CHECK_VALUE(kinds.text(name) == member->kind, "its '", name, "' is ", kinds.text(name), ", not ",
                        member->kind);
    }
  }
  for (const std::string& name : kinds.all().keys()) {
    if (std::ranges::any_of(members_, [&](const auto& member) { return member.first == name; })) continue;
    in.in(name).differs(&LoadOptions::other_parts, "it has a part '" + name + "', which there is no place for here",
                        "that is passed over");
    for (const std::string& key : {name, ".groups/" + name, ".switches/" + name, std::string(".masters")})
      in.in(key).all_unread();
  }
  NamedParts parts;
  for (const Piece& piece : pieces_) {
    if (kinds.has(piece.member)) parts.emplace_back(piece.key, piece.part.get());
  }
  return check_each(parts, in);
}

}  // namespace ampguard::internal
