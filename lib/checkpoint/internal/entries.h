// What a Checkpoint holds, as one part.
#pragma once

#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/parts.h"
#include "ampguard/checkpoint/internal/switches.h"

namespace ampguard::internal {

// It is given the ranks that save or load together.
using PartFor = std::function<std::shared_ptr<Part>(ControlPlane&)>;
inline PartFor always(const std::shared_ptr<Part>& part) {
  return [part](ControlPlane& /*control_plane*/) { return part; };
}

// The part's owner outlives the result.
inline std::shared_ptr<Part> borrowed(Part& part) { return {std::shared_ptr<void>(), &part}; }

struct Entry {
  std::string kind;  // part of the saved format
  PartFor part_for = nullptr;

  // A model's and an optimizer's parts depend on the other entries, so these are set instead.
  torch::nn::Module* model = nullptr;
  std::shared_ptr<Switches> switches = nullptr;
  torch::optim::Optimizer* optimizer = nullptr;

  // It is called with "save" or "load" before any part is, and may refuse.
  std::function<void(const char* call)> prepare = nullptr;
  ControlPlane* control_plane = nullptr;
  at::Device device = at::kCPU;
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

class Entries final : public Part {
 public:
  // The ranks are those of `outer`, or of a Trainer or a sharded optimizer among the entries.
  explicit Entries(const Checkpoint& checkpoint, ControlPlane* outer = nullptr);
  static Generators& generators_of(const Checkpoint& checkpoint) { return *checkpoint.generators_; }

  // These two are for a part of another Checkpoint, which holds the generators.
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  void save_to(const std::filesystem::path& path);
  LoadReport load_from(const std::filesystem::path& path, const LoadOptions& options);

 private:
  struct Piece {
    std::string entry;
    std::string key;
    std::shared_ptr<Part> part;
  };

  void join(ControlPlane& control_plane);
  void add_model(const std::string& name, torch::nn::Module& model);
  void add_optimizer(const std::string& name, OptimizerAdapter& adapter);
  void prepare(const char* call) const;
  void compare_names(const StateReader& in) const;
  // A CUDA device if any entry is on one.
  at::Device device() const;

  Checkpoint checkpoint_;
  ControlPlane alone_;
  ControlPlane* control_plane_ = &alone_;
  std::map<std::string, std::shared_ptr<OptimizerAdapter>> adapters_;
  std::vector<Piece> pieces_;  // in the order in which they are checked and restored
};

}  // namespace ampguard::internal
