// A case is a reported failure, with the checks that reproduce it and show it fixed.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "harness/expect.h"
#include "harness/run.h"

namespace ampguard::harness {

struct Report {
  std::string url = {};     // This is an http or https address. A private case may leave it empty.
  std::string ticket = {};  // A private case may name its ticket here, such as "ML-412".
  std::string symptom;
  std::string cause;
};

// The recipe says what the reported arm is made of.
enum class Recipe : uint8_t {
  kStock,     // The arm uses LibTorch as it is.
  kModelled,  // The arm is upstream's logic, written anew in C++. A witness beside the case can vouch for it.
};

using Arm = std::function<void(Run&)>;
using Expectation = std::function<void(Expect&)>;

// A Symptom says how the reported arm has to fail. Failing in any other way as well turns the check red.
struct Symptom {
  // The message of the exception that ends the arm has to contain this text. If it is empty, the arm must not throw.
  std::string error = {};
  // These observations, and no others, have to violate the expectation. An entry is an observation's whole name, or
  // "observation: tensor" for one tensor of an observation that holds several.
  std::vector<std::string> violates = {};
  // This expectation holds the arm to what else the report says about the failure.
  Expectation shows = nullptr;
  // With this flag, one of the arm's ranks has to wait for ever. The arm is then ended after a short time.
  bool hangs = false;
};

// A Way is another way to do the scenario with the library. It is held to the same expectation as the fixed arm.
struct Way {
  std::string name;
  Arm arm;
  // If the library has to refuse these calls, this is the part of its message that names the cause.
  std::string refusal = {};
  Leeway leeway = {};
};

struct Witness;
struct GoldenRun;
struct LoopScenario;
struct RecordedRun;
struct AuditedRun;

struct Check {
  std::string name;
  // Each arm runs in this many processes under mpiexec, and every one is judged. With 0 it runs in the test's process.
  int ranks = 0;
  Expectation expect;
  Recipe recipe = Recipe::kStock;
  Arm reported;
  Symptom symptom;
  Arm fixed;
  // This optional arm runs plain LibTorch in one process. Expect::as_in_reference() compares with its observations.
  Arm reference = nullptr;
  // With this flag, the fixed arm must run cuDNN's RNN operator on CUDA tensors, and never make it repack the weights.
  bool runs_an_rnn = false;
  // A stock recipe does not fail from this version of LibTorch on, which is given as {major, minor}.
  std::optional<std::pair<int, int>> fixed_upstream_in = std::nullopt;
  // This text says why there is no fix yet. The fixed arm then has to fail, and turns the check red once it passes.
  std::string open = {};
  // A failure that belongs to no line of the expectation points at this line.
  Where where = Where::current();
  // A modelled check with no witness says here why upstream's code cannot be run. The text follows the word "because".
  std::string no_witness = {};
  // These arms are the report's own calls, where the fixed arm makes others, and the other ways into the library.
  std::vector<Way> also = {};
  // A bug that takes two devices or a stream sets this flag. The check then does not apply on `cpu` and `emulated`.
  bool needs_cuda_tensors = false;
  // The harness reads the witness from the record beside the case. The reported arm has to agree with it.
  std::shared_ptr<const Witness> witness = nullptr;
  // add_golden_run() sets this field. Such a check has only its fixed arm, which is held to a recorded curve.
  std::shared_ptr<GoldenRun> golden = nullptr;
  // add_scenario() sets this field. Any training loop can be put through such a check.
  std::shared_ptr<const LoopScenario> scenario = nullptr;
  // add_recorded_failure() sets this field. Such a check has no arms, and replays a window of a real run.
  std::shared_ptr<RecordedRun> recorded = nullptr;
  // add_audit() sets this field. Such a check has no arms, and holds a model's operators to fp64.
  std::shared_ptr<const AuditedRun> audited = nullptr;
};

struct Case {
  Report report;
  std::deque<Check> checks;

  // The returned reference stays valid when more checks are added.
  Check& add(const std::string& name, Recipe recipe, Where where = Where::current());
};

inline Check& Case::add(const std::string& name, Recipe recipe, Where where) {
  Check& check = checks.emplace_back();
  check.name = name;
  check.recipe = recipe;
  check.where = where;
  return check;
}

}  // namespace ampguard::harness
