#include "ampguard/optim/internal/stock_combination.h"

#include <torch/optim/lbfgs.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/optim/internal/fused_optimizer.h"

namespace ampguard::internal {
namespace {

std::optional<double> one_threshold(const char* name, std::optional<double> so_far, std::optional<double> next) {
  TORCH_CHECK_VALUE(!so_far || !next || so_far == next, "ampguard: the members of combine() are clipped together, but ",
                    "one has a ", name, " of ", *so_far, " and another of ", *next);
  return so_far ? so_far : next;
}

// Throws unless the optimizers can be combined, and returns the clipping that holds for all.
Clipping check_can_be_members(const std::vector<torch::optim::Optimizer*>& members) {
  TORCH_CHECK_VALUE(!members.empty(), "ampguard: combine() needs at least one optimizer");
  Clipping clipping;
  std::unordered_map<const void*, size_t> owners;
  for (size_t index = 0; index < members.size(); ++index) {
    const std::string which = c10::str("ampguard: member ", index, " of combine() ");
    TORCH_CHECK_VALUE(!members[index]->param_groups().empty(), which, "has no parameter group; was it moved before?");
    TORCH_CHECK_VALUE(dynamic_cast<torch::optim::LBFGS*>(members[index]) == nullptr, which,
                      "is LBFGS, which computes its own gradients, so it cannot share a step");
    const std::shared_ptr<OptimizerAdapter> adapter = adapter_of(*members[index]);
    TORCH_CHECK_VALUE(!adapter->shards().are_split(), which, "is sharded, which needs all members to be ampguard's");
    TORCH_CHECK_VALUE(error_of([&] { adapter->check_has_ema(); }), which,
                      "keeps an EMA, which needs all members to be ampguard's; use a WeightAverage");
    TORCH_CHECK_VALUE(!adapter->rates().has_a_schedule() && adapter->step_observer().expired(), which,
                      "has a schedule or a FailureRecorder; give those the combination instead");
    if (const auto* ours = dynamic_cast<FusedOptimizer*>(adapter.get())) ours->refuse_while_in_graphs("combine()");
    const std::vector<std::string> names = *adapter->names();
    for (size_t place = 0; const at::Tensor& parameter : parameters_of(*members[index])) {
      const size_t owner = owners.try_emplace(identity_of(parameter), index).first->second;
      TORCH_CHECK_VALUE(owner == index, which, "has the parameter '", names.at(place), "', which member ", owner,
                        " has too; take it out of one of the two");
      ++place;
    }
    clipping = {.max_norm = one_threshold("max_grad_norm", clipping.max_norm, adapter->clipping().max_norm),
                .max_value = one_threshold("max_grad_value", clipping.max_value, adapter->clipping().max_value)};
  }
  return clipping;
}

}  // namespace

CombinedAdapter::CombinedAdapter(torch::optim::Optimizer& combination,
                                 const std::vector<CombinedStockOptimizer::Given>& members)
    : StockAdapter(combination) {
  std::vector<torch::optim::Optimizer*> optimizers;
  optimizers.reserve(members.size());
  for (const auto& given : members) optimizers.push_back(given.optimizer);
  set_clipping(check_can_be_members(optimizers));
  for (const auto& given : members) take_over(given);
  defaults_of(combination) = members_.back().optimizer->defaults().clone();
  follow(combination);
}

std::shared_ptr<CombinedAdapter> CombinedAdapter::behind(const CombinedStockOptimizer& combination) {
  TORCH_CHECK_VALUE(combination.adapter_, "ampguard: this combination has been moved, and has no members any more");
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): save() is const, and puts back all that it lends.
  combination.adapter_->follow(const_cast<CombinedStockOptimizer&>(combination));
  return combination.adapter_;
}

void CombinedAdapter::take_over(const CombinedStockOptimizer::Given& given) {
  const auto add = [this](Member member) {
    inherit_from(*member.adapter);
    member.first_group = optimizer().param_groups().size();
    take_from(members_.emplace_back(std::move(member)), 0);
  };
  if (auto* inner = dynamic_cast<CombinedStockOptimizer*>(given.optimizer)) {
    const std::shared_ptr<CombinedAdapter> theirs = std::move(inner->adapter_);
    inherit_from(*theirs);
    for (Member& member : theirs->members_) theirs->lend_to(member).release();
    for (Member& member : theirs->members_) add(std::move(member));
    inner->param_groups().clear();
    return;
  }
  const bool is_ours = dynamic_cast<Optimizer*>(given.optimizer) != nullptr;
  const std::shared_ptr<StockAdapter> stock = is_ours ? nullptr : take_adapter_of(*given.optimizer);
  Member member{.optimizer = given.move(*given.optimizer), .adapter = stock};
  if (is_ours) {
    member.adapter = adapter_of(*member.optimizer);
  } else {
    stock->follow(*member.optimizer);
  }
  member.adapter->set_clipping({});
  std::vector<torch::optim::OptimizerParamGroup> groups = member.optimizer->param_groups();
  groups.emplace_back(Tensors(), member.optimizer->defaults().clone());
  for (const auto& group : groups) {
    const torch::optim::OptimizerOptions& options = group.options();
    member.classes_of_options.emplace(typeid(options));
  }
  add(std::move(member));
}

void CombinedAdapter::take_from(Member& member, size_t replaced) {
  auto& state = member.optimizer->state();
  member.keys_of_state.clear();
  for (const at::Tensor& parameter : parameters_of(*member.optimizer)) {
    const auto entry = state.find(key_in_state(parameter));
    if (entry == state.end() || optimizer().state().count(entry->first) > 0) continue;
    optimizer().state()[member.keys_of_state.emplace_back(entry->first)] = std::move(entry->second);
    state.erase(entry);
  }
  auto& all = optimizer().param_groups();
  auto groups = std::exchange(member.optimizer->param_groups(), {});
  const auto first = all.begin() + static_cast<int64_t>(member.first_group);
  all.insert(all.erase(first, first + static_cast<int64_t>(replaced)), std::make_move_iterator(groups.begin()),
             std::make_move_iterator(groups.end()));
}

ScopeGuard CombinedAdapter::lend_to(Member& member) {
  auto& all = optimizer().param_groups();
  TORCH_CHECK_VALUE(all.size() >= members_.back().first_group,
                    "ampguard: only the last member of a combination can gain or lose parameter groups");
  const size_t end = &member == &members_.back() ? all.size() : std::next(&member)->first_group;
  for (size_t group = member.first_group; group < end; ++group)
    member.optimizer->param_groups().push_back(std::move(all[group]));
  for (void* key : member.keys_of_state) {
    const auto entry = optimizer().state().find(key);
    if (entry == optimizer().state().end()) continue;
    member.optimizer->state()[key] = std::move(entry->second);
    optimizer().state().erase(entry);
  }
  return ScopeGuard([this, &member, end] { take_from(member, end - member.first_group); });
}

LoadContext::Action CombinedAdapter::while_lending_to(Member& member, LoadContext::Action action) {
  return [this, &member, action = std::move(action)] {
    const ScopeGuard lent = lend_to(member);
    action();
  };
}

size_t CombinedAdapter::owner_of(size_t group) const {
  return std::ranges::upper_bound(members_, group, {}, &Member::first_group) - members_.begin() - 1;
}

// A torch::optim optimizer casts its groups' options without checking, whereas ours check for themselves.
void CombinedAdapter::check_classes_of_options() {
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const torch::optim::OptimizerOptions& options = optimizer().param_groups()[group].options();
    const Member& member = members_[owner_of(group)];
    TORCH_CHECK_VALUE(member.adapter->is_fused() || member.classes_of_options.contains(typeid(options)),
                      "ampguard: group ", group, " of the combination belongs to member ", owner_of(group),
                      ", which does not take ", c10::demangle(typeid(options).name()),
                      ". A group that is added later goes to the last member.");
  }
}

void CombinedAdapter::follow(torch::optim::Optimizer& moved) {
  follow_move_to(moved);
  for (Member& member : members_) {
    const ScopeGuard lent = lend_to(member);
    if (auto* stock = dynamic_cast<StockAdapter*>(member.adapter.get())) stock->follow(*member.optimizer);
  }
  for (size_t end = moved.param_groups().size(); end > 0 && !start_options().knows_built(end - 1); --end)
    start_options().record_built(end - 1, options_of(end - 1));
}

void CombinedAdapter::share_decisions_with(Ranks* ranks) {
  for (const Member& member : members_) member.adapter->share_decisions_with(ranks);
}

// Our own members go first, because one that fails has written nothing.
void CombinedAdapter::apply(const ScaleInputs& inputs) {
  check_classes_of_options();
  for (Member& member : members_) {
    const ScopeGuard lent = lend_to(member);
    if (auto* ours = dynamic_cast<FusedOptimizer*>(member.adapter.get())) ours->check_fits_compact_state();
  }
  bool has_written = false;
  for (const bool is_fused : {true, false}) {
    for (Member& member : members_) {
      if (member.adapter->is_fused() != is_fused) continue;
      const ScopeGuard lent = lend_to(member);
      ScopeGuard on_error([&] {
        if (std::exchange(member.adapter->step_failed_midway(), false) || has_written) step_failed_midway() = true;
      });
      if (is_fused) {
        member.adapter->step({.device = inputs.device, .scale = inputs.scale, .already_unscaled = true});
      } else {
        dynamic_cast<StockAdapter&>(*member.adapter).apply(inputs);
      }
      on_error.release();
      has_written = true;
    }
  }
}

bool CombinedAdapter::is_compact(size_t group) const {
  const Member& member = members_[owner_of(group)];
  return member.adapter->is_fused() &&
         GroupSettings::of(*member.optimizer, optimizer().param_groups()[group].options()).plan().compact;
}

NamedNumbers CombinedAdapter::options_of(std::optional<size_t> group) {
  if (!group) return clipping().numbers();
  Member& member = members_[owner_of(*group)];
  const ScopeGuard lent = lend_to(member);
  return member.adapter->options_of(*group - member.first_group);
}

void CombinedAdapter::set_options_of(std::optional<size_t> group, const at::Tensor& values) {
  if (!group) return set_clipping(Clipping::from_numbers(values));
  Member& member = members_[owner_of(*group)];
  const ScopeGuard lent = lend_to(member);
  member.adapter->set_options_of(*group - member.first_group, values);
}

void CombinedAdapter::save_group(size_t group, const StateWriter& out) {
  Member& member = members_[owner_of(group)];
  const ScopeGuard lent = lend_to(member);
  member.adapter->follow_groups();
  member.adapter->save_group(group - member.first_group, out);
}

void CombinedAdapter::add_saved_group(const Tensors& parameters, const StateReader& in) {
  const ScopeGuard lent = lend_to(members_.back());
  members_.back().adapter->add_saved_group(parameters, in);
}

std::string CombinedAdapter::members_layout() const {
  std::string layout = "combination";
  for (const Member& member : members_) layout += key_of(" | ", member.first_group);
  return layout;
}

NamedTensors CombinedAdapter::borrowed_state() {
  check_classes_of_options();
  NamedTensors state;
  const StateWriter out = StateWriter(state).in("stock");
  out.add_text("layout", members_layout());
  // This key tells a Checkpoint that the state cannot be put in another order.
  out.add_text("archive", "");
  out.add_numbers("clipping", values_of(clipping().numbers()));
  save_base_rates(out);
  for (size_t index = 0; Member& member : members_) {
    const ScopeGuard lent = lend_to(member);
    out.in(key_of("member/", index++)).add(member.adapter->borrowed_state());
  }
  return state;
}

Part::Restore CombinedAdapter::check_state(const StateReader& outer) {
  const StateReader in = outer.in("stock");
  TORCH_CHECK_VALUE(in.has("layout") && in.text("layout") == members_layout(),
                    "it was saved with another kind of optimizer, or with other members or parameter groups");
  check_classes_of_options();
  in.skip("archive");
  LoadContext& context = in.context();
  const bool keeps_options = in.allowed().other_rates;
  const size_t own = context.own_groups.try_emplace(&optimizer(), optimizer().param_groups().size()).first->second;
  context.own_groups[members_.back().optimizer.get()] = own - members_.back().first_group;
  const Clipping saved = Clipping::from_numbers(in.tensor("clipping", {2}, at::kDouble)).checked();

  std::vector<Part::Restore> restores;
  for (size_t index = 0; Member& member : members_) {
    const auto lending = std::bind_front(&CombinedAdapter::while_lending_to, this, std::ref(member));
    const size_t attempts_before = context.attempts.size();
    const size_t last_before = context.last.size();
    const ScopeGuard lent = lend_to(member);
    restores.push_back(lending(member.adapter->check_state(in.in(key_of("member/", index++)))));
    // Whatever the member has left for later needs its groups then too.
    for (LoadContext::Action& action : std::span(context.last).subspan(last_before)) action = lending(action);
    for (LoadContext::Attempt& attempt : std::span(context.attempts).subspan(attempts_before)) {
      attempt.run = lending(attempt.run);
      attempt.prepare_undo = [this, &member, prepare = attempt.prepare_undo] {
        const ScopeGuard lent_again = lend_to(member);
        return while_lending_to(member, prepare());
      };
    }
  }
  return [=, this, bases = check_base_rates(in, keeps_options ? own : 0)] {
    for (const Part::Restore& restore : restores) restore();
    bases();
    if (!keeps_options) set_clipping(saved);
  };
}

}  // namespace ampguard::internal
