// A test program tells the release gate what it ran through a record in GoogleTest's XML file.
// docs/suite/results.md describes the record.
#pragma once

#include <exception>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "kernels/backend.h"

namespace ampguard::testing {

struct Environment {
  std::string libtorch;  // The version is empty in a program that does not link LibTorch.
  std::string cudnn;
  kernels::CudaEnvironment cuda;
};

std::string quoted_for_shell(const std::string& word);

// The result is `command`, such as "bazel test", between the variables and options that this program was built with.
std::string as_it_was_built(const std::string& command);

// The result is `record` as text, with the fields that every record has: its format, date, sources, build and
// environment, and a number that tells this process from a copy of its results. Bytes that are not UTF-8 are replaced.
std::string serialize_record(nlohmann::ordered_json record, const std::string& digest, const Environment& environment);

// This function reads GoogleTest's flags, and deletes the XML file of an earlier run.
void init_googletest(int& argc, char** argv);

using MessageOf = std::function<std::string(const std::exception&)>;

// This is the main() of every test program but a case. The program's record lists all of its tests, also those that a
// filter leaves out, and the message of each exception that ended one.
int run_tests(
    int argc, char** argv, const std::string& digest, const std::function<Environment()>& environment,
    const MessageOf& message_of = [](const std::exception& error) { return error.what(); });

}  // namespace ampguard::testing
