// A reported failure, and the checks that reproduce it and show it fixed.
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
  std::string url;  // a private case may have a ticket's number here, or nothing
  std::string symptom;
  std::string cause;
};

enum class Recipe : uint8_t {
  kStock,     // LibTorch as it is
  kModelled,  // upstream's logic, written anew in C++; `witnessed` if a record of the real release is beside it
};

using Arm = std::function<void(Run&)>;
using Expectation = std::function<void(Expect&)>;

// How the reported arm has to fail. Failing in any other way as well turns the check red.
struct Symptom {
  // Part of the message of the exception that ends it. Empty if it must not throw.
  std::string error = {};
  // Parts of the names that violate the expectation. Each must match a violation, and each violation one of them.
  std::vector<std::string> violates = {};
  // What else the report says about the failure.
  Expectation shows = nullptr;
  // On several ranks: one of them waits for ever. The arm is then ended after a short time.
  bool hangs = false;
};

// Another way to do the scenario with the library, held to the same expectation as the fixed arm.
struct Way {
  std::string name;
  Arm arm;
  // If the library has to refuse these calls, the part of its message that names the cause.
  std::string refusal = {};
};

struct Witness;
struct GoldenRun;

struct Check {
  std::string name;
  // Runs each arm in this many processes under mpiexec, and judges every one of them. With 0, in this process.
  int ranks = 0;
  Expectation expect;
  Recipe recipe = Recipe::kStock;
  Arm reported;
  Symptom symptom;
  Arm fixed;
  // Optional. Plain LibTorch in one process, whose observations Expect::as_in_reference() compares with.
  Arm reference = nullptr;
  // On every back end but `cpu`, the fixed arm must launch all three of our kernels.
  bool takes_steps = true;
  // On `simulated` and `cuda`, the fixed arm must run cuDNN's RNN operator, and never make it repack the weights.
  bool runs_an_rnn = false;
  // The LibTorch {major, minor} from which a stock recipe no longer fails.
  std::optional<std::pair<int, int>> fixed_upstream_in = std::nullopt;
  // Why there is no fix yet. The fixed arm then has to fail, and turns the check red once it passes.
  std::string open = {};
  // For a failure that is not one expectation's.
  Where where = Where::current();
  // For a modelled check with no witness, why upstream's own code cannot be run. It follows the word "because".
  std::string no_witness = {};
  // The report's own sequence of calls where the fixed arm makes others, and other ways into the library.
  std::vector<Way> also = {};
  // For a bug that takes two devices or a stream. The check then does not apply on `cpu` and `emulated`.
  bool needs_cuda_tensors = false;
  // Set by the harness, from the record beside the case. The reported arm has to agree with it.
  std::shared_ptr<const Witness> witness = nullptr;
  // Set by add_golden_run() of golden.h. Such a check has only its fixed arm, which is held to a recorded curve.
  std::shared_ptr<GoldenRun> golden = nullptr;
};

struct Case {
  Report report;
  std::deque<Check> checks;

  // The result stays valid when more are added.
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
