// The judgement of a tree.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tools/release/results.h"

namespace ampguard::gate {

struct Rules {
  std::vector<std::string> required = {"cuda"};
  int repeat = 1;
  bool allow_open = false;
  double max_slowdown = 0.1;
};

// One case on one back end.
struct Cell {
  Status status = Status::kMissing;
  std::string reason = {};
  std::string check = {};  // the one that decided it, if one did
  bool blocks = false;
};

// What a later run is compared with: each case's status on the back ends that were required, and the ratios.
struct Baseline {
  std::map<std::string, std::map<std::string, Status>> cases;
  Benchmarks benchmarks;
};

struct Changes {
  std::vector<std::string> newly_failing;
  std::vector<std::string> fixed;
  std::vector<std::string> added;
  std::vector<std::string> removed;
  std::vector<std::string> slower;
  std::vector<std::string> not_compared;
};

struct Blocker {
  std::string subject;
  std::string reason;
  std::string rerun = {};
};

struct Verdict {
  Rules rules;
  std::string commit;
  std::map<std::string, std::map<std::string, Cell>> cells;  // by case, then by back end
  std::optional<Changes> changes;
  // Failed cells first; then, from `first_general`, whatever else blocks.
  std::vector<Blocker> blockers;
  size_t first_general = 0;

  bool passed() const { return blockers.empty(); }
};

// `obstacle` is why nothing could be run, if that is so.
Verdict judge(const Results& results, const Rules& rules, const std::optional<Baseline>& baseline,
              const std::string& obstacle);

std::string rerun_command(const std::string& case_name, const std::string& backend, const Cell& cell, int repeat);

// Each list that is not empty, with its heading.
std::vector<std::pair<std::string, std::vector<std::string>>> headed_lists(const Changes& changes);

}  // namespace ampguard::gate
