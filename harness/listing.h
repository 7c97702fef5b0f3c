// A case's program prints its row of docs/suite/case_list.md when it is given --row.
#pragma once

#include <string>

#include "harness/check.h"

namespace ampguard::harness {

// `name` is <family>/<name>. The function throws unless the report has an http or https address.
std::string row_in_list(const std::string& name, const Case& failure);

}  // namespace ampguard::harness
