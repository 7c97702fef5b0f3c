// CombinedAdapter is the adapter of a CombinedStockOptimizer. It checks and clips all gradients as any StockAdapter
// does, and leaves the update, the masters and the saved state to the members' own adapters.
//
// The combination owns the groups and the entries of state(), because schedules and programs look for them there. A
// member has its share of them only for the length of a call.
#pragma once

#include <set>
#include <typeindex>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/combine.h"
#include "ampguard/optim/internal/stock_adapter.h"

namespace ampguard::internal {

class CombinedAdapter final : public StockAdapter {
 public:
  // The constructor checks all of `members` before it takes over the first.
  CombinedAdapter(torch::optim::Optimizer& combination, const std::vector<CombinedStockOptimizer::Given>& members);
  static std::shared_ptr<CombinedAdapter> behind(const CombinedStockOptimizer& combination);

  void follow(torch::optim::Optimizer& moved) override;
  // NOLINTNEXTLINE(bugprone-parent-virtual-call): no step of a combination goes unseen.
  bool may_have_begun() const override { return OptimizerAdapter::may_have_begun(); }
  void share_decisions_with(Ranks* ranks) override;
  void apply(const ScaleInputs& inputs) override;
  NamedTensors borrowed_state() override;
  Part::Restore check_state(const StateReader& outer) override;
  void save_group(size_t group, const StateWriter& out) override;
  void add_saved_group(const Tensors& parameters, const StateReader& in) override;
  bool is_compact(size_t group) const override;
  NamedNumbers options_of(std::optional<size_t> group) override;
  void set_options_of(std::optional<size_t> group, const at::Tensor& values) override;

 private:
  struct Member {
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    std::shared_ptr<OptimizerAdapter> adapter;
    size_t first_group = 0;
    std::set<std::type_index> classes_of_options = {};
    std::vector<void*> keys_of_state = {};  // These entries of the combination's state() are this member's.
  };

  void take_over(const CombinedStockOptimizer::Given& given);
  // Moves the member's groups into the combination, in place of `replaced` ones, and its parameters' state too.
  void take_from(Member& member, size_t replaced);
  // The member has its groups and its state for as long as the result lives.
  ScopeGuard lend_to(Member& member);
  LoadContext::Action while_lending_to(Member& member, LoadContext::Action action);
  size_t owner_of(size_t group) const;
  void check_classes_of_options();
  std::string members_layout() const;

  std::vector<Member> members_;
};

}  // namespace ampguard::internal
