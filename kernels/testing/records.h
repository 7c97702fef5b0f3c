// What a test program tells the release gate, through GoogleTest's XML. docs/library/formats.md describes it.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "kernels/backend.h"

namespace ampguard::testing {

struct Environment {
  std::string libtorch;  // empty in a program that does not link it
  std::string cudnn;
  kernels::CudaEnvironment cuda;
};

// `record` as text, with what every record has: its format, its sources, its environment, and a number that tells this
// process from a copy of its results.
std::string sealed_record(nlohmann::ordered_json record, const std::string& digest, const Environment& environment);

// The main() of every test program but a case. Its record lists all of its tests, also those that a filter leaves out.
int run_tests(int argc, char** argv, const std::string& digest, const std::function<Environment()>& environment);

}  // namespace ampguard::testing
