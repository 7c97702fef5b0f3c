#include "harness/judge.h"

#include <torch/version.h>

#include <algorithm>
#include <set>

#include "ampguard/testing/rnn_watch.h"
#include "harness/arm.h"
#include "harness/audited.h"
#include "harness/golden.h"
#include "harness/recorded.h"
#include "harness/witness.h"

namespace ampguard::harness {
namespace {

struct ArmResult {
  ArmRecord record;
  ArmOutcome outcome;
  std::string trouble;    // This text says what is wrong with the check itself, as opposed to a violation.
  std::string not_shown;  // This text says where Symptom::shows does not hold.
};

std::string describe(const Violation& violation) {
  return c10::str("\n  after step ", violation.step, ", ", violation.name, ": ", violation.detail, " (line ",
                  violation.where.line(), ")");
}

// The result says what is wrong with the expectation itself, if anything.
std::string evaluate(const Expectation& expectation, Expect& expect, bool arm_was_cut_short) {
  try {
    expectation(expect);
  } catch (const NotObserved& error) {
    return arm_was_cut_short ? "" : c10::str("\n  ", error.what());
  } catch (const std::exception& error) {
    return "\n  the expectation threw: " + message_of(error);
  }
  return expect.comparisons() == 0 ? "\n  the expectation compares nothing" : "";
}

ArmResult judge_arm(const ArmOutcome& outcome, const Check& check, const Symptom& symptom, const Run& reference,
                    const Leeway& leeway) {
  const Run& first = outcome.runs.front();
  ArmResult result{
      .record = {.steps = first.steps(), .launches = outcome.launches, .error = outcome.error, .violations = {}},
      .outcome = outcome,
      .trouble = outcome.trouble,
      .not_shown = {}};
  for (int rank = 0; const Run& run : outcome.runs) {
    const std::string where = check.ranks > 0 ? c10::str(" (rank ", rank++, ")") : "";
    Expect expect(run, first, reference, leeway);
    result.trouble += evaluate(check.expect, expect, outcome.error.has_value());
    for (const Violation& violation : expect.violations())
      result.record.violations.emplace_back(violation).detail += where;
    if (!symptom.shows) continue;
    Expect shown(run, first, reference);
    result.not_shown += evaluate(symptom.shows, shown, /*arm_was_cut_short=*/false);
    for (const Violation& violation : shown.violations()) result.not_shown += describe(violation) + where;
  }
  return result;
}

std::string describe_error(const ArmRecord& record) {
  return record.error ? c10::str("\n  after step ", record.steps.size(), ", it threw: ", *record.error) : "";
}

std::string failures_of(const ArmResult& arm) {
  std::string text = arm.trouble + describe_error(arm.record);
  for (const Violation& violation : arm.record.violations) text += describe(violation);
  return text;
}

bool threw(const ArmOutcome& outcome, const std::string& part_of_message) {
  return outcome.exception && !part_of_message.empty() && outcome.error->find(part_of_message) != std::string::npos;
}

// The result has a line for each violation that `entries` do not name, and for each entry that names no violation.
std::string departures_from(const std::vector<std::string>& entries, const std::vector<Violation>& violations) {
  const auto names = [](const std::string& entry, const Violation& violation) {
    return entry == violation.observation || entry == violation.name;
  };
  std::string text;
  for (const std::string& entry : entries) {
    if (std::ranges::any_of(violations, [&](const Violation& violation) { return names(entry, violation); })) continue;
    std::set<std::string> violated;
    for (const Violation& violation : violations) violated.insert("'" + violation.name + "'");
    text += c10::str("\n  expected '", entry, "' to be wrong, but the arm violates ",
                     violated.empty() ? "nothing" : c10::Join(", ", violated),
                     ". An entry of .violates is an observation's whole name, or 'observation: tensor'.");
  }
  for (const Violation& violation : violations) {
    if (std::ranges::any_of(entries, [&](const std::string& entry) { return names(entry, violation); })) continue;
    text += describe(violation) + (entries.empty() ? "" : ", which .violates does not name");
  }
  return text;
}

std::string departures_from(const Symptom& symptom, const ArmResult& arm) {
  std::string text = arm.trouble + arm.not_shown;
  if (symptom.hangs != arm.outcome.hung) text += symptom.hangs ? "\n  expected a hang" : "\n  it hung";
  if (symptom.hangs) {
    if (arm.outcome.exception) text += describe_error(arm.record);
  } else if (symptom.error.empty()) {
    text += describe_error(arm.record);
  } else if (!threw(arm.outcome, symptom.error)) {
    text += "\n  expected an error with '" + symptom.error + "'" + describe_error(arm.record);
  }
  return text + departures_from(symptom.violates, arm.record.violations);
}

// A step that went round the kernels would pass on a back end that it has not used. The `cpu` back end counts nothing.
std::string missing_launches(testing::BackendName backend, const ArmRecord& arm) {
  if (backend == testing::BackendName::kCpu || std::ranges::all_of(arm.steps, &StepRecord::stock_optimizer)) return "";
  const kernels::Counters& launches = arm.launches;
  if (launches.measure_launches > 0 && launches.decide_launches > 0 && launches.commit_launches > 0) return "";
  return c10::str("\n  it records steps, so expected launches of all three kernels, actual measure ",
                  launches.measure_launches, ", decide ", launches.decide_launches, ", commit ",
                  launches.commit_launches,
                  ". If a torch::optim optimizer takes the steps, record them through plain_step(), scaled_step() or "
                  "trainer_for(), or with .stock_optimizer = true.");
}

// The result is the fixed arm, followed by the other ways.
std::vector<Arm> fixed_arms_of(const Check& check, testing::BackendName backend) {
  std::vector<Arm> arms = {check.fixed};
  for (const Way& way : check.also) arms.push_back(way.arm);
  if (!check.runs_an_rnn || !testing::device_of(backend).is_cuda()) return arms;
  for (Arm& arm : arms) {
    arm = [unwatched = arm](Run& run) {
      const testing::RnnWatch watch;
      unwatched(run);
      TORCH_CHECK(watch.complaint().empty(), watch.complaint());
    };
  }
  return arms;
}

// The result has the outcomes of fixed_arms_of(), and then the reported arm's. Starting the ranks takes longer than the
// arms do, so they share a job, in which the arm that is meant to fail comes last.
std::vector<ArmOutcome> run_all_arms(const Check& check, testing::BackendName backend) {
  std::vector<Arm> arms = fixed_arms_of(check, backend);
  if (check.ranks > 0 && !check.symptom.hangs) {
    arms.push_back(check.reported);
    return run_arms(arms, backend, check.ranks);
  }
  const ArmOutcome reported = run_arm(check.reported, backend, check.ranks, check.symptom.hangs);
  std::vector<ArmOutcome> outcomes = run_arms(arms, backend, check.ranks);
  outcomes.push_back(reported);
  return outcomes;
}

bool mended_in_this_libtorch(const Check& check) {
  return check.recipe == Recipe::kStock && check.fixed_upstream_in &&
         *check.fixed_upstream_in <= std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
}

}  // namespace

std::string to_string(Status status) {
  constexpr std::array kNames = {"verified", "fixed upstream", "regressed",     "not reproduced",
                                 "open",     "not run",        "does not apply"};
  return kNames.at(static_cast<size_t>(status));
}

Judgement judge(const Check& check, testing::BackendName backend) {
  if (check.needs_cuda_tensors &&
      (backend == testing::BackendName::kCpu || backend == testing::BackendName::kEmulated)) {
    return {.status = Status::kDoesNotApply, .reason = "the bug takes CUDA tensors"};
  }
  if (std::string obstacle = testing::obstacle_to(backend); !obstacle.empty()) return {.reason = std::move(obstacle)};
  // Expectations look at the arms' tensors after their own scopes have ended.
  const testing::BackendScope scope(backend);
  if (check.golden) return judge_golden_run(check, backend);
  if (check.recorded) return judge_recorded_failure(check, backend);
  if (check.audited) return judge_audit(check, backend);

  const ArmOutcome reference = run_arm(
      check.reference ? check.reference : [](Run& /*run*/) {}, backend, /*ranks=*/0, /*expected_to_hang=*/false);
  if (reference.exception) {
    return {.status = Status::kRegressed,
            .reason = "the reference arm threw: " + *reference.exception,
            .where = check.where,
            .exception = *reference.exception};
  }
  const std::vector<ArmOutcome> ways = run_all_arms(check, backend);
  // A scenario's faulty loop has to fail even with all the leeway that a team's loop gets.
  const ArmResult reported =
      judge_arm(ways.back(), check, check.symptom, reference.runs.front(), check.scenario ? kAnyLoop : Leeway{});
  const ArmResult fixed = judge_arm(ways.front(), check, {}, reference.runs.front(), {});
  std::optional<std::string> exception = fixed.outcome.exception;
  const auto conclude = [&](Status status, const std::string& reason) {
    const std::vector<Violation>& violations = fixed.record.violations;
    const Where where = status == Status::kRegressed && !violations.empty() ? violations.front().where : check.where;
    return Judgement{.status = status,
                     .reason = reason,
                     .reported = reported.record,
                     .fixed = fixed.record,
                     .where = where,
                     .exception = exception.value_or("")};
  };

  std::string failures = failures_of(fixed) + missing_launches(backend, fixed.record);
  for (size_t index = 1; const Way& way : check.also) {
    const ArmResult result = judge_arm(ways.at(index++), check, {}, reference.runs.front(), way.leeway);
    const std::string lines = departures_from({.error = way.refusal}, result);
    if (!lines.empty()) failures += "\n  by way of " + way.name + ":" + lines;
    if (!exception && !threw(result.outcome, way.refusal)) exception = result.outcome.exception;
  }
  if (check.open.empty() && !failures.empty()) return conclude(Status::kRegressed, "the fixed arm fails:" + failures);
  if (!check.open.empty() && failures.empty()) {
    return conclude(Status::kRegressed, "the check is marked open, but its fixed arm passes: remove the mark");
  }

  const bool reported_passes = failures_of(reported).empty();
  if (reported_passes && !mended_in_this_libtorch(check)) {
    return conclude(Status::kNotReproduced, "the reported arm meets the expectation, so it proves nothing");
  }
  if (const std::string departures = departures_from(check.symptom, reported);
      !reported_passes && !departures.empty()) {
    return conclude(Status::kNotReproduced, "the reported arm does not fail as reported:" + departures);
  }
  if (const std::string lines = disagreements(check, reported.outcome, reported.record.violations);
      !reported_passes && !lines.empty()) {
    return conclude(Status::kNotReproduced, "the reported arm disagrees with its witness:" + lines);
  }
  if (!reported_passes && mended_in_this_libtorch(check)) {
    return conclude(Status::kRegressed,
                    c10::str("LibTorch " TORCH_VERSION " has brought back a bug that was mended in ",
                             check.fixed_upstream_in->first, ".", check.fixed_upstream_in->second));
  }
  if (!check.open.empty()) return conclude(Status::kOpen, check.open);
  if (reported_passes) return conclude(Status::kFixedUpstream, "LibTorch " TORCH_VERSION " does not have this bug");
  return conclude(Status::kVerified, "");
}

}  // namespace ampguard::harness
