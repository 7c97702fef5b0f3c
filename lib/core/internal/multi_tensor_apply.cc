#include "ampguard/core/internal/multi_tensor_apply.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

using kernels::ApplyKind;

std::optional<kernels::Layout> layout_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return kernels::Layout{};
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
  };
  std::vector<Axis> axes;  // from the innermost
  for (int64_t axis = tensor.dim(); axis-- > 0;) {
    if (tensor.size(axis) == 1) continue;
    if (axes.empty() || tensor.stride(axis) != axes.back().size * axes.back().stride)
      axes.push_back({.stride = tensor.stride(axis)});
    axes.back().size *= tensor.size(axis);
  }
  if (axes.size() > 3) return std::nullopt;
  axes.resize(3);
  return kernels::Layout{.inner_size = axes[0].size,
                         .middle_size = axes[1].size,
                         .inner_stride = axes[0].stride,
                         .middle_stride = axes[1].stride,
                         .outer_stride = axes[2].stride};
}

bool types_fit(ApplyKind kind, at::ScalarType to, at::ScalarType from) {
  if (kind == ApplyKind::kCopyBytes) return to == from;
  return to == wide_type(from) && (to == at::kFloat || to == at::kDouble);
}

}  // namespace

bool MultiTensorApply::reaches(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || kernels::cuda_backend() == nullptr || tensor.layout() != at::kStrided ||
      tensor.is_quantized() || tensor.is_nested() || tensor.is_conj() || tensor.is_neg()) {
    return false;
  }
  const auto [entry, is_new] = devices_.try_emplace(tensor.device().index());
  if (is_new) entry->second.is_captured = capture_on(tensor.device()) != 0;
  return !entry->second.is_captured && (!held_factor_.defined() || held_factor_.device() == tensor.device());
}

bool MultiTensorApply::try_to_move(ApplyKind kind, const at::Tensor& to, const at::Tensor& from, int64_t skipped) {
  if (!reaches(to) || !reaches(from) || to.device() != from.device()) return false;
  if (kind != ApplyKind::kCopyBytes && to.is_complex() && from.is_complex())
    return try_to_move(kind, at::view_as_real(to.detach()), at::view_as_real(from.detach()), 2 * skipped);
  const bool are_alike =
      skipped == 0 && to.sizes() == from.sizes() && to.is_non_overlapping_and_dense() && same_order(to, from);
  const std::optional<kernels::Layout> to_layout = are_alike ? kernels::Layout{} : layout_of(to);
  std::optional<kernels::Layout> from_layout = are_alike ? kernels::Layout{} : layout_of(from);
  if (!to_layout || !from_layout || !types_fit(kind, to.scalar_type(), from.scalar_type()) ||
      at::has_internal_overlap(to) == at::MemOverlap::Yes) {
    return false;
  }
  from_layout->skipped = skipped;
  const bool is_widened = to.scalar_type() != from.scalar_type();
  // In this order, because a tensor that shares its memory lazily gets its own when it is written.
  void* const target = to.mutable_data_ptr();
  devices_.at(to.device().index())
      .moves.push_back({.from = from.const_data_ptr(),
                        .to = target,
                        .size = std::clamp<int64_t>(from.numel() - skipped, 0, to.numel()),
                        .kind = kind,
                        .from_type = kernel_type(is_widened ? from.scalar_type() : at::kFloat),
                        .element_bytes = to.element_size(),
                        .from_layout = *from_layout,
                        .to_layout = *to_layout});
  in_use_.insert(in_use_.end(), {to, from});
  return true;
}

bool MultiTensorApply::try_to_copy(const at::Tensor& to, const at::Tensor& from) {
  return reaches(to) && reaches(from) && to.sizes() == from.sizes() && try_to_move(ApplyKind::kCopyBytes, to, from);
}

at::Tensor MultiTensorApply::clone(const at::Tensor& from) {
  if (!reaches(from)) return from.detach().clone();
  const at::Tensor copy = at::empty_like(from.detach());
  return try_to_copy(copy, from) ? copy : copy.copy_(from.detach());
}

at::Tensor MultiTensorApply::product(const at::Tensor& from) {
  if (reaches(from)) {
    at::Tensor result = at::empty_like(from.detach(), wide_type(from.scalar_type()));
    if (try_to_move(ApplyKind::kMultiply, result, from)) return result;
  }
  return held_factor_.defined() ? widened(from.detach()).mul(held_factor_) : widened(from.detach()).mul(factor_);
}

void MultiTensorApply::multiply(const at::Tensor& tensor) {
  if (try_to_move(ApplyKind::kMultiply, tensor, tensor)) {
    bump_version(tensor);
  } else {
    held_factor_.defined() ? tensor.mul_(held_factor_) : tensor.mul_(factor_);
  }
}

at::Tensor MultiTensorApply::add(const at::Tensor& sum, const at::Tensor& from) {
  if (sum.sizes() == from.sizes() && try_to_move(ApplyKind::kAdd, sum, from)) return sum;
  const at::Tensor addend = from.is_sparse() ? widened(from.detach()) : from.detach();
  return sum.add_(addend, factor_);
}

void MultiTensorApply::launch() {
  for (const auto& [index, queued] : std::exchange(devices_, {})) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(queued.moves);
    if (chunks.empty()) continue;
    const at::Device device(at::kCUDA, index);
    const c10::DeviceGuard on_device(device);
    const at::Tensor tables =
        upload_together(device, {std::as_bytes(std::span(queued.moves)), std::as_bytes(std::span(chunks))});
    const auto* start = static_cast<const kernels::ApplyOp*>(tables.const_data_ptr());
    backend_for(device).apply(
        {.ops = start,
         .chunks = reinterpret_cast<const kernels::Chunk*>(start + queued.moves.size()),
         .op_count = static_cast<int32_t>(queued.moves.size()),
         .chunk_count = static_cast<int32_t>(chunks.size()),
         .factor = factor_,
         .device_factor = held_factor_.defined() ? held_factor_.const_data_ptr<float>() : nullptr},
        context_for(current_stream(device)));
  }
  in_use_.clear();
}

}  // namespace ampguard::internal
