// What runners have left behind, parsed and checked but not yet judged.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tools/release/status.h"

namespace ampguard::gate {

struct Step {
  std::optional<double> loss;
  double scale = 1;
  bool applied = false;
};

struct Arm {
  std::vector<Step> steps;
  std::string failure;  // its error, or else its first violation
  int64_t launches = 0;
};

struct Report {
  std::string url;
  std::string symptom;
  std::string cause;
};

// One run of one check on one back end.
struct CheckRun {
  Status status = Status::kMissing;
  std::string reason;
  std::string evidence;
  Arm reported;
  Arm fixed;
};

// A test process that did not end well, as Bazel or CTest saw it.
struct BadEnding {
  Status status = Status::kCrashed;
  std::string backend;  // empty for all
  std::string message;
};

struct CaseResults {
  Report report;
  std::vector<std::string> checks;
  std::map<std::string, std::map<std::string, std::vector<CheckRun>>> runs;  // by back end, then by check
  std::vector<BadEnding> bad_endings;
};

// libtorch, cuda, cudnn, driver and gpus.
using Environment = std::map<std::string, std::string>;

// By hardware, then workload, then ratio.
using Benchmarks = std::map<std::string, std::map<std::string, std::map<std::string, double>>>;

struct Results {
  // The tree that is being judged: its digest, and an entry for each of its cases.
  std::string sources;
  std::map<std::string, CaseResults> cases;

  std::map<Environment, std::set<std::string>> environments;  // with the back ends that ran in each
  Benchmarks benchmarks;
  std::set<std::string> other_failures;  // of tests that are not cases
  std::vector<std::string> refused;      // each names a file and says why
};

// Adds a GoogleTest or JUnit file. One that is malformed or from other sources adds nothing but an entry in `refused`.
void add_test_xml(Results& results, const std::string& file, const std::string& content);
// The same for the benchmark's JSON.
void add_benchmark_json(Results& results, const std::string& file, const std::string& content);

// `test` is a Bazel label or path, or a CTest name.
void add_bad_ending(Results& results, std::string test, Status status, const std::string& message);

}  // namespace ampguard::gate
