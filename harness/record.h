// What a check leaves behind for the report: one JSON object, described in docs/library/formats.md.
#pragma once

#include <string>

#include "harness/judge.h"

namespace ampguard::harness {

std::string make_record(const std::string& case_name, const Case& whole, const Check& check,
                        testing::BackendName backend, const Judgement& judgement);

}  // namespace ampguard::harness
