#pragma once

#include <ATen/core/Tensor.h>

namespace ampguard::internal {

// Uninitialised pinned memory that can also be freed after a device-side assert.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type);

}  // namespace ampguard::internal
