#pragma once
#include "ampguard/step/step_result.h"  // IWYU pragma: export
