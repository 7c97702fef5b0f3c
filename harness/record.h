// Each check leaves one JSON object behind for the gate. docs/suite/results.md describes that record.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/judge.h"
#include "kernels/testing/records.h"

namespace ampguard::harness {

std::string make_record(const std::string& case_name, const Case& whole, const Check& check,
                        testing::BackendName backend, const Judgement& judgement);

nlohmann::ordered_json record_of(const Report& report);

// The result is the record of a check or of a scenario as text, with what its program was built from.
std::string with_its_sources(nlohmann::ordered_json record, const testing::Environment& environment);

}  // namespace ampguard::harness
