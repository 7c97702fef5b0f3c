// The bridge between LibTorch's devices, streams and memory and the kernels' back ends.
#pragma once

#include <c10/core/Event.h>

#include <cstddef>
#include <span>

#include "ampguard/core/internal/libtorch_private.h"
#include "kernels/backend.h"

namespace ampguard::internal {

// resolve_device() gives a CUDA device its index. It throws unless `device` is the CPU or a CUDA device that exists.
at::Device resolve_device(at::Device device);

kernels::Backend& backend_for(at::Device device);

// Tests call this to send all of the process's work on CPU tensors to another back end. Null undoes that.
void replace_cpu_backend(kernels::Backend* backend);

// The handle is a cudaStream_t.
void* cuda_handle_of(c10::Stream stream);

kernels::Context context_for(c10::Stream stream);

kernels::DType kernel_type(at::ScalarType type);

// same_order() says whether two dense tensors of the same sizes have their elements in the same order.
inline bool same_order(const at::Tensor& a, const at::Tensor& b) {
  return (a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides();
}

// The bytes are not initialised.
at::Tensor allocate_bytes(at::Device device, size_t bytes);

// upload() queues a copy on the current stream and returns without waiting. `source` may be reused at once.
void upload(const at::Tensor& destination, const void* source, size_t bytes);
// upload_together() does the same for several tables, which it lays end to end in new memory.
at::Tensor upload_together(at::Device device, std::initializer_list<std::span<const std::byte>> tables);

// record_stream() keeps LibTorch from reusing `tensor`'s memory before `stream` has done what is queued on it.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (stream.device().is_cuda()) tensor.record_stream(stream);
}

// address_for() returns a pointer that a kernel on `stream` may use, or null for an undefined tensor.
template <class T>
T* address_for(const at::Tensor& bytes, c10::Stream stream) {
  if (!bytes.defined()) return nullptr;
  record_stream(bytes, stream);
  return static_cast<T*>(bytes.data_ptr());
}

// HostCopy starts copying a tensor's values to the host, and waits only when they are asked for.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& values);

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
