// The judgement of one case, or one program of tests, in one column.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "tools/release/rules.h"

namespace ampguard::gate {

inline constexpr const char* kNoResult = "there is no result";

struct Cell {
  Status status = Status::kMissing;
  std::string reason = {};
  std::string check = {};  // the one that decided it, if one did
  bool blocks = false;
  bool quarantined = false;
  bool on_host = false;  // that check has no back end
  std::set<std::string> open_checks = {};
  std::filesystem::path log = {};
};

// A folder of results from one environment. One that has begun has to have finished.
struct Runner {
  Part part;
  std::string folder;
  Environment environment;  // empty for the tests, of which only some have a LibTorch

  auto operator<=>(const Runner&) const = default;
};

struct CellRules {
  const Column& column;
  const std::set<Runner>& runners;      // that ran something in this column
  const std::set<Runner>& all_runners;  // or in any other
  int repeat = 1;
  // Sets `blocks` and `quarantined` for the result of one check.
  std::function<void(Cell&)> weigh;
};

std::set<Runner> runners_in(const Results& results, const Column& column);

// A test that has no back end counts wherever its runner does.
bool counts(const CheckRun& run, const std::string& backend, const CellRules& rules);

// Whether the process that ended badly was one of that column's, or could have been.
bool concerns(const BadEnding& ending, const CellRules& rules);

Cell judge_cell(const Subject& subject, const CellRules& rules);

}  // namespace ampguard::gate
