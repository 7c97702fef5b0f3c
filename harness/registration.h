// This header turns a case into GoogleTest tests.
#pragma once

#include <string>

#include "harness/check.h"
#include "harness/judge.h"

namespace ampguard::harness {

// The result says what keeps the case from running, and is empty if nothing does.
std::string flaw_in(const Case& failure);

// This function passes, fails or skips the current test.
void conclude_test(const Report& report, const Judgement& judgement, testing::BackendName backend);

// The name of a case is <family>/<name>.
std::string name_of_case(const char* file);

// `failure` must outlive the tests.
void register_case(const char* file, const Case& failure);

}  // namespace ampguard::harness
