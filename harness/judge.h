// The judge runs the arms of a check on one back end, and says how the check ended.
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
  std::string reason = {};  // For kVerified, the reason only says what a golden run or an audit has compared.
  ArmRecord reported = {};
  ArmRecord fixed = {};
  Where where = {};  // A reader should look at this line of the case.
  // This is the message of the exception that ended the fixed arm, one of its other ways, the reference arm or a golden
  // run. A refusal that a way expects does not count.
  std::string exception = {};
  // A golden run first differs at this step, counted from 1, from the curve in `reported`.
  int64_t parts_at = 0;
};

Judgement judge(const Check& check, testing::BackendName backend);

}  // namespace ampguard::harness
