#include "harness/judge.h"

#include <torch/version.h>

#include <algorithm>

#include "ampguard/testing/rnn_watch.h"
#include "harness/golden.h"
#include "harness/perform.h"
#include "harness/witness.h"

namespace ampguard::harness {
namespace {

struct ArmResult {
  ArmRecord record;
  Performance performance;
  std::string fault;      // of the check itself, as opposed to a violation
  std::string not_shown;  // where Symptom::shows does not hold
};

std::string describe(const Violation& violation) {
  return c10::str("\n  after step ", violation.step, ", ", violation.name, ": ", violation.detail, " (line ",
                  violation.where.line(), ")");
}

// Returns what is wrong with the expectation itself, if anything.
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

ArmResult run_arm(const Arm& arm, const Check& check, const Symptom& symptom, const Run& reference,
                  testing::BackendName backend) {
  const Performance performance = perform(arm, backend, check.ranks, symptom.hangs);
  const Run& first = performance.runs.front();
  ArmResult result{.record = {.steps = first.steps(),
                              .launches = performance.launches,
                              .error = performance.error,
                              .violations = {}},
                   .performance = performance,
                   .fault = performance.fault,
                   .not_shown = {}};
  for (int rank = 0; const Run& run : performance.runs) {
    const std::string where = check.ranks > 0 ? c10::str(" (rank ", rank++, ")") : "";
    Expect expect(run, first, reference);
    result.fault += evaluate(check.expect, expect, performance.error.has_value());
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
  std::string text = arm.fault + describe_error(arm.record);
  for (const Violation& violation : arm.record.violations) text += describe(violation);
  return text;
}

std::string departures_from(const Symptom& symptom, const ArmResult& arm) {
  const auto mentions = [](const std::string& text, const std::string& part) {
    return text.find(part) != std::string::npos;
  };
  std::string text = arm.fault + arm.not_shown;
  if (symptom.hangs != arm.performance.hung) text += symptom.hangs ? "\n  expected a hang" : "\n  it hung";
  if (symptom.hangs) {
    if (!arm.record.error.value_or("").starts_with("a rank timed out")) text += describe_error(arm.record);
  } else if (symptom.error.empty()) {
    text += describe_error(arm.record);
  } else if (!arm.record.error || !mentions(*arm.record.error, symptom.error)) {
    text += "\n  expected an error with '" + symptom.error + "'" + describe_error(arm.record);
  }
  for (const Violation& violation : arm.record.violations) {
    const auto explains = [&](const std::string& part) { return mentions(violation.name, part); };
    if (std::ranges::none_of(symptom.violates, explains)) text += describe(violation);
  }
  for (const std::string& part : symptom.violates) {
    const auto matches = [&](const Violation& violation) { return mentions(violation.name, part); };
    if (std::ranges::none_of(arm.record.violations, matches))
      text += "\n  expected '" + part + "' to be wrong, but it holds";
  }
  return text;
}

std::string missing_launches(const Check& check, testing::BackendName backend, const kernels::Counters& launches) {
  if (!check.takes_steps || backend == testing::BackendName::kCpu) return "";
  if (launches.measure_launches > 0 && launches.decide_launches > 0 && launches.commit_launches > 0) return "";
  return c10::str("\n  expected launches of all three kernels, actual measure ", launches.measure_launches, ", decide ",
                  launches.decide_launches, ", commit ", launches.commit_launches);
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

  const Performance reference = perform(
      check.reference ? check.reference : [](Run& /*run*/) {}, backend, /*ranks=*/0, /*expected_to_hang=*/false);
  if (reference.error)
    return {
        .status = Status::kRegressed, .reason = "the reference arm threw: " + *reference.error, .where = check.where};
  const ArmResult reported = run_arm(check.reported, check, check.symptom, reference.runs.front(), backend);
  const auto run_fixed = [&](const Arm& arm) {
    const auto watched = [&](Run& run) {
      const testing::RnnWatch watch;
      arm(run);
      TORCH_CHECK(watch.complaint().empty(), watch.complaint());
    };
    const bool on_cudnn = check.runs_an_rnn && testing::device_of(backend).is_cuda();
    return run_arm(on_cudnn ? Arm(watched) : arm, check, {}, reference.runs.front(), backend);
  };
  const ArmResult fixed = run_fixed(check.fixed);
  const auto conclude = [&](Status status, const std::string& reason) {
    const std::vector<Violation>& violations = fixed.record.violations;
    const Where where = status == Status::kRegressed && !violations.empty() ? violations.front().where : check.where;
    return Judgement{
        .status = status, .reason = reason, .reported = reported.record, .fixed = fixed.record, .where = where};
  };

  std::string failures = failures_of(fixed) + missing_launches(check, backend, fixed.record.launches);
  for (const Way& way : check.also) {
    const std::string lines = departures_from({.error = way.refusal}, run_fixed(way.arm));
    if (!lines.empty()) failures += "\n  by way of " + way.name + ":" + lines;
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
  if (const std::string lines = disagreements(check, reported.performance, reported.record.violations);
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
