// What the scaler and the Trainer ask of an optimizer, whether it is one of ours or one of torch::optim's. Each
// optimizer has one such adapter, which owns its masters, its clipping and its base rates.
#pragma once

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/wrapped_modules.h"
#include "ampguard/optim/internal/gradient_state.h"
#include "ampguard/optim/internal/rates.h"
#include "ampguard/optim/internal/start_options.h"

namespace ampguard::internal {

// Held by the optimizer, not by the Trainer: its state and the wrapped modules stay sharded after that is gone.
struct Sharding {
  std::shared_ptr<Shards> shards = std::make_shared<Shards>();
  std::vector<torch::nn::Module*> modules = {};
  std::shared_ptr<WrappedModules> wrapped = nullptr;
};

struct Clipping {
  static constexpr double kUnset = -1;
  static std::optional<double> unless_unset(double saved) {
    return saved == kUnset ? std::nullopt : std::optional(saved);
  }

  const Clipping& checked() const {
    if (max_norm) check_positive("max_grad_norm", *max_norm);
    if (max_value) check_positive("max_grad_value", *max_value);
    return *this;
  }
  bool operator==(const Clipping&) const = default;

  std::optional<double> max_norm = std::nullopt;
  std::optional<double> max_value = std::nullopt;
};

class OptimizerAdapter {
 public:
  explicit OptimizerAdapter(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}
  virtual ~OptimizerAdapter() = default;

  torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  // No other adapter has it, not even a later one at the same address.
  uint64_t id() const { return number_; }
  Rates& rates() { return rates_; }
  StartOptions& start_options() { return start_options_; }
  // One for each of parameters_of(optimizer()).
  virtual SharedNames names() = 0;
  // Only ours can unscale as they step, and be sharded.
  virtual bool is_fused() const = 0;
  virtual SharedDecision step(const ScaleInputs& scaling) = 0;
  // Of the last step, and null before the first.
  virtual const SharedDecision& last_decision() const = 0;
  // The parameters of names(), each with its gradient's state. The lists keep their memory from step to step.
  struct Listing {
    Tensors parameters;
    std::vector<GradientState*> states;
    std::vector<const NotedOverflows*> overflows;
  };
  Listing& listing() { return listing_; }
  virtual void fill_listing() = 0;
  virtual const Clipping& clipping() const = 0;
  virtual void set_clipping(const Clipping& clipping) = 0;
  // Set if a step threw after it had begun to write.
  bool& step_failed_midway() { return step_failed_midway_; }

  // The parameters that an average of the run is over.
  virtual NamedTensors averaged_parameters(const torch::nn::Module& model) = 0;
  // This rank's shard of each of some of those, in fp32 or wider, and the way back from such shards, which is
  // collective.
  virtual NamedTensors local_weights(const NamedTensors& parameters) = 0;
  virtual void load_local_weights(const torch::nn::Module& model, const NamedTensors& own) = 0;
  // Shards of the EMA, likewise. Throws if there is none.
  virtual NamedTensors local_ema() = 0;
  virtual void check_has_ema() const {}
  virtual void follow_groups() {}
  // Collective: from such shards to whole tensors on the CPU, under the model's names. Others' are left out.
  NamedTensors gather_weights(const torch::nn::Module& model, const NamedTensors& own) {
    shards().control_plane().exchange(SyncPoint::kOptimizerState);
    const auto names = names_in(model);
    NamedTensors whole;
    for (const auto& item : averaged_parameters(model)) {
      const auto name = names.find(identity_of(*item));
      if (name == names.end() || !own.contains(item.key()) || whole.contains(name->second)) continue;
      whole.insert(name->second,
                   shards()
                       .full_tensor(own[item.key()], item->sizes())
                       .detach()
                       .to(at::kCPU, own[item.key()].scalar_type(), /*non_blocking=*/false, /*copy=*/true));
    }
    return whole;
  }

  // The arrays themselves, on any device, so they hold only until the next step. Collective if it is sharded, and so is
  // fetching those that are deferred.
  virtual NamedTensors borrowed_state() = 0;
  // As Part::check().
  virtual Part::Restore check_state(const StateReader& in) = 0;
  // What, besides its parameters, is needed to add a group again before its state is loaded. Call names() first.
  virtual void save_group(size_t group, const StateWriter& out) = 0;
  virtual void add_saved_group(const Tensors& parameters, const StateReader& in) = 0;
  // The options of one group, or with none those of the whole optimizer, each as a number. One that is unset is -1.
  virtual NamedNumbers options_of(std::optional<size_t> group) = 0;
  virtual void set_options_of(std::optional<size_t> group, const NamedNumbers& options) = 0;

  virtual void shard(Sharding sharding) { sharding_ = std::move(sharding); }
  const Sharding& sharding() const { return sharding_; }
  Shards& shards() const { return *sharding_.shards; }
  // Until it is called with null, each step's decision is shared with these ranks.
  virtual void share_decisions_with(Ranks* /*ranks*/) {}

 protected:
  void follow_move_to(torch::optim::Optimizer& optimizer) { optimizer_ = &optimizer; }
  void save_base_rates(const StateWriter& out) const {
    const std::vector<double> bases = rates_.bases(optimizer());
    if (!bases.empty()) out.add_numbers("base_rates", bases);
  }
  // The result is for after the groups' options have been restored, of which the first `as_they_are` were not.
  Part::Restore check_base_rates(const StateReader& in, size_t as_they_are) {
    const std::vector<double> saved = in.has("base_rates") ? in.numbers("base_rates") : std::vector<double>();
    for (const double base : saved) check_non_negative("a saved base rate", base);
    return [this, saved, as_they_are] {
      if (as_they_are == 0) rates_.load(optimizer(), saved);
    };
  }
  // How many of the groups, from the first on, keep this program's options in a load.
  size_t groups_that_keep_their_options(const StateReader& in) const {
    if (!in.allowed().other_rates) return 0;
    in.report_change("the groups' options and the clipping are this program's; all other state is as saved");
    return in.context().own_groups.try_emplace(optimizer_, optimizer_->param_groups().size()).first->second;
  }
  void note_newer_groups(const StateReader& in, size_t saved) const {
    const size_t now = optimizer_->param_groups().size();
    if (saved >= now) return;
    in.accept_difference(&LoadOptions::other_groups,
                         c10::str("it was saved with ", saved, " parameter groups, and the optimizer has ", now),
                         "the later ones start afresh");
  }

 private:
  static uint64_t next_number() {
    static std::atomic<uint64_t> count = 0;
    return ++count;
  }

  torch::optim::Optimizer* optimizer_;
  uint64_t number_ = next_number();
  Rates rates_;
  StartOptions start_options_{*this};
  Listing listing_;
  bool step_failed_midway_ = false;
  Sharding sharding_;
};

// The optimizer's adapter. It must not be used once the optimizer is gone.
std::shared_ptr<OptimizerAdapter> adapter_of(torch::optim::Optimizer& optimizer);
// The same, but it throws for an optimizer that can only be saved, loaded and scheduled.
std::shared_ptr<OptimizerAdapter> steppable_adapter_of(torch::optim::Optimizer& optimizer);

// The name of a parameter that was given none.
inline std::string positional_name(size_t group, size_t index) {
  return key_of("group", group) + key_of(".parameter", index);
}

}  // namespace ampguard::internal
