#include "tools/release/verdict.h"

#include <iomanip>
#include <sstream>

#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

Cell judge_check(const std::string& check, const std::vector<CheckRun>& all_runs, int repeat) {
  // A runner that could not run it says nothing against one that could.
  std::vector<const CheckRun*> runs;
  for (const CheckRun& run : all_runs) {
    if (run.status != Status::kNotRun) runs.push_back(&run);
  }
  if (runs.empty()) return {.status = Status::kNotRun, .reason = all_runs.front().reason};

  const CheckRun& worst = **std::ranges::max_element(runs, {}, &CheckRun::status);
  const auto good = std::ranges::count_if(runs, [](const CheckRun* run) { return run->status <= Status::kOpen; });
  if (good > 0 && good < std::ssize(runs)) {
    return {
        .status = Status::kFlaky,
        .reason = "passed " + std::to_string(good) + " of " + std::to_string(runs.size()) + " runs; " + worst.reason,
        .check = check};
  }
  if (good > 0 && good < repeat) {
    return {.reason = "ran " + std::to_string(good) + " of the " + std::to_string(repeat) + " times asked for",
            .check = check};
  }
  return {.status = worst.status, .reason = worst.reason, .check = check};
}

Cell judge_cell(const CaseResults& results, const std::string& backend, int repeat) {
  Cell cell{.reason = "there is no result"};
  if (const auto on_backend = results.runs.find(backend); on_backend != results.runs.end()) {
    cell = {.status = Status::kDoesNotApply};
    for (const std::string& check : results.checks) {
      const auto runs = on_backend->second.find(check);
      const Cell one = runs != on_backend->second.end() ? judge_check(check, runs->second, repeat)
                                                        : Cell{.reason = "there is no result", .check = check};
      if (one.status > cell.status) cell = one.status == Status::kVerified ? Cell{.status = one.status} : one;
    }
  }
  for (const BadEnding& ending : results.bad_endings) {
    // CTest's plain "Failed" adds nothing to a record that already says why.
    const bool explained = ending.message == "Failed" && cell.status == Status::kNotRun;
    if ((ending.backend.empty() || ending.backend == backend) && ending.status > cell.status && !explained) {
      cell = {.status = ending.status, .reason = ending.message};
    }
  }
  return cell;
}

void compare_ratios(const Benchmarks& before, const Benchmarks& now, double max_slowdown, Changes& changes) {
  for (const auto& [hardware, workloads] : before) {
    for (const auto& [workload, ratios] : workloads) {
      const std::string subject = joined({workload, "on", hardware}, " ");
      if (!now.contains(hardware) || !now.at(hardware).contains(workload)) {
        changes.not_compared.push_back(subject);
        continue;
      }
      for (const auto& [ratio, value] : now.at(hardware).at(workload)) {
        if (!ratios.contains(ratio) || value >= ratios.at(ratio) * (1 - max_slowdown)) continue;
        std::ostringstream text;
        text << std::setprecision(3) << subject << ": " << ratio << " fell from " << ratios.at(ratio) << " to "
             << value;
        changes.slower.push_back(text.str());
      }
    }
  }
}

Changes compare(const Baseline& baseline, const Verdict& verdict, const Benchmarks& benchmarks) {
  Changes changes;
  for (const auto& [name, before] : baseline.cases) {
    if (!verdict.cells.contains(name)) {
      changes.removed.push_back(name);
      continue;
    }
    for (const std::string& backend : verdict.rules.required) {
      if (!before.contains(backend)) continue;
      const bool passed = passes(before.at(backend));
      if (passed == passes(verdict.cells.at(name).at(backend).status)) continue;
      (passed ? changes.newly_failing : changes.fixed).push_back(joined({name, "on", backend}, " "));
    }
  }
  for (const auto& [name, cells] : verdict.cells) {
    if (!baseline.cases.contains(name)) changes.added.push_back(name);
  }
  compare_ratios(baseline.benchmarks, benchmarks, verdict.rules.max_slowdown, changes);
  return changes;
}

}  // namespace

std::string rerun_command(const std::string& case_name, const std::string& backend, const Cell& cell, int repeat) {
  std::string command =
      backend == "cuda" ? "tools/bazel test --config=gpu " : "tools/bazel test --nocache_test_results ";
  command += shell_word("//cases:" + case_name) + " --test_filter=";
  command += shell_word((cell.check.empty() ? "*" : "*." + cell.check) + "/" + backend);
  if (cell.status == Status::kFlaky) command += " --runs_per_test=" + std::to_string(std::max(repeat, 10));
  return command;
}

Verdict judge(const Results& results, const Rules& rules, const std::optional<Baseline>& baseline,
              const std::string& obstacle) {
  Verdict verdict;
  verdict.rules = rules;
  for (const auto& [name, case_results] : results.cases) {
    for (const std::string_view each : kBackends) {
      const std::string backend(each);
      const bool required = std::ranges::count(rules.required, backend) > 0;
      Cell& cell = verdict.cells[name][backend] = judge_cell(case_results, backend, required ? rules.repeat : 1);
      if (cell.status == Status::kMissing && !obstacle.empty()) cell = {.status = Status::kNotRun, .reason = obstacle};
      if (cell.status == Status::kMissing && !required) cell = {.status = Status::kNotRun, .reason = "not required"};
      const bool allowed = passes(cell.status) || (cell.status == Status::kOpen && rules.allow_open);
      cell.blocks = required && !allowed;
      // One obstacle is one blocker, however many cases it stops.
      if (!cell.blocks || !obstacle.empty()) continue;
      verdict.blockers.push_back(
          {.subject = joined({name, "on", backend}, " "),
           .reason = to_string(cell.status) + (cell.check.empty() ? "" : " in " + cell.check) + ": " + cell.reason,
           .rerun = rerun_command(name, backend, cell, rules.repeat)});
    }
  }

  verdict.first_general = verdict.blockers.size();
  const auto block_on = [&](const std::string& subject, const auto& reasons) {
    for (const std::string& reason : reasons) verdict.blockers.push_back({.subject = subject, .reason = reason});
  };
  if (!obstacle.empty()) block_on("nothing was run", std::vector{obstacle});
  if (results.cases.empty()) block_on("no cases", std::vector<std::string>{"the tree has no cases/<family>/<name>.cc"});
  block_on("refused input", results.refused);
  block_on("another test failed", results.other_failures);
  if (baseline) {
    verdict.changes = compare(*baseline, verdict, results.benchmarks);
    block_on("a case was removed", verdict.changes->removed);
    block_on("a benchmark ratio fell", verdict.changes->slower);
  }
  return verdict;
}

std::vector<std::pair<std::string, std::vector<std::string>>> headed_lists(const Changes& changes) {
  std::vector<std::pair<std::string, std::vector<std::string>>> lists = {
      {"Newly failing", changes.newly_failing},
      {"Fixed", changes.fixed},
      {"Added", changes.added},
      {"Removed", changes.removed},
      {"Slower", changes.slower},
      {"Benchmarks with no result to compare", changes.not_compared}};
  std::erase_if(lists, [](const auto& list) { return list.second.empty(); });
  return lists;
}

}  // namespace ampguard::gate
