#include "ampguard/step/internal/transaction.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "ampguard/base/internal/device.h"
#include "kernels/tables.h"

namespace ampguard::internal {

kernels::DType kernel_type(at::ScalarType type) {
  if (type == at::kHalf) return kernels::DType::kFloat16;
  if (type == at::kBFloat16) return kernels::DType::kBFloat16;
  TORCH_INTERNAL_ASSERT(type == at::kFloat, "no kernel for ", type);
  return kernels::DType::kFloat32;
}

void Transaction::Mirror::sync(at::Device device, const void* data, size_t size) {
  const bool fits = bytes.defined() && bytes.device() == device && sent.size() == size;
  if (fits && (size == 0 || std::memcmp(sent.data(), data, size) == 0)) return;
  if (!fits) bytes = allocate_bytes(device, size);
  upload(bytes, data, size);
  sent.assign(static_cast<const char*>(data), static_cast<const char*>(data) + size);
}

void Transaction::sync_tables(at::Device device) {
  tensor_table_.sync(device, tensors.data(), std::span(tensors).size_bytes());
  group_table_.sync(device, groups.data(), std::span(groups).size_bytes());
  if (device_ == device && std::ranges::equal(sizes_, tensors, {}, {}, &kernels::TensorSlot::size)) return;

  device_.reset();  // so that an allocation that fails below is tried again
  const std::vector<kernels::Chunk> chunks = kernels::make_chunks(tensors);
  chunk_count_ = static_cast<int32_t>(chunks.size());
  chunk_table_ = allocate_bytes(device, std::span(chunks).size_bytes());
  upload(chunk_table_, chunks.data(), std::span(chunks).size_bytes());
  partials_ = allocate_bytes(device, chunks.size() * sizeof(kernels::Partial));
  coefficients_ = allocate_bytes(device, tensors.size() * sizeof(kernels::Coefficients));
  sizes_.clear();
  for (const kernels::TensorSlot& tensor : tensors) sizes_.push_back(tensor.size);
  device_ = device;
}

SharedVerdict Transaction::run(const Scaling& scaling, const std::optional<Update>& update) {
  const c10::DeviceGuard on_device(scaling.device);
  kernels::Backend& backend = backend_for(scaling.device);
  const c10::Stream stream = current_stream(scaling.device);
  const auto use = [&](const at::Tensor& table) {
    keep_for_stream(table, stream);
    return table.data_ptr();
  };

  sync_tables(scaling.device);
  auto verdict = std::make_shared<const VerdictCell>(scaling.device, names, scaling.max_overflows_at_floor);
  kernels::Step step{
      .tensors = static_cast<const kernels::TensorSlot*>(use(tensor_table_.bytes)),
      .chunks = static_cast<const kernels::Chunk*>(use(chunk_table_)),
      .groups = static_cast<const kernels::GroupRule*>(use(group_table_.bytes)),
      .tensor_count = static_cast<int32_t>(tensors.size()),
      .chunk_count = chunk_count_,
      .partials = static_cast<kernels::Partial*>(use(partials_)),
      .coefficients = static_cast<kernels::Coefficients*>(use(coefficients_)),
      .verdict = verdict->address(stream),
      .scale = &scaling.scale->address(stream)->next,
      .pending = scaling.pending ? &scaling.pending->address(stream)->next : nullptr,
      .earlier = scaling.earlier ? scaling.earlier->address(stream) : nullptr,
      .policy = scaling.policy,
      .divisor = scaling.divisor,
      .already_unscaled = scaling.already_unscaled,
      .has_gradient = std::ranges::any_of(tensors, [](const auto& tensor) { return tensor.gradient != nullptr; }),
      .keeps_squares = scaling.keeps_squares,
  };
  if (update) {
    step.progress = static_cast<kernels::Progress*>(use(update->progress));
    step.max_norm = update->max_norm;
    step.max_value = static_cast<float>(update->max_value);
    step.average_take = static_cast<float>(update->average_take);
  }

  const kernels::Context context = context_for(stream);
  backend.measure(step, context);
  at::Tensor shares;
  if (update && update->share) {
    const at::Tensor mine = allocate_bytes(scaling.device, sizeof(kernels::Verdict));
    kernels::Step alone = step;
    alone.progress = nullptr;
    alone.verdict = static_cast<kernels::Verdict*>(use(mine));
    backend.decide(alone, context);
    shares = update->share(mine);
    step.shares = static_cast<const kernels::Verdict*>(use(shares));
    step.share_count = static_cast<int64_t>(shares.nbytes() / sizeof(kernels::Verdict));
  }
  backend.decide(step, context);
  if (update) backend.commit(step, context);
  return verdict;
}

}  // namespace ampguard::internal
