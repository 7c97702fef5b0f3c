// FusedOptimizer holds the state of an ampguard::Optimizer and takes its step. The program can change param_groups() at
// any time through LibTorch's base class, so each call first follows the groups as they are.
#pragma once

#include "ampguard/optim/internal/memory_map.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/internal/parameter_state.h"

namespace ampguard::internal {

class FusedOptimizer final : public OptimizerAdapter {
 public:
  // These are the columns of progress_.
  enum Count : uint8_t { kSteps, kAveraged, kFirstMomentBegun, kCountsEach };
  static_assert(sizeof(kernels::Progress) == kCountsEach * sizeof(int64_t));

  struct Settings {
    Clipping clipping;
    std::optional<double> ema_decay;

    void check() const;
    bool operator==(const Settings&) const = default;
  };

  explicit FusedOptimizer(torch::optim::Optimizer& owner);
  static FusedOptimizer& behind(Optimizer& optimizer) { return *optimizer.fused_; }

  SharedNames names() override;
  void follow_groups() override;
  bool is_fused() const override { return true; }
  bool is_compact(size_t group) const override { return settings_of(group).plan().compact; }
  SharedDecision step(const ScaleInputs& inputs) override;
  const SharedDecision& last_decision() const override { return transaction_.latest(); }
  void fill_step_lists() override;
  const Clipping& clipping() const override { return settings_.clipping; }
  void set_clipping(const Clipping& clipping) override {
    change_settings({.clipping = clipping, .ema_decay = settings_.ema_decay});
  }
  NamedTensors averaged_parameters(const torch::nn::Module& /*model*/) override { return named_parameters(); }
  NamedTensors local_weights(const NamedTensors& wanted) override;
  void load_local_weights(const torch::nn::Module& model, const NamedTensors& local) override;
  NamedTensors local_ema() override;
  void check_has_ema() const override;
  NamedTensors borrowed_state() override;
  Part::Restore check_state(const StateReader& in) override;
  void save_group(size_t group, const StateWriter& out) override;
  void add_saved_group(const Tensors& parameters, const StateReader& in) override;
  NamedNumbers options_of(std::optional<size_t> group) override;
  void set_options_of(std::optional<size_t> group, const at::Tensor& values) override;
  void shard(Sharding sharding) override;
  void share_decisions_with(Ranks* ranks) override { ranks_ = ranks; }

  void add_group(const NamedTensors& parameters, const GroupSettings& options, const std::string& prefix);
  // Moves the groups and the state of `members` into this optimizer, which has none. If it throws, they keep theirs.
  void take_over(const std::vector<Optimizer*>& members);
  // Throws if `compact` is set where it could save nothing.
  void check_fits_compact_state();
  void refuse_while_in_graphs(const char* change) const { transaction_.refuse_while_in_graphs(change); }
  std::vector<ParameterState>& parameters();
  void change_settings(const Settings& settings);
  void set_group_settings(size_t group, const GroupSettings& settings);
  GroupSettings settings_of(size_t group) const {
    return GroupSettings::of(optimizer(), optimizer().param_groups()[group].options());
  }

  NamedTensors named_parameters();
  NamedTensors local_weights() { return local_weights(named_parameters()); }
  // Gathers each parameter's shards into a whole tensor. The call is collective.
  NamedTensors gather(NamedTensors local);

 private:
  // No two parameters may share a tensor, a name or memory, so the index finds a parameter by each of those.
  struct ParameterIndex {
    std::unordered_map<const void*, size_t> by_identity;
    std::unordered_map<std::string, size_t> by_name;
    MemoryMap by_memory;

    // Throws if `parameter` clashes with one of `listed`, which are the parameters in the index.
    void check_is_new(const ParameterState& parameter, const std::vector<ParameterState>& listed) const;
    void insert(const ParameterState& parameter, size_t index);
  };

  bool matches_groups() const;
  std::vector<double> rules_of_groups() const;
  void register_hooks_for(size_t index);
  // The next three keep the steps that CUDA graphs hold in line with the options, by the rules of
  // docs/library/cuda_graphs.md.
  void watch_rate_of(size_t group);
  void send_options_to_graphs(size_t group);
  void refuse_other_moments(size_t group, const GroupPlan& plan) const;
  // Puts an entry for each parameter into the base class's state(), so that erasing it can be noticed.
  void add_state_entries();
  void reset_erased_state();
  at::Tensor exchange_decisions(const at::Tensor& local) const;

  Settings settings_;
  std::vector<ParameterState> parameters_;
  std::vector<int64_t> group_of_;
  // This lists each group's parameters and then a null, as follow_groups() last saw them.
  std::vector<const void*> group_layout_;
  ParameterIndex index_;
  size_t group_count_ = 0;
  bool has_new_groups_ = false;   // With this set, follow_groups() rebuilds the index and the lists.
  at::Tensor progress_;           // Each parameter has a row, which is a kernels::Progress.
  size_t state_entry_count_ = 0;  // This many parameters, from the first on, have an entry in state().
  std::unordered_set<const void*> averaged_while_frozen_;
  Transaction transaction_;
  Ranks* ranks_ = nullptr;
  std::vector<std::shared_ptr<void>> master_hooks_;
  std::vector<GroupPlan> plans_in_graphs_;
  std::shared_ptr<FusedOptimizer*> self_ = std::make_shared<FusedOptimizer*>(this);
};

}  // namespace ampguard::internal
