#include "ampguard/train/internal/pending.h"

#include "ampguard/optim/internal/device_decision.h"
#include "ampguard/train/internal/metric_accumulator.h"

namespace ampguard::internal {
namespace {

// These names are in the order of Action, and are part of the saved format.
constexpr std::array<std::string_view, 9> kActionNames = {
    "step_scheduler", "tell_of_step", "save_best", "tell_of_validation", "validate_epoch", "schedule_epoch",
    "average",        "end_epoch",    "save"};

// Times are not saved, so that equal runs write equal files.
void save_step(const StepResult& step, const StateWriter& out) {
  auto outcome = static_cast<int64_t>(step.outcome());
  int64_t non_finite = step.non_finite_elements();
  StepProgress progress = step.progress();
  out.add(Counts{{"outcome", &outcome}, {"non_finite", &non_finite}, {"number", &progress.number}});
  out.add_numbers("rates", progress.rates);
  if (progress.loss) out.add("loss", *progress.loss);
  out.add("norm", step.grad_norm());
  out.add("scale", step.scale());
  if (const kernels::Decision decision = decision_of(step).read(); decision.outcome == kernels::Outcome::kSpike) {
    out.add("loss_limit", decision.loss_limit);
    out.add("norm_limit", decision.norm_limit);
  }
  out.add_text("first_non_finite", step.first_non_finite_parameter());
}

StepResult saved_step(const StateReader& in) {
  int64_t outcome = 0;
  kernels::Decision decision{
      .next = {}, .norm = in.number("norm"), .first_non_finite = 0, .scale = static_cast<float>(in.number("scale"))};
  in.read({{"outcome", &outcome}, {"non_finite", &decision.non_finite}});
  decision.outcome = static_cast<kernels::Outcome>(outcome);
  if (decision.outcome == kernels::Outcome::kSpike) {
    decision.loss_limit = in.number("loss_limit");
    decision.norm_limit = in.number("norm_limit");
  }
  const auto names = std::make_shared<const std::vector<std::string>>(1, in.text("first_non_finite"));
  StepProgress progress{.loss = in.has("loss") ? std::optional(in.number("loss")) : std::nullopt,
                        .rates = in.numbers("rates")};
  in.read({{"number", &progress.number}});
  progress.rate = progress.rates.at(0);
  return {StepResult(std::make_shared<const DeviceDecision>(at::kCPU, decision, names)), progress};
}

}  // namespace

bool PendingActions::pop_if_next(Action action) {
  if (!is_next(action)) return false;
  queue.pop_front();
  return true;
}

void PendingActions::save(const StateWriter& out) {
  std::vector<std::string> names;
  names.reserve(queue.size());
  for (const Action action : queue) names.emplace_back(kActionNames.at(static_cast<size_t>(action)));
  out.add_names("actions", names);
  if (step) save_step(*step, out.in("step"));
  if (validation) save_result(*validation, out.in("validation"));
}

Part::Restore PendingActions::check(const StateReader& in) {
  PendingActions loaded;
  for (const std::string& name : in.names("actions")) {
    const auto* known = std::ranges::find(kActionNames, name);
    TORCH_CHECK_VALUE(known != kActionNames.end(), "it has the unknown pending action '", name, "'");
    loaded.queue.push_back(static_cast<Action>(known - kActionNames.begin()));
  }
  if (in.has("step/outcome")) loaded.step = saved_step(in.in("step"));
  loaded.validation = saved_result(in.in("validation"));
  return [this, loaded] { *this = loaded; };
}

}  // namespace ampguard::internal
