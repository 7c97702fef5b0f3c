// This header stands in for LibTorch's of the same name, whose code only a CUDA build of LibTorch has.
#pragma once

#include <c10/core/Stream.h>

#include "simulator/cuda/runtime.h"

namespace c10::cuda {

class CUDAStream {
 public:
  explicit CUDAStream(Stream stream) : stream_(stream) {}
  cudaStream_t stream() const {
    return ampguard::simulator::handle_of({stream_.device_index(), static_cast<int>(stream_.id())});
  }

 private:
  Stream stream_;
};

}  // namespace c10::cuda
