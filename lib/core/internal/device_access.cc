#include "ampguard/core/internal/device_access.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/cuda.h>

#include <atomic>
#include <cstring>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

std::atomic<kernels::Backend*> cpu_replacement = nullptr;

// LibTorch records an event when it frees pinned memory that a copy has used. After a device-side assert, recording
// throws, which in a tensor's destructor would end the process. This memory's deleter only warns. The assert is not
// lost, because every later call reports it too.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type) {
  at::Tensor pinned = at::empty(sizes, at::dtype(type).pinned_memory(true));
  c10::DataPtr& memory = pinned.storage().mutable_data_ptr();
  static const c10::DeleterFnPtr libtorchs = memory.get_deleter();
  const c10::DeleterFnPtr ours = [](void* block) { or_warn([block] { libtorchs(block); }); };
  std::ignore = memory.compare_exchange_deleter(libtorchs, ours);
  return pinned;
}

}  // namespace

at::Device resolve_device(at::Device device) {
  if (device.is_cpu()) return at::kCPU;
  TORCH_CHECK_VALUE(device.is_cuda(), "ampguard: device must be the CPU or a CUDA device, but is ", device);
  const auto count = torch::cuda::device_count();
  TORCH_CHECK_VALUE(count > 0 && device.index() < static_cast<at::DeviceIndex>(count), "ampguard: device ", device,
                    " does not exist; LibTorch sees ", +count, " CUDA devices");
  return device.has_index() ? device : current_cuda_device();
}

kernels::Backend& backend_for(at::Device device) {
  if (device.is_cpu()) {
    kernels::Backend* const replacement = cpu_replacement;
    return replacement != nullptr ? *replacement : kernels::cpu_backend();
  }
  kernels::Backend* const backend = kernels::cuda_backend();
  TORCH_CHECK(backend != nullptr, "ampguard: cannot work on ", device, ": ", kernels::cuda_obstacle());
  return *backend;
}

void replace_cpu_backend(kernels::Backend* backend) { cpu_replacement = backend; }

kernels::Context context_for(c10::Stream stream) {
  if (stream.device().is_cuda()) return {.stream = cuda_handle_of(stream)};
  return {.on_each_thread = on_each_libtorch_thread};
}

kernels::DType kernel_type(at::ScalarType type) {
  if (type == at::kHalf) return kernels::DType::kFloat16;
  if (type == at::kBFloat16) return kernels::DType::kBFloat16;
  TORCH_INTERNAL_ASSERT(type == at::kFloat, "no kernel for ", type);
  return kernels::DType::kFloat32;
}

at::Tensor allocate_bytes(at::Device device, size_t bytes) {
  const auto size = static_cast<int64_t>(bytes);
  // cudaMalloc and cudaFree would wait for the device; LibTorch's cache does not.
  if (device.is_cuda()) return at::empty({size}, at::device(device).dtype(at::kByte));
  kernels::Backend& backend = backend_for(device);
  return at::from_blob(
      backend.allocate(bytes), {size}, [&backend](void* memory) { backend.release(memory); }, at::kByte);
}

void upload(const at::Tensor& destination, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if (destination.is_cpu()) {
    std::memcpy(destination.data_ptr(), source, bytes);
    return;
  }
  // A copy from pageable memory may wait for the stream. LibTorch keeps a pinned block until its copy is done.
  const at::Tensor staging = empty_pinned(destination.sizes(), destination.scalar_type());
  std::memcpy(staging.data_ptr(), source, bytes);
  destination.copy_(staging, /*non_blocking=*/true);
}

at::Tensor upload_together(at::Device device, std::initializer_list<std::span<const std::byte>> tables) {
  std::vector<std::byte> all;
  for (const std::span<const std::byte> table : tables) all.insert(all.end(), table.begin(), table.end());
  at::Tensor bytes = allocate_bytes(device, all.size());
  upload(bytes, all.data(), all.size());
  return bytes;
}

HostCopy::HostCopy(const at::Tensor& values) : on_host_(values) {
  if (!values.is_cuda()) return;
  on_host_ = empty_pinned(values.sizes(), values.scalar_type());
  on_host_.copy_(values, /*non_blocking=*/true);
  arrival_.emplace(at::kCUDA).record(current_stream(values.device()));
}

}  // namespace ampguard::internal
