#pragma once
#include "ampguard/base/types.h"  // IWYU pragma: export
