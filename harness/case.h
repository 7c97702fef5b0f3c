// Everything that a case file needs. docs/suite/cases.md shows how to write one.
//
//   AMPGUARD_CASE(failure) {
//     failure.report = {.url = "https://...", .symptom = "...", .cause = "..."};
//     Check& check = failure.add("what_should_hold", Recipe::kStock);
//     check.expect = ...; check.reported = ...; check.symptom = ...; check.fixed = ...;
//   }
//
// The case is named after its file, cases/<family>/<name>.cc. Each check becomes the GoogleTest tests
// <family>/<name>.<check>/cpu, /emulated, /simulated and /cuda.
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

// AMPGUARD_CASE defines these two, and main.cc calls them.
const char* case_file();
void describe_case(Case& failure);

}  // namespace ampguard::harness

#define AMPGUARD_CASE(failure)                 \
  const char* case_file() { return __FILE__; } \
  void describe_case(Case& failure)  // NOLINT(bugprone-macro-parentheses): it is a parameter's name
