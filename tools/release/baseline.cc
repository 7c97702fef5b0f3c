#include "tools/release/baseline.h"

#include <iomanip>
#include <sstream>

#include "tools/release/text.h"
#include "tools/release/verdict.h"

namespace ampguard::gate {
namespace {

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

}  // namespace

const EarlierCell* EarlierCase::cell_for(const Column& column) const {
  const EarlierCell* best = nullptr;
  for (const auto& [name, cell] : cells) {
    if (cell.backend != column.backend) continue;
    if (name == column.name) return &cell;
    if (best == nullptr || cell.status < best->status) best = &cell;
  }
  return best;
}

Changes compare(const EarlierVerdict& baseline, const Verdict& verdict, const Benchmarks& benchmarks) {
  Changes changes;
  for (const auto& [name, before] : baseline.cases) {
    if (!verdict.cases.contains(name)) {
      changes.removed.push_back(name);
      continue;
    }
    const Row& row = verdict.cases.at(name);
    for (const std::string& check : before.checks) {
      // A case that left no result has not said what its checks are.
      if (!row.checks.empty() && std::ranges::count(row.checks, check) == 0)
        changes.removed_checks.push_back(joined({check, "of", name}, " "));
    }
    for (const Column& column : verdict.rules.columns) {
      const EarlierCell* earlier = before.cell_for(column);
      if (!column.required || earlier == nullptr || passes(earlier->status) == passes(row.cells.at(column.name).status))
        continue;
      (passes(earlier->status) ? changes.newly_failing : changes.fixed)
          .push_back(joined({name, "on", column.name}, " "));
    }
  }
  for (const auto& [name, row] : verdict.cases) {
    if (!baseline.cases.contains(name)) changes.added.push_back(name);
  }
  compare_ratios(baseline.benchmarks, benchmarks, verdict.rules.max_slowdown, changes);
  return changes;
}

std::vector<std::pair<std::string, std::vector<std::string>>> headed_lists(const Changes& changes) {
  std::vector<std::pair<std::string, std::vector<std::string>>> lists = {
      {"Newly failing", changes.newly_failing},
      {"Fixed", changes.fixed},
      {"Added", changes.added},
      {"Removed", changes.removed},
      {"Removed checks", changes.removed_checks},
      {"Slower", changes.slower},
      {"Benchmarks with no result to compare", changes.not_compared}};
  std::erase_if(lists, [](const auto& list) { return list.second.empty(); });
  return lists;
}

}  // namespace ampguard::gate
