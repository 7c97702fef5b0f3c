// An OptimizerAdapter gives the scaler, the Trainer and checkpoints one interface to any optimizer. FusedOptimizer is
// the adapter of ampguard's optimizers, and StockAdapter that of torch::optim's. Each optimizer has one adapter, which
// owns its master weights, its clipping and its base rates.
#pragma once

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/wrapped_modules.h"
#include "ampguard/optim/internal/gradient_state.h"
#include "ampguard/optim/internal/rates.h"
#include "ampguard/optim/internal/start_options.h"

namespace ampguard::internal {

// The adapter holds the sharding, because the optimizer's state and the wrapped modules stay sharded after the Trainer
// is gone.
struct Sharding {
  std::shared_ptr<Shards> shards = std::make_shared<Shards>();
  std::vector<torch::nn::Module*> modules = {};
  std::shared_ptr<WrappedModules> wrapped = nullptr;
};

struct Clipping {
  // The thresholds are saved and compared as numbers, among which this one stands for a threshold that is not set.
  static constexpr double kUnset = -1;
  static std::optional<double> unless_unset(double saved) {
    return saved == kUnset ? std::nullopt : std::optional(saved);
  }
  static Clipping from_numbers(const at::Tensor& numbers) {
    return {.max_norm = unless_unset(numbers[0].item<double>()), .max_value = unless_unset(numbers[1].item<double>())};
  }
  NamedNumbers numbers() const {
    return {{"max_grad_norm", max_norm.value_or(kUnset)}, {"max_grad_value", max_value.value_or(kUnset)}};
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

// A StepObserver is told of the steps that a loop of your own takes, through a GradScaler or with our optimizers.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  virtual void before_step() = 0;
  virtual void after_step(const SharedDecision& decision) = 0;
};

class OptimizerAdapter {
 public:
  explicit OptimizerAdapter(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}
  virtual ~OptimizerAdapter() = default;

  torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  // No other adapter has this id, not even a later one at the same address.
  uint64_t id() const { return id_; }
  Rates& rates() { return rates_; }
  StartOptions& start_options() { return start_options_; }
  // Returns a name for each of parameters_of(optimizer()).
  virtual SharedNames names() = 0;
  // Catches up with changes that the program has made to the optimizer's param_groups().
  virtual void follow_groups() {}
  // Only a fused optimizer can unscale as it steps, and be sharded.
  virtual bool is_fused() const = 0;
  virtual bool is_compact(size_t /*group*/) const { return false; }
  virtual SharedDecision step(const ScaleInputs& inputs) = 0;
  // Takes the step of the optimizer's own step(), and moves the scale that made the gradients, if there is one.
  void step_by_itself();
  // Returns whether the optimizer has taken a step or been loaded, or might have.
  virtual bool may_have_begun() const { return has_inherited_steps_ || !start_options_.frozen().empty(); }
  // Throws if `option`, which is one rate for all groups, would erase the difference between a combination's members.
  void check_takes_one_rate(const char* option) const;
  // The decision is null before the first step.
  virtual const SharedDecision& last_decision() const = 0;
  // These lists have an entry for each of names(). The adapter keeps them so that a step does not allocate them anew.
  struct StepLists {
    Tensors parameters;
    std::vector<GradientState*> states;
    std::vector<const FoundInfBuffer*> found_inf;
  };
  StepLists& step_lists() { return step_lists_; }
  virtual void fill_step_lists() = 0;
  virtual const Clipping& clipping() const = 0;
  virtual void set_clipping(const Clipping& clipping) = 0;
  std::weak_ptr<StepObserver>& step_observer() { return step_observer_; }
  // This flag is set if a step threw after it had begun to write.
  bool& step_failed_midway() { return step_failed_midway_; }

  // Returns the parameters that a weight average covers.
  virtual NamedTensors averaged_parameters(const torch::nn::Module& model) = 0;
  // local_weights() returns this rank's shards of some of the averaged parameters, in fp32 or wider.
  // load_local_weights() sets the weights from such shards, and is collective.
  virtual NamedTensors local_weights(const NamedTensors& parameters) = 0;
  virtual void load_local_weights(const torch::nn::Module& model, const NamedTensors& local) = 0;
  // Returns this rank's shards of the EMA. Like check_has_ema(), it throws if the optimizer keeps none.
  virtual NamedTensors local_ema() = 0;
  virtual void check_has_ema() const = 0;

  // Gathers such shards into whole tensors on the CPU, under the model's names, and leaves out those of other modules.
  // The call is collective.
  NamedTensors gather_weights(const torch::nn::Module& model, const NamedTensors& local) {
    shards().control_plane().exchange(SyncPoint::kOptimizerState);
    const auto names = names_in(model);
    NamedTensors whole;
    for (const auto& item : averaged_parameters(model)) {
      const auto name = names.find(identity_of(*item));
      if (name == names.end() || !local.contains(item.key()) || whole.contains(name->second)) continue;
      whole.insert(name->second,
                   shards()
                       .full_tensor(local[item.key()], item->sizes())
                       .detach()
                       .to(at::kCPU, local[item.key()].scalar_type(), /*non_blocking=*/false, /*copy=*/true));
    }
    return whole;
  }

  // Returns the state's own arrays, on any device, which are valid only until the next step. For a sharded optimizer
  // the call is collective, and so is fetching a deferred array.
  virtual NamedTensors borrowed_state() = 0;
  // Checks a saved state as Part::check() does.
  virtual Part::Restore check_state(const StateReader& in) = 0;
  // save_group() writes what add_saved_group() needs, besides the parameters, to add the group again before a load.
  // Call follow_groups() before it.
  virtual void save_group(size_t group, const StateWriter& out) = 0;
  virtual void add_saved_group(const Tensors& parameters, const StateReader& in) = 0;
  // These read and set the options of one group as numbers, or with no group those of the whole optimizer. `values` is
  // an fp64 tensor in the order of options_of().
  virtual NamedNumbers options_of(std::optional<size_t> group) = 0;
  virtual void set_options_of(std::optional<size_t> group, const at::Tensor& values) = 0;

  virtual void shard(Sharding sharding) { sharding_ = std::move(sharding); }
  const Sharding& sharding() const { return sharding_; }
  Shards& shards() const { return *sharding_.shards; }
  // Each step's decision is shared with these ranks, until a later call passes null.
  virtual void share_decisions_with(Ranks* /*ranks*/) {}

 protected:
  // The steps of `earlier` count as this adapter's, and so the gradients that they used are spent.
  void inherit_from(const OptimizerAdapter& earlier);
  void follow_move_to(torch::optim::Optimizer& optimizer) { optimizer_ = &optimizer; }
  void save_base_rates(const StateWriter& out) const {
    const std::vector<double> bases = rates_.bases(optimizer());
    if (!bases.empty()) out.add_numbers("base_rates", bases);
  }
  // The result has to run after the groups' options have been restored. If any group kept its options, so do the base
  // rates.
  Part::Restore check_base_rates(const StateReader& in, size_t kept_groups) {
    const std::vector<double> saved = in.has("base_rates") ? in.numbers("base_rates") : std::vector<double>();
    for (const double base : saved) check_non_negative("a saved base rate", base);
    return [this, saved, kept_groups] {
      if (kept_groups == 0) rates_.load(optimizer(), saved);
    };
  }
  // Returns how many of the groups, from the first on, keep this program's options in a load.
  size_t groups_that_keep_their_options(const StateReader& in) const {
    if (!in.allowed().other_rates) return 0;
    in.report_change("the groups' options and the clipping are this program's; all other state is as saved");
    return in.context().own_groups.try_emplace(optimizer_, optimizer_->param_groups().size()).first->second;
  }
  void accept_newer_groups(const StateReader& in, size_t saved) const {
    const size_t now = optimizer_->param_groups().size();
    if (saved >= now) return;
    in.accept_difference(&LoadOptions::other_groups,
                         c10::str("it was saved with ", saved, " parameter groups, and the optimizer has ", now),
                         "the later ones start afresh");
  }

 private:
  static uint64_t next_id() {
    static std::atomic<uint64_t> count = 0;
    return ++count;
  }

  torch::optim::Optimizer* optimizer_;
  uint64_t id_ = next_id();
  Rates rates_;
  StartOptions start_options_{*this};
  StepLists step_lists_;
  std::weak_ptr<StepObserver> step_observer_;
  bool step_failed_midway_ = false;
  bool has_inherited_steps_ = false;
  Sharding sharding_;
  std::shared_ptr<LossScale> no_scaler_;
};

// Returns the optimizer's adapter, which must not be used once the optimizer is gone.
std::shared_ptr<OptimizerAdapter> adapter_of(torch::optim::Optimizer& optimizer);
// This form throws for an optimizer that can only be saved, loaded and scheduled.
std::shared_ptr<OptimizerAdapter> steppable_adapter_of(torch::optim::Optimizer& optimizer);

// Returns the name of a parameter that was given none.
inline std::string positional_name(size_t group, size_t index) {
  return key_of("group", group) + key_of(".parameter", index);
}

}  // namespace ampguard::internal
