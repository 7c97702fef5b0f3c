#include "tools/release/cell.h"

#include <algorithm>
#include <tuple>

namespace ampguard::gate {
namespace {

using Runs = std::vector<const CheckRun*>;

Runner runner_of(const CheckRun& run, Part part) {
  return {part, run.runner, part == Part::kTest ? Environment() : run.environment};
}

// A copy of a file is not another run.
int64_t count_processes(const Runs& runs, const std::function<bool(Status)>& wanted) {
  std::set<std::string> processes;
  for (const CheckRun* run : runs) {
    if (wanted(run->status)) processes.insert(run->process);
  }
  return std::ssize(processes);
}

bool is_good(Status status) { return status <= Status::kOpen; }

std::string describe(const Environment& environment) {
  const std::string& libtorch = environment.at("libtorch");
  const std::string& gpus = environment.at("gpus");
  return (libtorch.empty() ? "" : "with LibTorch " + libtorch + " ") + (gpus.empty() ? "and no GPU" : "on " + gpus);
}

Cell judge_in_one_environment(const Runs& runs) {
  const CheckRun& worst = **std::ranges::max_element(runs, {}, &CheckRun::status);
  Cell cell{.status = worst.status, .reason = worst.reason, .log = worst.log};
  if (const int64_t good = count_processes(runs, is_good); good > 0 && !is_good(worst.status)) {
    const int64_t all = count_processes(runs, [](Status /*any*/) { return true; });
    cell.status = Status::kFlaky;
    cell.reason = "passed " + std::to_string(good) + " of " + std::to_string(all) + " runs; " + worst.reason;
  }
  return cell;
}

Cell judge_runs(const Runs& all_runs, int repeat) {
  if (all_runs.empty()) return {.reason = kNoResult};
  // A runner that could not run it says nothing against one that could.
  std::map<Environment, Runs> by_environment;
  for (const CheckRun* run : all_runs) {
    if (run->status != Status::kNotRun) by_environment[run->environment].push_back(run);
  }
  if (by_environment.empty()) return {.status = Status::kNotRun, .reason = all_runs.front()->reason};

  Cell cell{.status = Status::kDoesNotApply};
  for (const auto& [environment, runs] : by_environment) {
    Cell one = judge_in_one_environment(runs);
    if (by_environment.size() > 1 && !is_good(one.status)) one.reason = describe(environment) + ", " + one.reason;
    if (one.status >= cell.status) cell = one;
  }
  if (const int64_t good = count_processes(all_runs, is_good); is_good(cell.status) && good < repeat) {
    return {.reason = "ran " + std::to_string(good) + " of the " + std::to_string(repeat) + " times asked for"};
  }
  return cell;
}

// The results of one check: that of its runs, and one for each runner that has left it out.
std::vector<Cell> judge_check(const Subject& subject, const std::string& backend, const std::string& check,
                              const CellRules& rules) {
  Runs runs;
  std::set<Runner> absent = rules.runners;
  if (subject.runs.contains(backend) && subject.runs.at(backend).contains(check)) {
    for (const CheckRun& run : subject.runs.at(backend).at(check)) {
      if (!counts(run, backend, rules)) continue;
      runs.push_back(&run);
      absent.erase(runner_of(run, subject.part));
    }
  }
  std::vector<Cell> cells = {judge_runs(runs, rules.repeat)};
  for (const Runner& runner : absent) {
    if (runner.part == subject.part && !runs.empty())
      cells.push_back({.reason = "the runner in " + runner.folder + " did not finish"});
  }
  return cells;
}

bool has_a_failed_check(const Subject& subject, const BadEnding& ending) {
  for (const auto& [backend, checks] : subject.runs) {
    if (backend != (ending.backend.empty() ? kHost : ending.backend)) continue;
    for (const auto& [check, runs] : checks) {
      const auto failed_there = [&](const CheckRun& run) {
        return !is_good(run.status) && ending.file.starts_with(run.runner);
      };
      if (std::ranges::any_of(runs, failed_there)) return true;
    }
  }
  return false;
}

}  // namespace

std::set<Runner> runners_in(const Results& results, const Column& column) {
  std::set<Runner> runners;
  for (const auto& [name, subject] : results.subjects) {
    if (!subject.runs.contains(column.backend)) continue;
    for (const auto& [check, runs] : subject.runs.at(column.backend)) {
      for (const CheckRun& run : runs) {
        if (run.status != Status::kNotRun && column.takes(run.environment))
          runners.insert(runner_of(run, subject.part));
      }
    }
  }
  // It may have stopped between the tests and the cases.
  const bool with_tests = std::ranges::count(runners, Part::kTest, &Runner::part) > 0;
  for (const Runner& runner : std::set(runners)) {
    const auto has_its_cases = [&](const Runner& other) {
      return other.part == Part::kCase && other.folder == runner.folder;
    };
    if (runner.part == Part::kCase && with_tests) runners.insert({Part::kTest, runner.folder, {}});
    if (runner.part == Part::kTest && std::ranges::none_of(runners, has_its_cases))
      runners.insert({Part::kCase, runner.folder, {}});
  }
  return runners;
}

bool counts(const CheckRun& run, const std::string& backend, const CellRules& rules) {
  if (backend != rules.column.backend && (backend != kHost || !rules.runners.contains(runner_of(run, Part::kTest))))
    return false;
  return rules.column.takes(run.environment);
}

bool concerns(const BadEnding& ending, const CellRules& rules) {
  if (!ending.backend.empty() && ending.backend != rules.column.backend) return false;
  // Runners' folders may lie in one another. The nearest one holds it.
  const auto depth_in = [&](const std::set<Runner>& runners) {
    size_t longest = 0;
    for (const Runner& runner : runners) {
      if (ending.file.starts_with(runner.folder + "/")) longest = std::max(longest, runner.folder.size());
    }
    return longest;
  };
  const bool any_runner_counts = rules.column.gpu.empty() && rules.column.libtorch.empty();
  return any_runner_counts || depth_in(rules.runners) == depth_in(rules.all_runners) ||
         depth_in(rules.all_runners) == 0;
}

Cell judge_cell(const Subject& subject, const CellRules& rules) {
  std::vector<Cell> cells = {subject.checks.empty() ? Cell{.reason = kNoResult}
                                                    : Cell{.status = Status::kDoesNotApply}};
  for (const std::string& backend : {rules.column.backend, std::string(kHost)}) {
    if (!subject.checks.contains(backend)) continue;
    for (const std::string& check : subject.checks.at(backend)) {
      for (Cell& cell : judge_check(subject, backend, check, rules)) {
        // Only a check that stands out is named.
        const bool all_alike =
            cell.status == Status::kNotRun || (cell.reason == kNoResult && !subject.runs.contains(backend));
        if (cell.status == Status::kVerified) cell.reason.clear();
        if (cell.status > Status::kVerified && !all_alike) cell.check = check;
        cell.on_host = backend == kHost;
        cells.push_back(cell);
      }
    }
  }
  for (const BadEnding& ending : subject.bad_endings) {
    // CTest's plain "Failed" adds nothing to a record that already says why.
    if (!concerns(ending, rules) || (ending.message == "Failed" && has_a_failed_check(subject, ending))) continue;
    cells.push_back({.status = ending.status, .reason = ending.message, .log = ending.log});
  }

  std::set<std::string> open_checks;
  for (Cell& cell : cells) {
    rules.weigh(cell);
    if (cell.status == Status::kOpen) open_checks.insert(cell.check);
  }
  Cell worst =
      *std::ranges::max_element(cells, {}, [](const Cell& cell) { return std::tuple(cell.blocks, cell.status); });
  worst.open_checks = open_checks;
  return worst;
}

}  // namespace ampguard::gate
