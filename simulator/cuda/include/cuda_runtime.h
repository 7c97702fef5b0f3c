// This header stands in for the CUDA language, so that the host's compiler can compile cuda_backend.cu as it is. The
// kernels' threads are the emulator's fibers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/emulator/emulator.h"
#include "simulator/cuda/runtime.h"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier,google-explicit-constructor): as in CUDA

#define __host__
#define __device__
#define __global__ inline
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
// A static variable serves as shared memory, because the emulator runs one block at a time.
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() ampguard::kernels::emulator::barrier(__LINE__)
#define __shfl_down_sync(mask, value, distance) ampguard::kernels::emulator::shuffle_down_value(value, distance)
#define atomicAdd(total, term) (*(total) += (term))
#define threadIdx dim3(ampguard::kernels::emulator::thread_index())
#define blockIdx dim3(ampguard::kernels::emulator::block_index())

struct dim3 {
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

// Like CUDA's uint4, this type is used to read and write memory of other types.
struct __attribute__((aligned(16), may_alias)) uint4 {
  uint32_t x, y, z, w;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument), const Argument& argument) {
  return ampguard::simulator::launch(config->stream, argument, [grid = *config, kernel, argument] {
    ampguard::kernels::emulator::run_grid("on the simulator", grid.gridDim.x, static_cast<int>(grid.blockDim.x),
                                          sizeof(argument), [&] { kernel(argument); });
  });
}

// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier,google-explicit-constructor)
