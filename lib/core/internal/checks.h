// Errors for bad options, each naming the option and its value.
#pragma once

#include <c10/util/Exception.h>

#include "kernels/ieee.h"

// `condition` has to be written so that it is false for NaN.
#define AMPGUARD_CHECK_OPTION(condition, name, value, wanted) \
  TORCH_CHECK_VALUE(condition, "ampguard: ", name, " must be ", wanted, ", but is ", value)

namespace ampguard::internal {

inline void check_non_negative(const char* name, double value) {
  AMPGUARD_CHECK_OPTION(value >= 0 && is_finite(value), name, value, "finite and at least 0");
}

inline void check_positive(const char* name, double value) {
  AMPGUARD_CHECK_OPTION(value > 0 && is_finite(value), name, value, "finite and above 0");
}

inline void check_fraction(const char* name, double value) {
  AMPGUARD_CHECK_OPTION(value >= 0 && value < 1, name, value, "at least 0 and below 1");
}

inline void check_at_least(const char* name, int64_t value, int64_t least) {
  AMPGUARD_CHECK_OPTION(value >= least, name, value, c10::str("at least ", least));
}

}  // namespace ampguard::internal
