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
  std::string reason = {};  // for kVerified, only how a golden run was compared
  ArmRecord reported = {};
  ArmRecord fixed = {};
  Where where = {};  // the line of the case to look at
  // Of a golden run, whose `reported` is the curve that it was held to: the first step that differs, from 1.
  int64_t parts_at = 0;
};

Judgement judge(const Check& check, testing::BackendName backend);

}  // namespace ampguard::harness
