// A Checkpoint saves everything that a training loop needs in order to resume, by name, in one atomic file.
//
//   int64_t steps_done = 0;
//   ampguard::Checkpoint checkpoint;
//   checkpoint.add("model", model).add("optimizer", optimizer).add("scaler", scaler).add("steps_done", steps_done);
//   checkpoint.save("loop.safetensors");  // Save between two steps.
//   std::cout << checkpoint.load("loop.safetensors", {.other_rates = true}) << '\n';  // The report says what was kept.
//
// A Checkpoint always holds LibTorch's default generators. If it holds a Trainer that has ranks, or a sharded
// optimizer, every rank calls save() and load(). A Trainer's own files are those of a Checkpoint too.
#pragma once

#include <ATen/core/Generator.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <filesystem>

#include "ampguard/amp/grad_scaler.h"
#include "ampguard/core/load_options.h"
#include "ampguard/core/module_ref.h"
#include "ampguard/core/stateful.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/optim/weight_average.h"

namespace ampguard {

namespace internal {
class Generators;
struct Entry;
class Entries;
using SharedEntry = std::shared_ptr<const Entry>;

inline SharedEntry entry_for(const SharedEntry& entry) { return entry; }
SharedEntry entry_for(torch::nn::Module& model);
SharedEntry entry_for(torch::optim::Optimizer& optimizer);
SharedEntry entry_for(torch::optim::LRScheduler& scheduler);
SharedEntry entry_for(GradScaler& scaler);
SharedEntry entry_for(WeightAverage& average);
SharedEntry entry_for(Stateful& object);
SharedEntry entry_for(at::Generator& generator);
SharedEntry entry_for(at::Tensor& tensor);
SharedEntry entry_for(std::string& text);
SharedEntry entry_for(std::function<at::Scalar()> get, std::function<void(const at::Scalar&)> set);
}  // namespace internal

struct CheckpointOptions {
  bool leave_out_frozen = false;  // This acts on each model as the Trainer's option of the same name does.
};

class Checkpoint {
 public:
  Checkpoint();
  explicit Checkpoint(const CheckpointOptions& options);

  // `thing` is a model, optimizer, scheduler, GradScaler, Trainer, WeightAverage, Stateful, generator, tensor, number
  // or string, and has to outlive the Checkpoint. `name` has no slash, and does not begin with a dot.
  template <class Thing>
  Checkpoint& add(const std::string& name, Thing& thing) {
    if constexpr (std::is_arithmetic_v<Thing> && !std::is_const_v<Thing>) {
      using Wide = std::conditional_t<std::is_floating_point_v<Thing>, double, int64_t>;
      return add_entry(name, internal::entry_for(
                                 [&thing] { return at::Scalar(static_cast<Wide>(thing)); },
                                 [&thing](const at::Scalar& saved) { thing = static_cast<Thing>(saved.to<Wide>()); }));
    } else if constexpr (std::is_convertible_v<Thing*, torch::optim::LRScheduler*>) {
      return add_entry(name, internal::entry_for(static_cast<torch::optim::LRScheduler&>(thing)));
    } else if constexpr (std::is_convertible_v<Thing*, torch::optim::Optimizer*>) {
      return add_entry(name, internal::entry_for(static_cast<torch::optim::Optimizer&>(thing)));
    } else if constexpr (requires { thing.as_entry(); }) {
      return add_entry(name, thing.as_entry());
    } else if constexpr (requires { internal::entry_for(thing); }) {
      return add_entry(name, internal::entry_for(thing));
    } else if constexpr (requires { static_cast<const torch::nn::Module&>(*thing); }) {
      return add_entry(name, internal::entry_for(*ModuleRef(thing)));
    } else {
      static_assert(sizeof(Thing) == 0,
                    "ampguard: a Checkpoint cannot hold this, or it is const; derive it from ampguard::Stateful");
      return *this;
    }
  }

  // A save includes the gradients that still wait for the step of one of the Checkpoint's optimizers.
  void save(const std::filesystem::path& path) const;
  // A load that throws CheckpointError has changed nothing. A load sets the default generators, so build any data
  // loader before it.
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options = {}) const;

 private:
  friend class internal::Entries;
  Checkpoint& add_entry(const std::string& name, internal::SharedEntry entry);

  std::vector<std::pair<std::string, internal::SharedEntry>> entries_;
  std::shared_ptr<internal::Generators> generators_;
  CheckpointOptions options_;
};

}  // namespace ampguard
