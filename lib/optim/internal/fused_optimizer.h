// The state and the step behind ampguard::Optimizer. Its param_groups() are the truth about membership: the base class
// lets anyone change them.
#pragma once

#include "ampguard/optim/internal/memory_map.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/internal/parameter_state.h"

namespace ampguard::internal {

class FusedOptimizer final : public OptimizerAdapter {
 public:
  enum Count : uint8_t { kSteps, kAveraged, kFirstMomentBegun, kCountsEach };
  static_assert(sizeof(kernels::Progress) == kCountsEach * sizeof(int64_t));

  struct Settings {
    Clipping clipping;
    std::optional<double> ema_decay;

    void check() const;
    bool operator==(const Settings&) const = default;
  };

  FusedOptimizer(torch::optim::Optimizer& owner, const Settings& settings);
  static FusedOptimizer& behind(Optimizer& optimizer) { return *optimizer.fused_; }

  SharedNames names() override;
  bool is_fused() const override { return true; }
  SharedDecision step(const ScaleInputs& scaling) override;
  const SharedDecision& last_decision() const override { return transaction_.latest(); }
  void fill_listing() override;
  const Clipping& clipping() const override { return settings_.clipping; }
  void set_clipping(const Clipping& clipping) override {
    change_settings({.clipping = clipping, .ema_decay = settings_.ema_decay});
  }
  NamedTensors averaged_parameters(const torch::nn::Module& model) override;
  NamedTensors local_weights(const NamedTensors& wanted) override;
  void load_local_weights(const torch::nn::Module& model, const NamedTensors& own) override;
  NamedTensors local_ema() override;
  void follow_groups() override;
  void check_has_ema() const override;
  NamedTensors borrowed_state() override;
  Part::Restore check_state(const StateReader& in) override;
  void save_group(size_t group, const StateWriter& out) override;
  void add_saved_group(const Tensors& parameters, const StateReader& in) override;
  NamedNumbers options_of(std::optional<size_t> group) override;
  void set_options_of(std::optional<size_t> group, const NamedNumbers& options) override;
  void shard(Sharding sharding) override;
  void share_decisions_with(Ranks* ranks) override { deciders_ = ranks; }

  void add_group(const NamedTensors& parameters, const GroupSettings& options, const std::string& prefix);
  // Optimizer::step(), which moves the scale of the scaler that made the gradients, if there is one.
  void step_by_itself();
  void refuse_while_in_graphs(const char* change) const { transaction_.refuse_while_in_graphs(change); }
  std::vector<ParameterState>& parameters();
  const Settings& settings() const { return settings_; }
  void change_settings(const Settings& settings);
  void set_group_settings(size_t group, const GroupSettings& settings);
  GroupSettings settings_of(size_t group) const {
    return GroupSettings::of(optimizer(), optimizer().param_groups()[group].options());
  }

  NamedTensors local_weights();
  // Collective: from a shard of each parameter to the whole.
  NamedTensors joined(NamedTensors own);

 private:
  // From what no two parameters may share to the index of the one that has it.
  struct Roster {
    std::unordered_map<const void*, size_t> by_identity;
    std::unordered_map<std::string, size_t> by_name;
    MemoryMap by_memory;

    // `listed` are those that have been entered.
    void check_newcomer(const ParameterState& parameter, const std::vector<ParameterState>& listed) const;
    void enter(const ParameterState& parameter, size_t index);
  };

  bool matches_groups() const;

  void keep_master_of_parameter(size_t index);
  void watch_rate_of(size_t group);
  void tell_graphs_of(size_t group);
  void refuse_other_moments(size_t group, const GroupPlan& plan) const;
  // Puts an entry for each parameter into the base class's state(), so that erasing it can be noticed.
  void mark_state();
  void forget_unmarked_state();
  at::Tensor share_decision(const at::Tensor& mine) const;

  Settings settings_;
  std::vector<ParameterState> parameters_;
  std::vector<int64_t> group_of_;
  std::vector<const void*> listed_;  // each group's parameters and then a null, when last followed
  Roster roster_;
  size_t group_count_ = 0;
  bool has_new_groups_ = false;  // add_group() has left the rest to follow_groups()
  at::Tensor progress_;          // a kernels::Progress for each parameter
  size_t marked_ = 0;            // how many of the parameters, from the first on
  std::unordered_set<const void*> averaged_while_frozen_;
  Transaction transaction_;
  std::shared_ptr<LossScale> no_scaler_;
  Ranks* deciders_ = nullptr;
  std::vector<std::shared_ptr<void>> master_entries_;
  std::vector<GroupPlan> plans_in_graphs_;
  std::shared_ptr<FusedOptimizer*> self_ = std::make_shared<FusedOptimizer*>(this);
};

}  // namespace ampguard::internal
