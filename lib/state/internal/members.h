// What a Checkpoint holds, as one part.
#pragma once

#include "ampguard/state/checkpoint.h"
#include "ampguard/state/internal/parts.h"

namespace ampguard::internal {

struct Member {
  std::string kind;  // part of the saved format
  std::shared_ptr<Part> part = nullptr;

  // One of these is set instead if its parts depend on the other members.
  torch::nn::Module* model = nullptr;
  torch::optim::Optimizer* optimizer = nullptr;
  GradScaler* scaler = nullptr;

  // Of a Trainer.
  Meetings* meetings = nullptr;
  std::optional<at::Device> device = std::nullopt;
};

class PartFrom final : public Part {
 public:
  using Save = std::function<void(const StateWriter&)>;
  using Check = std::function<Restore(const StateReader&)>;
  PartFrom(Save save_it, Check check_it) : save_(std::move(save_it)), check_(std::move(check_it)) {}
  void save(const StateWriter& out) override { save_(out); }
  Restore check(const StateReader& in) override { return check_(in); }

 private:
  Save save_;
  Check check_;
};

class Members final : public Part {
 public:
  // `meetings` are the ranks' unless a Trainer or a sharded optimizer among the members has ranks.
  Members(const Checkpoint& checkpoint, Meetings& meetings);

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  Meetings& meetings() const { return *meetings_; }
  // A CUDA device if any member is on one.
  at::Device device() const;

 private:
  struct Piece {
    std::string member;
    std::string key;
    std::shared_ptr<Part> part;
  };

  void join(Meetings& meetings);
  void add_optimizer(const std::string& name, torch::optim::Optimizer& optimizer);
  void add_scaler(const std::string& name, GradScaler& scaler);
  void add_model(const std::string& name, torch::nn::Module& model);
  void check_ready_for(const char* call) const;

  std::vector<std::pair<std::string, SharedMember>> members_;
  Meetings* meetings_;
  std::vector<std::pair<std::string, std::shared_ptr<Stepper>>> steppers_;
  std::vector<Piece> pieces_;  // optimizers first, because they may gain groups
};

}  // namespace ampguard::internal
