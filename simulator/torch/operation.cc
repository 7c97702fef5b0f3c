#include "simulator/torch/operation.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>

#include "simulator/core/arena.h"
#include "simulator/torch/devices.h"

namespace ampguard::simulator {
namespace {

at::SparseTensorImpl& sparse_parts(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

void shape_like(const at::Tensor& tensor, const at::Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
}

at::Tensor dense_like(const at::Tensor& model, c10::Storage storage) {
  const c10::DispatchKeySet key(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, model.dtype());
  shape_like(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

void fill_sparse_like(const at::Tensor& tensor, const at::Tensor& model, const at::Tensor& indices,
                      const at::Tensor& values) {
  const at::SparseTensorImpl& parts = sparse_parts(model);
  sparse_parts(tensor).raw_resize_(parts.sparse_dim(), parts.dense_dim(), model.sizes());
  sparse_parts(tensor).set_indices_and_values_unsafe(indices, values);
  sparse_parts(tensor).set_coalesced(parts.coalesced());
}

at::Tensor sparse_like(const at::Tensor& model, const at::Tensor& indices, const at::Tensor& values) {
  const c10::DispatchKeySet key(values.is_cuda() ? c10::DispatchKey::SparseCUDA : c10::DispatchKey::SparseCPU);
  at::Tensor tensor = at::detail::make_tensor<at::SparseTensorImpl>(key, model.dtype());
  fill_sparse_like(tensor, model, indices, values);
  return tensor;
}

}  // namespace

Operation::Operation(const char* name, c10::Device device)
    : on_device_(device), work_(queue(current_stream(current_device()), name)) {}

c10::Storage Operation::twin_of(const c10::Storage& storage) {
  for (const auto& [original, twin] : storages_) {
    if (original.is_alias_of(storage)) return twin;
  }
  c10::DataPtr bytes(behind(storage.data()), c10::kCPU);
  c10::Storage twin({}, storage.nbytes(), std::move(bytes), c10::GetCPUAllocator(), storage.resizable());
  return storages_.emplace_back(storage, std::move(twin)).second;
}

at::Tensor Operation::twin_of(const at::Tensor& tensor, Use use) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda() && !(tensor.has_storage() && is_in_arena(tensor.storage().data()))) return tensor;
  at::Tensor twin;
  if (tensor.is_sparse()) {
    const at::SparseTensorImpl& parts = sparse_parts(tensor);
    twin = sparse_like(tensor, twin_of(parts.indices(), use), twin_of(parts.values(), use));
  } else {
    if (tensor.numel() > 0) touch(work_, tensor.storage().data(), use);
    twin = dense_like(tensor, twin_of(tensor.storage()));
  }
  // Kernels tell an operand that is also the output by its identity.
  auto known = std::ranges::find_if(tensors_, [&](const Twin& each) { return each.original.is_same(tensor); });
  if (known == tensors_.end()) known = tensors_.insert(known, {.original = tensor, .twin = twin});
  known->written |= use == Use::kWrite;
  return known->twin;
}

c10::DataPtr Operation::copy_to_device(const c10::Storage& storage) const {
  c10::DataPtr memory = device_allocator().allocate(storage.nbytes());
  if (storage.nbytes() > 0) std::memcpy(touch(work_, memory.get(), Use::kWrite), storage.data(), storage.nbytes());
  return memory;
}

c10::Storage Operation::deliver(const c10::Storage& storage) {
  for (const auto& [original, twin] : storages_) {
    if (twin.is_alias_of(storage)) return original;
  }
  c10::Storage copy({}, storage.nbytes(), copy_to_device(storage), &device_allocator(), /*resizable=*/true);
  return storages_.emplace_back(std::move(copy), storage).first;
}

at::Tensor Operation::deliver(const at::Tensor& result) {
  if (!result.defined()) return result;
  for (const Twin& each : tensors_) {
    if (each.twin.is_same(result)) return each.original;
  }
  if (!result.is_sparse()) return dense_like(result, deliver(result.storage()));
  return sparse_like(result, deliver(sparse_parts(result).indices()), deliver(sparse_parts(result).values()));
}

void Operation::write_back() {
  for (const auto& [original, twin] : storages_) {
    if (twin.data() == behind(original.data())) continue;
    original.set_data_ptr_noswap(copy_to_device(twin));
    original.set_nbytes(twin.nbytes());
  }
  for (const auto& [original, twin, written] : tensors_) {
    if (!written) continue;
    if (twin.is_sparse()) {
      fill_sparse_like(original, twin, deliver(sparse_parts(twin).indices()), deliver(sparse_parts(twin).values()));
      continue;
    }
    // The storage is set only if it has changed, because a detached tensor refuses even the same values.
    const c10::Storage storage = deliver(twin.storage());
    if (!storage.is_alias_of(original.storage())) original.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    if (twin.sizes() != original.sizes() || twin.strides() != original.strides() ||
        twin.storage_offset() != original.storage_offset()) {
      shape_like(original, twin);
    }
  }
}

void Operation::replay_with(std::function<void()> again) const {
  // `results` lists the twins that do not lie over the device's own bytes.
  std::vector<std::pair<void*, c10::Storage>> results;
  for (const auto& [original, twin] : storages_) {
    if (twin.data() != behind(original.data())) results.emplace_back(behind(original.data()), twin);
  }
  simulator::replay_with([again = std::move(again), results](const Work& /*work*/) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    again();
    for (const auto& [place, twin] : results) {
      if (twin.nbytes() > 0) std::memcpy(place, twin.data(), twin.nbytes());
    }
  });
}

void Operation::make_host_wait() const { simulator::make_host_wait(end_of(work_.stream), work_.name); }

}  // namespace ampguard::simulator
