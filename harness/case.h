// This header brings everything that a case file needs. docs/suite/cases.md shows how to write one.
//
//   AMPGUARD_CASE(failure) {
//     failure.report = {.url = "https://...", .symptom = "...", .cause = "..."};
//     Check& check = failure.add("what_should_hold", Recipe::kStock);
//     check.expect = ...; check.reported = ...; check.symptom = ...; check.fixed = ...;
//   }
//
// The case is named after its file, cases/<family>/<name>.cc. Each check becomes the GoogleTest tests
// <family>/<name>.<check>/cpu, /emulated, /simulated and /cuda.
//
// A file cases/<family>/<name>.<topic>.cc adds further checks to the same case, after those of the case's own file and
// in the order of the files' names:
//
//   AMPGUARD_MORE_CHECKS(failure) { Check& check = failure.add("what_else_should_hold", Recipe::kStock); ... }
#pragma once

#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/tensors.h"
#include "harness/check.h"
#include "harness/faults.h"
#include "harness/golden.h"
#include "harness/loops.h"
#include "harness/models.h"

namespace ampguard::harness {

namespace nn = torch::nn;

using testing::copies_of;
using testing::gradients_of;
using testing::Json;
using testing::load_into;
using testing::load_reference;
using testing::named;
using testing::state_of;
using testing::to_number;
using testing::to_tensor;
using testing::to_tensors;

// AMPGUARD_CASE defines these two functions, and main.cc calls them.
const char* case_file();
void describe_case(Case& failure);

// AMPGUARD_MORE_CHECKS calls this function before main() starts. The result is always true.
bool register_more_checks(const char* file, void (*add_checks)(Case&)) noexcept;

}  // namespace ampguard::harness

#define AMPGUARD_CASE(failure)                 \
  const char* case_file() { return __FILE__; } \
  void describe_case(Case& failure)  // NOLINT(bugprone-macro-parentheses): The argument names a parameter.

// NOLINTBEGIN(bugprone-macro-parentheses): The argument names a parameter.
#define AMPGUARD_MORE_CHECKS(failure)                                                                                \
  static void add_checks_of_this_file(Case& failure);                                                                \
  [[maybe_unused]] static const bool kChecksAreRegistered = register_more_checks(__FILE__, add_checks_of_this_file); \
  static void add_checks_of_this_file(Case& failure)
// NOLINTEND(bugprone-macro-parentheses)
