// This header runs one arm of a check, in this process or on its ranks, and brings back what each process saw.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ampguard/testing/exception_message.h"
#include "ampguard/testing/on_backend.h"
#include "harness/check.h"

namespace ampguard::harness {

using testing::message_of;

struct ArmOutcome {
  std::vector<Run> runs;  // Each rank has one.
  // This text tells a reader what ended the arm early: the exception of each rank, or else the timeout.
  std::optional<std::string> error;
  // This is the bare message of the exception that ended the arm, from the lowest rank that threw one.
  std::optional<std::string> exception;
  kernels::Counters launches;  // These are the launches of the first rank.
  bool hung = false;
  // This text says why the job could not run, or what the simulator found. Any such trouble fails the check.
  std::string trouble;
};

ArmOutcome run_arm(const Arm& arm, testing::BackendName backend, int ranks, bool expected_to_hang);
// On ranks the arms share one job, whose trouble goes to the first that has not ended well on every rank.
std::vector<ArmOutcome> run_arms(const std::vector<Arm>& arms, testing::BackendName backend, int ranks);

}  // namespace ampguard::harness
