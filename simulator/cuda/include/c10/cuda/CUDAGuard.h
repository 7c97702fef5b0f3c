// This header stands in for LibTorch's of the same name, whose code only a CUDA build of LibTorch has.
#pragma once

#include <c10/core/StreamGuard.h>

namespace c10::cuda {

using CUDAStreamGuard = StreamGuard;

// NOLINTNEXTLINE(readability-identifier-naming): the name is LibTorch's
inline Stream getStreamFromPool() {
  const impl::VirtualGuardImpl cuda(kCUDA);
  return cuda.getStreamFromGlobalPool(cuda.getDevice());
}

}  // namespace c10::cuda
