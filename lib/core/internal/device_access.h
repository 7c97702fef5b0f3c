// Where LibTorch's devices, streams and memory meet the kernels' back ends.
#pragma once

#include <cstddef>
#include <span>

#include "ampguard/core/internal/libtorch_private.h"
#include "kernels/backend.h"

namespace ampguard::internal {

// `device` as tensors on it spell it. Throws unless it is the CPU or a CUDA device that exists.
at::Device resolve_device(at::Device device);

kernels::Backend& backend_for(at::Device device);

// Sends the work on CPU tensors to another back end, for the whole process; null undoes it. For tests.
void replace_cpu_backend(kernels::Backend* backend);

// Its cudaStream_t.
void* cuda_handle_of(c10::Stream stream);

kernels::Context context_for(c10::Stream stream);

kernels::DType kernel_type(at::ScalarType type);

// Whether two dense tensors of the same sizes have their elements in the same order.
inline bool same_order(const at::Tensor& a, const at::Tensor& b) {
  return (a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides();
}

// Uninitialised bytes.
at::Tensor allocate_bytes(at::Device device, size_t bytes);

// Queues a copy on the current stream and returns without waiting. `source` may be reused at once.
void upload(const at::Tensor& destination, const void* source, size_t bytes);
// The same for several tables, end to end in new memory.
at::Tensor upload_together(at::Device device, std::initializer_list<std::span<const std::byte>> tables);

// Keeps LibTorch from handing `tensor`'s memory out again before `stream` has done what is queued on it.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (stream.device().is_cuda()) tensor.record_stream(stream);
}

// For a kernel on `stream`. Null for an undefined tensor.
template <class T>
T* address_for(const at::Tensor& bytes, c10::Stream stream) {
  if (!bytes.defined()) return nullptr;
  record_stream(bytes, stream);
  return static_cast<T*>(bytes.data_ptr());
}

}  // namespace ampguard::internal

#include <ATen/core/Tensor.h>

namespace ampguard::internal {

// Uninitialised pinned memory that can also be freed after a device-side assert.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type);

}  // namespace ampguard::internal

// A tensor's values on their way to the host, which need not wait for them.

#include <c10/core/Event.h>

namespace ampguard::internal {

class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& values) : on_host_(values) {
    if (!values.is_cuda()) return;
    on_host_ = empty_pinned(values.sizes(), values.scalar_type());
    on_host_.copy_(values, /*non_blocking=*/true);
    arrival_.emplace(at::kCUDA).record(current_stream(values.device()));
  }

  bool has_arrived() const { return !arrival_ || arrival_->query(); }
  const at::Tensor& wait() const {
    if (arrival_ && !arrival_->query()) arrival_->synchronize();
    return on_host_;
  }

 private:
  at::Tensor on_host_;
  std::optional<c10::Event> arrival_;
};

}  // namespace ampguard::internal
