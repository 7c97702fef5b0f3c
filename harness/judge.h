// Runs both arms of a check on one back end, and says how it ended.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/testing/on_backend.h"
#include "harness/check.h"

namespace ampguard::harness {

enum class Status : uint8_t { kVerified, kFixedUpstream, kRegressed, kNotReproduced, kOpen, kNotRun, kDoesNotApply };

std::string to_string(Status status);

struct ArmRecord {
  std::vector<StepRecord> steps;
  kernels::Counters launches;
  std::optional<std::string> error;
  std::vector<Violation> violations;
};

struct Judgement {
  Status status = Status::kNotRun;
  std::string reason = {};  // for anything but kVerified
  ArmRecord reported = {};
  ArmRecord fixed = {};
  Where where = {};  // the line of the case to look at
};

Judgement judge(const Check& check, testing::BackendName backend);

}  // namespace ampguard::harness
