#pragma once
#include "ampguard/data/loss.h"  // IWYU pragma: export
