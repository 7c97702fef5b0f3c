// The entries of a Checkpoint, and how each becomes one or more parts of its file.
#pragma once

#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/frozen_base.h"
#include "ampguard/checkpoint/internal/model_flags.h"
#include "ampguard/checkpoint/internal/parts.h"
#include "ampguard/io/internal/safetensors_file.h"

namespace ampguard::internal {

// An Entry is one thing that was added to a Checkpoint.
struct Entry {
  std::string kind;  // This text is part of the saved format.
  SharedPart part = nullptr;
  // An entry whose part depends on the ranks that save or load together has this factory instead.
  std::function<SharedPart(ControlPlane&)> part_for_ranks = nullptr;

  // A model's and an optimizer's parts depend on the other entries, so such an entry has these fields instead.
  torch::nn::Module* model = nullptr;
  std::shared_ptr<ModelFlags> flags = nullptr;
  torch::optim::Optimizer* optimizer = nullptr;

  // This hook is called with "save" or "load" before any part is touched, and may throw to refuse.
  std::function<void(const char* call)> prepare = nullptr;
  ControlPlane* control_plane = nullptr;
  at::Device device = at::kCPU;

  std::shared_ptr<FrozenBase> base = nullptr;  // A model has this in a Checkpoint with leave_out_frozen.
  bool holds_frozen = false;                   // This is set for a Trainer without that option.
};

// All entries of a Checkpoint form one Part, so that Checkpoints can nest. Only the outermost saves the generators.
class Entries final : public Part {
 public:
  // The ranks are those of `outer`, or of a Trainer or a sharded optimizer among the entries.
  explicit Entries(const Checkpoint& checkpoint, ControlPlane* outer = nullptr);
  static Generators& generators_of(const Checkpoint& checkpoint) { return *checkpoint.generators_; }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  ControlPlane& control_plane() const { return *control_plane_; }
  // The device is a GPU if any entry is on one.
  at::Device device() const;

 private:
  struct KeyedPart {
    std::string entry;
    std::string key;
    SharedPart part;
  };

  void join(ControlPlane& control_plane);
  void add_model(const std::string& name, torch::nn::Module& model, FrozenBase* base);
  void add_optimizer(const std::string& name, OptimizerAdapter& adapter);
  void prepare(const char* call) const;
  void compare_names(const StateReader& in) const;

  Checkpoint checkpoint_;
  ControlPlane alone_;
  ControlPlane* control_plane_ = &alone_;
  std::map<std::string, std::shared_ptr<OptimizerAdapter>> adapters_;
  std::vector<KeyedPart> parts_;  // The parts are checked and restored in this order.
};

// Adds the other ranks' own keys to `state`. Their tensors are deferred, so that rank 0 can hold one at a time. All
// ranks call this, and fetch those tensors in the same order.
NamedTensors with_other_ranks(const NamedTensors& state, ControlPlane& control_plane);

// Opens a checkpoint of any version, and gives its tensors under the keys of the current one.
OpenCheckpoint open_state(const std::filesystem::path& path);

}  // namespace ampguard::internal
