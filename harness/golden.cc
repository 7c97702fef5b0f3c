#include "harness/golden.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <gnu/libc-version.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <regex>
#include <utility>

#include "ampguard/testing/environment.h"
#include "harness/arm.h"

namespace ampguard::harness {
namespace {

namespace fs = std::filesystem;
using testing::BackendName;
using testing::Json;

constexpr int kCurveFormat = 1;

fs::path beside(fs::path case_file, const char* extension) { return case_file.replace_extension(extension); }

// The name covers all that is known to decide the rounding. Libraries choose their code by the processor's
// features and caches.
std::string this_environment() {
  const testing::Environment versions = testing::environment();
  std::string details =
      at::show_config() + __VERSION__ + gnu_get_libc_version() + versions.cudnn + versions.cuda.driver_version;
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line) && !line.empty();) {
    for (const char* key : {"model", "cpu family", "cache size", "flags"}) details += line.starts_with(key) ? line : "";
  }
  const std::string gpu = versions.cuda.gpus.empty() ? "" : versions.cuda.gpus.front() + ", ";
  return c10::str("LibTorch ", versions.libtorch, ", ", gpu, at::get_cpu_capability(), ", ",
                  c10::sha1(details).str().substr(0, 12));
}

// A golden run computes on one thread, because the number of threads decides the order of LibTorch's sums.
ArmOutcome run_on_one_thread(const Check& check, BackendName backend) {
  const auto on_one_thread = [&](Run& run) {
    const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
    at::set_num_threads(1);
    check.fixed(run);
  };
  return run_arm(on_one_thread, backend, /*ranks=*/0, /*expected_to_hang=*/false);
}

std::string failure_of(const ArmOutcome& outcome) {
  const Run& run = outcome.runs.front();
  if (outcome.error) return c10::str("after step ", run.steps().size(), ", it threw: ", *outcome.error);
  if (!outcome.trouble.empty()) return "the run fails:" + outcome.trouble;
  return run.steps_applied() == 0 ? "the run records no applied step; use trainer_for() or run.record()" : "";
}

// A program in fp32 has no scale.
std::optional<Divergence> divergence_from_reference(const GoldenRun& golden, const Curve& curve) {
  CurveTolerance tolerance = golden.tolerance;
  tolerance.scale = INFINITY;
  return golden.reference ? first_divergence(golden.reference->curve, curve, tolerance) : std::nullopt;
}

RecordedCurve recording_from(const Json& json) { return {json.at("environment"), curve_from_json(json.at("steps"))}; }

void read_curves(Case& failure, const fs::path& file, const std::function<void(GoldenRun&, const Json&)>& take) try {
  if (!exists(file)) return;
  const Json json = Json::parse(std::ifstream(file));
  TORCH_CHECK(json.at("format") == kCurveFormat, "it has the unknown format ", json.at("format"));
  for (const auto& [name, entry] : json.at("runs").items()) {
    const auto check = std::ranges::find(failure.checks, name, &Check::name);
    TORCH_CHECK(check != failure.checks.end() && check->golden, "the case has no golden run named '", name,
                "'. If that was renamed or removed, take it out of this file, or delete the file and record it anew.");
    take(*check->golden, entry);
  }
} catch (const std::exception& error) {
  TORCH_CHECK(false, file.string(), " cannot be used: ", message_of(error));
}

Curve curve_to_record(const Check& check, BackendName backend) {
  const std::string lead = c10::str("'", check.name, "' on ", to_string(backend), " is not recorded: ");
  const ArmOutcome first = run_on_one_thread(check, backend);
  TORCH_CHECK(failure_of(first).empty(), lead, failure_of(first));
  const Curve& curve = first.runs.front().steps();
  if (const auto divergence =
          first_divergence(curve, run_on_one_thread(check, backend).runs.front().steps(), std::nullopt)) {
    TORCH_CHECK(false, lead, "a second run differs at step ", divergence->step, ": ", divergence->detail);
  }
  if (const auto divergence = divergence_from_reference(*check.golden, curve)) {
    TORCH_CHECK(false, lead, "it parts from its reference at step ", divergence->step, ": ", divergence->detail);
  }
  return curve;
}

}  // namespace

Check& add_golden_run(Case& failure, const std::string& name, Arm run, const CurveTolerance& tolerance, Where where) {
  TORCH_CHECK(tolerance.loss >= 0 && tolerance.grad_norm >= 0 && tolerance.scale >= 1, "the tolerances of '", name,
              "' must be at least 0, and that of the scale, which is a factor, at least 1");
  Check& check = failure.add(name, Recipe::kStock, where);
  check.fixed = std::move(run);
  check.golden = std::make_shared<GoldenRun>(GoldenRun{.tolerance = tolerance, .environment = this_environment()});
  return check;
}

void attach_curves(Case& failure, const fs::path& case_file) {
  read_curves(failure, beside(case_file, ".golden.json"), [](GoldenRun& golden, const Json& entry) {
    for (const auto& [backend, recording] : entry.items()) golden.recordings[backend] = recording_from(recording);
  });
  read_curves(failure, beside(case_file, ".reference.json"),
              [](GoldenRun& golden, const Json& entry) { golden.reference = recording_from(entry); });
}

void record_curves(const Case& failure, const fs::path& case_file, std::ostream& out) {
  Json runs = Json::object();
  for (const Check& check : failure.checks) {
    if (!check.golden) continue;
    std::map<std::string, RecordedCurve> recordings = check.golden->recordings;
    for (const BackendName backend : testing::kAllBackends) {
      if (!testing::obstacle_to(backend).empty()) continue;
      const RecordedCurve recording = {check.golden->environment, curve_to_record(check, backend)};
      const auto divergence = first_divergence(recordings[to_string(backend)].curve, recording.curve, std::nullopt);
      out << check.name << " on " << to_string(backend) << ": " << recording.curve.size() << " steps, "
          << (divergence ? c10::str("new from step ", divergence->step) : "as before") << '\n';
      recordings[to_string(backend)] = recording;
    }
    for (const auto& [backend, recording] : recordings) {
      runs[check.name][backend] = {{"environment", recording.environment}, {"steps", curve_to_json(recording.curve)}};
    }
  }
  TORCH_CHECK(!runs.empty(), "it has no golden run to record");

  const fs::path file = beside(case_file, ".golden.json");
  const fs::path partial = file.string() + ".partial";
  std::ofstream stream(partial);
  // Each step gets a line, so that a diff shows where the curve has changed.
  stream << std::regex_replace(Json{{"format", kCurveFormat}, {"runs", runs}}.dump(1),
                               std::regex("\n {6}|\n {5}(?=\\])"), "")
         << '\n';
  stream.close();
  TORCH_CHECK(stream, "cannot write ", file.string());
  fs::rename(partial, file);
  out << "Wrote " << file.string() << '\n';
}

Judgement judge_golden_run(const Check& check, BackendName backend) {
  const GoldenRun& golden = *check.golden;
  const ArmOutcome outcome = run_on_one_thread(check, backend);
  const Curve& curve = outcome.runs.front().steps();
  Judgement judgement{.status = Status::kRegressed,
                      .reason = failure_of(outcome),
                      .fixed = {.steps = curve, .launches = outcome.launches, .error = outcome.error, .violations = {}},
                      .where = check.where,
                      .exception = outcome.exception.value_or("")};
  if (!judgement.reason.empty()) return judgement;
  if (golden.recordings.empty()) {
    judgement.reason = "no curve has been recorded; run the case with --record";
    return judgement;
  }

  const auto own = golden.recordings.find(to_string(backend));
  const RecordedCurve& recording = (own != golden.recordings.end() ? own : golden.recordings.begin())->second;
  const bool exact = own != golden.recordings.end() && recording.environment == golden.environment;
  const std::string comparison = exact ? "bit for bit" : "within the tolerance, as it was recorded elsewhere";
  const auto parted = [&](const Curve& expected, const std::string& which, const Divergence& divergence) {
    judgement.reported.steps = expected;
    judgement.parts_at = divergence.step;
    judgement.reason = c10::str("the run parts from ", which, " at step ", divergence.step, ": ", divergence.detail);
    return judgement;
  };
  if (const auto divergence =
          first_divergence(recording.curve, curve, exact ? std::nullopt : std::optional(golden.tolerance))) {
    return parted(recording.curve, "its recording, compared " + comparison + ",", *divergence);
  }
  if (const auto divergence = divergence_from_reference(golden, curve)) {
    return parted(golden.reference->curve, "the curve of " + golden.reference->environment, *divergence);
  }
  judgement.status = Status::kVerified;
  judgement.reason = "it agrees with its recording " + comparison;
  judgement.reported.steps = recording.curve;
  return judgement;
}

std::string evidence_of(const GoldenRun& golden) {
  return golden.reference ? "golden run, held to " + golden.reference->environment : "golden run";
}

}  // namespace ampguard::harness
