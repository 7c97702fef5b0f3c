// An earlier verdict, and what has changed since.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tools/release/rules.h"

namespace ampguard::gate {

struct EarlierCell {
  std::string backend;
  Status status = Status::kMissing;
  std::optional<std::set<std::string>> open_checks;  // older verdicts do not say
};

struct EarlierCase {
  std::map<std::string, EarlierCell> cells;  // by the columns that were required
  std::set<std::string> checks;

  // Of the same name, or else the best on the same back end.
  const EarlierCell* cell_for(const Column& column) const;
};

struct EarlierVerdict {
  std::string date;  // empty in older verdicts
  std::string commit;
  std::map<std::string, EarlierCase> cases;
  Benchmarks benchmarks;
  std::string text;  // as JSON
};

struct Changes {
  std::vector<std::string> newly_failing;
  std::vector<std::string> fixed;
  std::vector<std::string> added;
  std::vector<std::string> removed;
  std::vector<std::string> removed_checks;
  std::vector<std::string> slower;
  std::vector<std::string> not_compared;
};

// Reads what this or any earlier release wrote as verdict.json. Throws on anything else.
EarlierVerdict parse_verdict(const std::string& content);
// The same, but a verdict that blocked hands on the baseline that it was compared with.
EarlierVerdict parse_baseline(const std::string& content);

struct Verdict;
Changes compare(const EarlierVerdict& baseline, const Verdict& verdict, const Benchmarks& benchmarks);

// Each list that is not empty, with its heading.
std::vector<std::pair<std::string, std::vector<std::string>>> headed_lists(const Changes& changes);

}  // namespace ampguard::gate
