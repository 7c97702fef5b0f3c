// Turns a case into GoogleTest tests.
#pragma once

#include <string>

#include "harness/check.h"
#include "harness/judge.h"

namespace ampguard::harness {

// Empty if the case is complete enough to run.
std::string flaw_in(const Case& failure);

// Passes, fails or skips the current test.
void conclude_test(const Report& report, const Judgement& judgement, testing::BackendName backend);

// <family>/<name>
std::string name_of_case(const char* file);

// `failure` must outlive the tests.
void register_case(const char* file, const Case& failure);

}  // namespace ampguard::harness
