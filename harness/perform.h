// Runs one arm of a check, here or on its ranks, and brings back what each process saw.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ampguard/testing/on_backend.h"
#include "harness/check.h"

namespace ampguard::harness {

struct Performance {
  std::vector<Run> runs;             // one a rank
  std::optional<std::string> error;  // what ended it early
  kernels::Counters launches;        // of the first rank
  bool hung = false;
  std::string fault;  // of the launch, or what the simulator found
};

Performance perform(const Arm& arm, testing::BackendName backend, int ranks, bool expected_to_hang);

std::string message_of(const std::exception& error);

}  // namespace ampguard::harness
