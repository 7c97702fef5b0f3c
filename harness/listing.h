// A case's row in docs/suite/case_list.md, which its program prints when it is given --row.
#pragma once

#include <string>

#include "harness/check.h"

namespace ampguard::harness {

// `name` is <family>/<name>. Throws unless the report's address is an http or https one.
std::string row_in_list(const std::string& name, const Case& failure);

}  // namespace ampguard::harness
