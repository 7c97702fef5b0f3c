#include "tools/release/verdict.h"

#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExcuses = "excuses a failure";
constexpr const char* kNotNeeded = "not needed in this run";

std::string rerun_command(const Tree& tree, const std::string& name, Part part, const Column& column, const Cell& cell,
                          int repeat) {
  if (part == Part::kOwnCase && !tree.project_uses_bazel()) {
    return "ctest --test-dir build --output-on-failure -R " + shell_word("^" + name + "/" + column.backend + "$");
  }
  std::string label = part == Part::kTest ? "//" + name : "//cases:" + name;
  // Of the folders with tests, only those in lib/ are packages.
  if (part == Part::kTest) label[name.starts_with("lib/") ? label.rfind('/') : label.find('/', 2)] = ':';
  std::string filter = cell.check.empty() ? "*" : part == Part::kTest ? cell.check : "*." + cell.check;
  if (!cell.on_host && (part != Part::kTest || !cell.check.empty())) filter += "/" + column.backend;

  std::string command =
      column.backend == "cuda" ? "tools/bazel test --config=gpu " : "tools/bazel test --nocache_test_results ";
  command += shell_word(label) + " --test_filter=" + shell_word(filter);
  if (cell.status == Status::kFlaky) command += " --runs_per_test=" + std::to_string(std::max(repeat, 10));
  if (!tree.project) return command;
  const std::string ours = shell_word(fs::relative(tree.root, *tree.project).string());
  return part == Part::kOwnCase ? ours + "/" + command : "(cd " + ours + " && " + command + ")";
}

// A bug that was fixed has not become a known one because somebody marked it so.
bool may_be_open(const Verdict& verdict, const std::string& name, const Column& column, const std::string& check) {
  if (!verdict.baseline || !verdict.baseline->cases.contains(name)) return true;
  const EarlierCase& before = verdict.baseline->cases.at(name);
  const EarlierCell* cell = before.cell_for(column);
  // The baseline did not require this back end, so its best one stands in.
  for (const auto& [other, earlier] : before.cell_for(column) == nullptr ? before.cells : decltype(before.cells)()) {
    if (earlier.status != Status::kDoesNotApply && (cell == nullptr || earlier.status < cell->status))
      cell = &before.cells.at(other);
  }
  if (cell == nullptr) return true;
  if (cell->status != Status::kOpen) return !passes(cell->status);
  return !cell->open_checks || cell->open_checks->contains(check) || !before.checks.contains(check);
}

void weigh(Verdict& verdict, const std::string& name, const Column& column, Cell& cell) {
  cell.blocks = column.required && !passes(cell.status);
  if (cell.blocks && cell.status == Status::kOpen && verdict.rules.allow_open) {
    cell.blocks = !may_be_open(verdict, name, column, cell.check);
    if (cell.blocks) cell.reason += " (it passed in the baseline, so --allow-open does not cover it)";
  }
  // A check that is in quarantine still has to run.
  if (!cell.blocks || cell.status == Status::kMissing || cell.status == Status::kNotRun) return;
  for (auto& [entry, state] : verdict.quarantine) {
    const bool applies = entry.subject == name && entry.check == cell.check &&
                         (entry.environment.empty() || entry.environment == column.name);
    if (!applies || (state != kNotNeeded && state != kExcuses)) continue;
    state = kExcuses;
    cell.blocks = false;
    cell.quarantined = true;
  }
}

std::string state_of(const Quarantine& entry, const Results& results, const std::string& date) {
  if (date.substr(0, entry.until.size()) > entry.until) return "expired";
  const auto subject = results.subjects.find(entry.subject);
  if (subject == results.subjects.end()) return "names no check";
  const auto has_it = [&](const auto& checks) { return std::ranges::count(checks.second, entry.check) > 0; };
  return subject->second.checks.empty() || std::ranges::any_of(subject->second.checks, has_it) ? kNotNeeded
                                                                                               : "names no check";
}

// A test that failed blocks wherever it ran, also where no column looks.
std::vector<Trouble> failures_outside(const std::string& name, const Subject& subject,
                                      const std::vector<CellRules>& judged_in) {
  std::vector<Trouble> failures;
  for (const auto& [backend, checks] : subject.runs) {
    for (const auto& [check, runs] : checks) {
      for (const CheckRun& run : runs) {
        const auto is_shown = [&, ran_on = backend](const CellRules& rules) { return counts(run, ran_on, rules); };
        if (run.status <= Status::kNotRun || std::ranges::any_of(judged_in, is_shown)) continue;
        failures.push_back({joined({check, "of", name, "on", backend}, " "), run.reason, run.log});
      }
    }
  }
  for (const BadEnding& ending : subject.bad_endings) {
    const auto is_shown = [&](const CellRules& rules) { return concerns(ending, rules); };
    if (std::ranges::none_of(judged_in, is_shown)) failures.push_back({name, ending.message, ending.log});
  }
  return failures;
}

// Fills the rows and adds a blocker for each cell that blocks. Returns the failures of tests that no cell shows.
std::vector<Trouble> judge_cells(Verdict& verdict, const Results& results, const Tree& tree) {
  const Rules& rules = verdict.rules;
  const std::string& obstacle = verdict.occasion.obstacle;
  std::map<std::string, std::set<Runner>> runners;
  std::set<Runner> all_runners;
  for (const Column& column : rules.columns) {
    const std::set<Runner>& here = runners[column.name] = runners_in(results, column);
    all_runners.insert(here.begin(), here.end());
    const bool with_tests =
        rules.is_fleet || verdict.occasion.ran_here || std::ranges::count(here, Part::kTest, &Runner::part) > 0;
    if (column.required && !with_tests) verdict.cases_alone.push_back(column.name);
  }

  std::vector<Trouble> unseen_failures;
  for (const auto& [name, subject] : results.subjects) {
    const bool is_test = subject.part == Part::kTest;
    Row& row = (is_test ? verdict.tests : verdict.cases)[name];
    if (!is_test && !subject.checks.empty()) row.checks = subject.checks.begin()->second;
    std::vector<CellRules> judged_in;
    for (const Column& column : rules.columns) {
      // A build with CUDA has no simulator to test.
      const bool exempt = !column.required || std::ranges::count(verdict.cases_alone, column.name) > 0 ||
                          (name.starts_with("simulator/") && column.backend != "simulated");
      if (is_test && exempt) continue;
      judged_in.push_back({column, runners.at(column.name), all_runners, column.required && !is_test ? rules.repeat : 1,
                           [&, &row_name = name](Cell& cell) { weigh(verdict, row_name, column, cell); }});
      Cell& cell = row.cells[column.name] = judge_cell(subject, judged_in.back());
      if (cell.status == Status::kMissing && !(column.required && obstacle.empty())) {
        cell = {
            .status = Status::kNotRun, .reason = column.required ? obstacle : "not required", .blocks = cell.blocks};
      }
      // One obstacle is one blocker, however many cases it stops.
      if (!cell.blocks || !obstacle.empty()) continue;
      verdict.blockers.push_back(
          {.subject = joined({name, "on", column.name}, " "),
           .reason = to_string(cell.status) + (cell.check.empty() ? "" : " in " + cell.check) + ": " + cell.reason,
           .rerun = rerun_command(tree, name, subject.part, column, cell, rules.repeat),
           .log = cell.log,
           .row = name,
           .column = column.name});
    }
    if (is_test) std::ranges::copy(failures_outside(name, subject, judged_in), std::back_inserter(unseen_failures));
  }
  return unseen_failures;
}

}  // namespace

bool Row::blocks() const {
  return std::ranges::any_of(cells, [](const auto& cell) { return cell.second.blocks; });
}

Verdict judge(const Results& results, const Tree& tree, const Rules& rules,
              const std::optional<EarlierVerdict>& baseline, const Occasion& occasion) {
  Verdict verdict;
  verdict.rules = rules;
  verdict.occasion = occasion;
  verdict.baseline = baseline;
  for (const Quarantine& entry : rules.quarantine)
    verdict.quarantine.push_back({entry, state_of(entry, results, occasion.date)});
  const std::vector<Trouble> unseen_failures = judge_cells(verdict, results, tree);

  const auto block = [&](const std::string& subject, const std::vector<std::string>& reasons) {
    for (const std::string& reason : reasons) verdict.blockers.push_back({.subject = subject, .reason = reason});
  };
  const auto block_on = [&](const std::string& subject, const Trouble& trouble) {
    verdict.blockers.push_back({.subject = subject,
                                .reason = trouble.what + ": " + trouble.why,
                                .log = trouble.log,
                                .shared_reason = trouble.why});
  };
  if (!occasion.obstacle.empty()) block(kNothingWasRun, {occasion.obstacle});
  const auto has_none = [&](Part part) {
    return std::ranges::none_of(results.subjects, [&](const auto& entry) { return entry.second.part == part; });
  };
  if (has_none(Part::kCase)) block("no cases", {"the tree has no cases/<family>/<name>.cc"});
  if (tree.project && has_none(Part::kOwnCase)) block("no cases", {"the project has no cases/<family>/<name>.cc"});
  for (const Trouble& trouble : results.refused) block_on(kRefusedInput, trouble);
  for (const Trouble& trouble : results.other_failures)
    block_on(trouble.what == kTheBuild ? kBuildFailed : "another test failed", trouble);
  for (const Trouble& trouble : unseen_failures) block_on("another test failed", trouble);
  for (const Trouble& trouble : results.strays) block_on("a file is not taken for a case", trouble);
  for (const auto& [entry, state] : verdict.quarantine) {
    if (state == kNotNeeded || state == kExcuses) continue;
    block("a quarantine " + state,
          {entry.check + " of " + entry.subject + ", until " + entry.until + ": " + entry.reason});
  }
  if (baseline) {
    verdict.changes = compare(*baseline, verdict, results.benchmarks);
    block("a case was removed", verdict.changes->removed);
    block("a check was removed", verdict.changes->removed_checks);
    block("a benchmark ratio fell", verdict.changes->slower);
  }
  verdict.causes = causes_in(verdict);
  return verdict;
}

}  // namespace ampguard::gate
