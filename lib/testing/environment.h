#pragma once

#include "kernels/testing/records.h"

namespace ampguard::testing {

// The result names the versions and GPUs that this program runs with.
Environment environment();

}  // namespace ampguard::testing
