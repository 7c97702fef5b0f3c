// What a release needs.
#pragma once

#include <string>
#include <vector>

#include "tools/release/results.h"

namespace ampguard::gate {

// One column of the verdict: a back end, or one of a fleet's environments.
struct Column {
  std::string name;
  std::string backend;
  std::string gpu = {};       // whole words of the GPU's name; empty for any
  std::string libtorch = {};  // the first numbers of its version; empty for any
  bool required = true;

  // Whether a run on this back end counts here.
  bool takes(const Environment& environment) const;
  std::string description() const;
};

struct Quarantine {
  std::string subject;
  std::string check;
  std::string environment;  // empty for all
  std::string reason;
  std::string until;  // its last day, as YYYY-MM-DD in UTC
};

struct Rules {
  std::vector<Column> columns = {};
  bool is_fleet = false;
  std::vector<Quarantine> quarantine = {};
  int repeat = 1;
  bool allow_open = false;
  double max_slowdown = 0.1;

  std::vector<std::string> required() const;
  // Those that are required, each once and in the order of kBackends.
  std::vector<std::string> backends() const;
};

// All four, of which these are required.
std::vector<Column> columns_for(const std::vector<std::string>& required_backends);

// Sets the columns and the quarantine from the text of a fleet's file. Throws on anything that it does not know.
void read_fleet(Rules& rules, const std::string& text);

}  // namespace ampguard::gate
