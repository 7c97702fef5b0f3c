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
#include "harness/audited.h"
#include "harness/check.h"
#include "harness/faults.h"
#include "harness/golden.h"
#include "harness/loops.h"
#include "harness/models.h"
#include "harness/recorded.h"
#include "harness/registry.h"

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

}  // namespace ampguard::harness

// The names differ for each use, because the cases that have scenarios are also compiled as one file.
// NOLINTBEGIN(bugprone-macro-parentheses): The argument names a parameter.
#define AMPGUARD_REGISTER_CHECKS(failure, number)                                           \
  static void C10_CONCATENATE(add_checks_, number)(Case & failure);                         \
  [[maybe_unused]] static const bool C10_CONCATENATE(kRegistered, number) =                 \
      ::ampguard::harness::register_checks(__FILE__, C10_CONCATENATE(add_checks_, number)); \
  static void C10_CONCATENATE(add_checks_, number)(Case & failure)
// NOLINTEND(bugprone-macro-parentheses)

#define AMPGUARD_CASE(failure) AMPGUARD_REGISTER_CHECKS(failure, __COUNTER__)
#define AMPGUARD_MORE_CHECKS(failure) AMPGUARD_REGISTER_CHECKS(failure, __COUNTER__)
