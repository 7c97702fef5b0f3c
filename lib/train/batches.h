#pragma once
#include "ampguard/data/batches.h"  // IWYU pragma: export
