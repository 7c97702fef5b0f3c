// This is the CUDA side of gpu/device.h. It needs the CUDA language: nvcc's, or the stand-in of simulator/cuda.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/gpu/packet.h"

#define AMPGUARD_KERNEL(threads) __global__ void __launch_bounds__(threads)
// A kernel that runs as a single block has no others to make room for, so ptxas need not spill registers.
#define AMPGUARD_ONE_BLOCK_KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
#define AMPGUARD_DEVICE __device__ __forceinline__
#define AMPGUARD_DEVICE_NAMESPACE on_cuda

namespace ampguard::kernels::device {
inline namespace on_cuda {

AMPGUARD_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
AMPGUARD_DEVICE int64_t block_index() { return blockIdx.x; }
AMPGUARD_DEVICE void sync_block() { __syncthreads(); }

template <class T>
AMPGUARD_DEVICE T shuffle_down(T value, int distance) {
  return __shfl_down_sync(0xFFFFFFFFU, value, distance);
}

AMPGUARD_DEVICE void atomic_add(uint64_t* total, uint64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(total), term);  // NOLINT(google-runtime-int): CUDA's type
}

template <class T>
AMPGUARD_DEVICE T& shared() {
  // The object is declared as bytes, because a __shared__ variable may not have a constructor that does anything.
  __shared__ __align__(16) unsigned char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

// A packet goes through uint4, which the compiler moves in one instruction. It would split an aligned struct.
template <class T>
__host__ __device__ __forceinline__ Packet<T> load_packet(const T* from) {
  const uint4 raw = *reinterpret_cast<const uint4*>(from);
  Packet<T> packet;
  memcpy(&packet, &raw, sizeof(raw));
  return packet;
}

template <class T>
__host__ __device__ __forceinline__ void store_packet(T* to, const Packet<T>& packet) {
  uint4 raw;
  memcpy(&raw, &packet, sizeof(raw));
  *reinterpret_cast<uint4*>(to) = raw;
}

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  // The error has to be cleared, or LibTorch's next check would report it as its own.
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string("ampguard: CUDA failed in ") + call + ": " + cudaGetErrorString(status));
}

// cudaLaunchKernelEx returns this launch's own status; after <<<>>> it could not be told from an older error.
template <class Argument>
void launch(const char* name, void (*kernel)(Argument), int64_t blocks, int threads, void* stream, Argument argument) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, argument), name);
}

inline void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return memory;
}

inline void release(void* memory) { check(cudaFree(memory), "cudaFree"); }

inline void copy_and_wait(void* to, const void* from, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "cudaStreamSynchronize");
}

inline uint64_t capture_on(void* stream) {
  // The default stream cannot be captured, and asking about it is an error while some other streams are.
  if (stream == nullptr) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): CUDA's type
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

// An executable graph inherits the user objects of the graph that it was made from.
inline void give_to_capture(const std::shared_ptr<void>& token, void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph),
        "cudaStreamGetCaptureInfo");
  using Token = std::shared_ptr<void>;
  const cudaHostFn_t let_go = [](void* held) { delete static_cast<Token*>(held); };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Token(token), let_go, 1, cudaUserObjectNoDestructorSync),
        "cudaUserObjectCreate");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
}

inline void beside_capture(const std::function<void()>& work) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
  const std::unique_ptr<cudaStreamCaptureMode, decltype(&cudaThreadExchangeStreamCaptureMode)> put_back(
      &mode, cudaThreadExchangeStreamCaptureMode);
  work();
}

}  // namespace on_cuda
}  // namespace ampguard::kernels::device
