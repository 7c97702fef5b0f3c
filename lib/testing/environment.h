#pragma once

#include "kernels/testing/records.h"

namespace ampguard::testing {

// The versions and GPUs that this program runs with.
Environment environment();

}  // namespace ampguard::testing
