// What runners have left behind, parsed and checked but not yet judged.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tools/release/status.h"

namespace ampguard::gate {

// Stands for the back end of a test that has none. It is expected in every environment.
inline constexpr const char* kHost = "host";

struct Step {
  std::optional<double> loss;
  double scale = 1;
  bool applied = false;
  std::optional<double> grad_norm;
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

// libtorch, cuda, cudnn, driver and gpus.
using Environment = std::map<std::string, std::string>;

// One run of one check, or of one test, on one back end.
struct CheckRun {
  Status status = Status::kMissing;
  std::string reason = {};
  std::string evidence = {};
  Arm reported = {};  // for a golden run, the curve that it was held to
  Arm fixed = {};
  int64_t parts_at = 0;
  Environment environment = {};
  std::string runner = {};   // the folder or archive that holds one runner's results
  std::string process = {};  // the same in a copy of this run
  std::filesystem::path log = {};
};

// A test process that did not end well, as Bazel or CTest saw it.
struct BadEnding {
  Status status = Status::kCrashed;
  std::string backend;  // empty for all
  std::string message;
  std::string file;  // that told of it
  std::filesystem::path log;
};

// A runner may take on some of these and not the others.
enum class Part : uint8_t { kCase, kOwnCase, kTest };

// A case, or a program of tests.
struct Subject {
  Part part = Part::kCase;
  Report report = {};
  std::map<std::string, std::vector<std::string>> checks = {};                    // by back end
  std::map<std::string, std::map<std::string, std::vector<CheckRun>>> runs = {};  // by back end, then by check
  std::vector<BadEnding> bad_endings = {};
};

inline constexpr std::array kRatios = {"vs_stock", "vs_chain", "vs_tuned", "of_floor"};

// By hardware, then workload, then ratio.
using Benchmarks = std::map<std::string, std::map<std::string, std::map<std::string, double>>>;

// Something that blocks and belongs to no case.
struct Trouble {
  std::string what;  // a file, or a test
  std::string why;
  std::filesystem::path log = {};
};

struct Results {
  // What is being judged: the digests of its sources, and an entry for each case and each program of tests.
  std::string sources;
  std::string test_sources;
  std::string own_sources;
  std::map<std::string, Subject> subjects;
  std::vector<Trouble> strays;  // files that look like cases, and that no build takes for one

  std::map<Environment, std::set<std::string>> environments;  // with the back ends that ran in each
  Benchmarks benchmarks;
  std::vector<Trouble> other_failures;
  std::vector<Trouble> refused;
  std::vector<std::filesystem::path> logs;  // of whole runs
  double seconds = 0;                       // that the tests took, added up
};

// The name under which a failure of the build is filed.
inline constexpr const char* kTheBuild = "the build";

// Adds a GoogleTest or JUnit file. One that is malformed or from other sources adds nothing but an entry in `refused`.
void add_test_xml(Results& results, const std::string& file, const std::string& content);
// Once all files are in: the tests that link no LibTorch get that of their runner.
void complete_environments(Results& results);
// Like add_test_xml(), for the benchmark's JSON. Of several figures for one ratio, the lowest counts.
void add_benchmark_json(Results& results, const std::string& file, const std::string& content);

}  // namespace ampguard::gate
