// The judgement of a tree. It passes only if all that was expected has been seen.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tools/release/baseline.h"
#include "tools/release/cell.h"
#include "tools/release/tree.h"

namespace ampguard::gate {

struct Row {
  std::map<std::string, Cell> cells;  // by column
  std::vector<std::string> checks;

  bool blocks() const;
};

struct Blocker {
  std::string subject;
  std::string reason;
  std::string rerun = {};
  std::filesystem::path log = {};
  // Of one that is a cell.
  std::string row = {};
  std::string column = {};
  // Of one that is not: what it has in common with others of its subject, if anything.
  std::string shared_reason = {};
};

// Blockers that have the same explanation, as far as the gate can tell.
struct Cause {
  std::string title;
  std::string detail;
  std::vector<Blocker> blockers;
  std::string consequence = {};
};

struct QuarantineState {
  Quarantine entry;
  std::string state;  // "excuses a failure", "not needed in this run", "expired" or "names no check"
};

// When, where and how the gate ran.
struct Occasion {
  std::string date;  // YYYY-MM-DD HH:MM:SS, in UTC
  std::string commit;
  std::string project_commit;
  double seconds = 0;
  bool ran_here = false;
  std::string obstacle;  // why nothing could be run, if that is so
};

struct Verdict {
  Rules rules;
  Occasion occasion;
  std::map<std::string, Row> cases;
  std::map<std::string, Row> tests;      // with cells only where they were judged
  std::vector<std::string> cases_alone;  // the required columns in which they were not
  std::vector<QuarantineState> quarantine;
  std::optional<EarlierVerdict> baseline;
  std::optional<Changes> changes;
  std::vector<Blocker> blockers;
  std::vector<Cause> causes;

  bool passed() const { return blockers.empty(); }
};

inline constexpr const char* kNothingWasRun = "nothing was run";
inline constexpr const char* kBuildFailed = "the build failed";
inline constexpr const char* kRefusedInput = "refused input";

Verdict judge(const Results& results, const Tree& tree, const Rules& rules,
              const std::optional<EarlierVerdict>& baseline, const Occasion& occasion);

// The likeliest root first.
std::vector<Cause> causes_in(const Verdict& verdict);

}  // namespace ampguard::gate
