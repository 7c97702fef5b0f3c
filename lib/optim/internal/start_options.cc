#include "ampguard/optim/internal/start_options.h"

#include <ATen/ops/tensor.h>

#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {
namespace {

std::optional<size_t> group_at(size_t index) { return index > 0 ? std::optional(index - 1) : std::nullopt; }

}  // namespace

std::vector<StartOptions::Values> StartOptions::present() const {
  const std::vector<double> bases = adapter_.rates().bases(adapter_.optimizer());
  std::vector<Values> all = {values_of(adapter_.options_of(std::nullopt))};
  for (size_t group = 0; group < adapter_.optimizer().param_groups().size(); ++group) {
    NamedNumbers options = adapter_.options_of(group);
    for (auto& [name, value] : options) {
      if (name == "lr" && group < bases.size()) value = bases[group];
    }
    all.push_back(values_of(options));
  }
  return all;
}

void StartOptions::record_built(size_t group, const NamedNumbers& options) { built_[group + 1] = values_of(options); }

std::unordered_map<const void*, bool> StartOptions::frozen_at_start() const {
  std::unordered_map<const void*, bool> frozen = frozen_;
  for (const at::Tensor& parameter : frozen_.empty() ? parameters_of(adapter_.optimizer()) : Tensors())
    frozen[identity_of(parameter)] = !parameter.requires_grad();
  return frozen;
}

void StartOptions::record_first_step() {
  if (at_first_step_.size() > adapter_.optimizer().param_groups().size()) return;
  for (size_t index = 0; const Values& now : present()) at_first_step_.emplace(index++, now);
  frozen_ = frozen_at_start();
}

void StartOptions::save(const StateWriter& out) {
  // The program may have stepped a torch::optim optimizer, and changed its rates, unseen by the adapter.
  const bool has_seen_all = adapter_.is_fused() || adapter_.last_decision() != nullptr;
  for (size_t index = 0; const Values& now : present()) {
    const StateWriter one = out.in(std::to_string(index));
    one.add_numbers("now", now);
    if (built_.contains(index)) one.add_numbers("built", built_[index]);
    if (at_first_step_.contains(index)) {
      one.add_numbers("first", at_first_step_[index]);
    } else if (has_seen_all || index == 0) {
      one.add_numbers("first", now);
    }
    ++index;
  }
}

// The cuts that the saved run made to its rate stay, as a factor on the program's rate.
void StartOptions::apply(size_t index, const std::map<size_t, double>& changes, const Values& saved_first) const {
  NamedNumbers options = adapter_.options_of(group_at(index));
  std::vector<double> bases = adapter_.rates().bases(adapter_.optimizer());
  for (const auto& [option, wanted] : changes) {
    auto& [name, value] = options[option];
    if (name != "lr") {
      value = wanted;
      continue;
    }
    const double base = index <= bases.size() ? bases[index - 1] : value;
    const double new_base = base < saved_first[option] ? wanted * (base / saved_first[option]) : wanted;
    value = base > 0 ? new_base * (value / base) : new_base;
    if (index <= bases.size()) bases[index - 1] = new_base;
  }
  adapter_.set_options_of(group_at(index), at::tensor(values_of(options), at::kDouble));
  adapter_.rates().set_bases(adapter_.optimizer(), bases);
}

// Without the saved run's start options, a difference may come from that run or from this program, so it is reported.
void StartOptions::report_if_replaced(const StateReader& in, size_t index, const Values& in_program) {
  const NamedNumbers loaded = adapter_.options_of(group_at(index));
  const Values now = present().at(index);
  for (size_t option = 0; option < in_program.size(); ++option) {
    if (now[option] == in_program[option]) continue;
    in.report_change(c10::str("it does not say how its run began, so its ", loaded[option].first, " of ", now[option],
                              " replaces this program's ", in_program[option], "; other_rates would keep the latter"));
  }
}

Part::Restore StartOptions::check(const StateReader& in) {
  in.skip_all();
  const size_t own_groups = in.context().own_groups.at(&adapter_.optimizer());
  std::vector<Values> start = present();
  std::map<size_t, Values> built = built_;
  std::map<size_t, Values> firsts;
  bool may_report = !in.allowed().other_rates;
  for (size_t index = 0; index < start.size(); ++index) {
    Values& in_program = start[index];
    if (at_first_step_.contains(index)) in_program = at_first_step_[index];
    const StateReader one = in.in(std::to_string(index));
    firsts[index] = in_program;
    const auto saved = [&](const char* key) {
      return one.has(key) && one.tensor(key).numel() == std::ssize(in_program) ? one.numbers(key) : Values();
    };
    const Values as_built = saved("built");
    const Values now = saved("now");
    Values first = saved("first");
    const bool was_seen = !first.empty();
    // If no first step was seen, only the options that a single group was built with can be compared. They are the
    // optimizer's defaults.
    if (!was_seen && !as_built.empty() && start.size() == 2 && built_.contains(index))
      std::tie(first, in_program) = std::pair(as_built, built_[index]);
    if (index > own_groups && !as_built.empty()) built[index] = as_built;
    if (first.empty()) {
      // A report for one group is enough.
      if (may_report && index <= own_groups)
        in.context().last.emplace_back([this, in, index, in_program] { report_if_replaced(in, index, in_program); });
      may_report = may_report && index == 0;
      continue;
    }
    if (index <= own_groups && in.allowed().other_rates) continue;

    std::map<size_t, double> changes;
    const NamedNumbers names = adapter_.options_of(group_at(index));
    for (size_t option = 0; option < first.size() && index <= own_groups; ++option) {
      const auto has_it = [&](const Values& values) { return !values.empty() && values[option] == in_program[option]; };
      // A program that only reads the EMA need not give its decay.
      if (names[option].first == "the EMA's decay" && in_program[option] == Clipping::kUnset) continue;
      if (has_it(first) || has_it(as_built) || has_it(now)) continue;
      changes[option] = in_program[option];
      in.report_change(c10::str("the saved run began with ", names[option].first, " = ", first[option],
                                index > 0 ? c10::str(" in group ", index - 1) : "", ", and this program has ",
                                in_program[option], "; the latter holds"));
    }
    if (!changes.empty())
      in.context().last.emplace_back([this, index, changes, first] { apply(index, changes, first); });
    for (const auto& [option, wanted] : changes) first[option] = wanted;
    firsts[index] = first;
    if (!was_seen) firsts.erase(index);
  }
  return [this, firsts, built, frozen = frozen_at_start()] {
    std::tie(at_first_step_, built_, frozen_) = std::tie(firsts, built, frozen);
  };
}

}  // namespace ampguard::internal
