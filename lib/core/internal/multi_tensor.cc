#include "ampguard/core/internal/multi_tensor.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

using kernels::ApplyKind;
using kernels::ReductionKind;

std::optional<kernels::Layout> layout_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return kernels::Layout{};
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
  };
  std::vector<Axis> axes;  // The innermost axis comes first.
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

at::Tensor as_words(const at::Tensor& tensor) {
  at::Tensor words = tensor.layout() == at::kStrided ? tensor : tensor.detach().to_dense();
  if (words.is_complex()) words = at::view_as_real(words.detach().resolve_conj());
  return words.is_non_overlapping_and_dense() && !words.is_neg() ? words : words.detach().resolve_neg().contiguous();
}

uint64_t exponent_of(at::ScalarType type) {
  if (type == at::kDouble) return 0x7FF0000000000000;
  if (type == at::kFloat) return 0x7F800000;
  return type == at::kHalf ? 0x7C00 : 0x7F80;
}

Tensors views_into(const at::Tensor& flat, const Tensors& tensors) {
  Tensors views;
  for (int64_t offset = 0; const at::Tensor& tensor : tensors) {
    views.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
  return views;
}

// `use` is called with matching views of the matrix `rows` and of `flat`. They cover `flat` and none of the padding.
void for_matching_views(const at::Tensor& rows, const at::Tensor& flat,
                        const std::function<void(at::Tensor of_rows, const at::Tensor& of_flat)>& use) {
  if (flat.numel() == 0) return;
  const int64_t length = rows.size(1);
  const int64_t full_rows = flat.numel() / length;
  const int64_t rest = flat.numel() % length;
  if (full_rows > 0) use(rows.narrow(0, 0, full_rows), flat.narrow(0, 0, full_rows * length).view({full_rows, length}));
  if (rest > 0) use(rows[full_rows].narrow(0, 0, rest), flat.narrow(0, full_rows * length, rest));
}

}  // namespace

bool MultiTensorApply::kernel_supports(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || kernels::cuda_backend() == nullptr || tensor.layout() != at::kStrided ||
      tensor.is_quantized() || tensor.is_nested() || tensor.is_conj() || tensor.is_neg()) {
    return false;
  }
  const auto [entry, is_new] = queues_.try_emplace(tensor.device().index());
  if (is_new) entry->second.is_captured = capture_on(tensor.device()) != 0;
  return !entry->second.is_captured && (!device_factor_.defined() || device_factor_.device() == tensor.device());
}

bool MultiTensorApply::enqueue(ApplyKind kind, const at::Tensor& to, const at::Tensor& from, int64_t skipped) {
  if (!kernel_supports(to) || !kernel_supports(from) || to.device() != from.device()) return false;
  if (kind != ApplyKind::kCopyBytes && to.is_complex() && from.is_complex())
    return enqueue(kind, at::view_as_real(to.detach()), at::view_as_real(from.detach()), 2 * skipped);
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
  // The target's address is taken first, because a copy-on-write tensor gets new memory when it is written.
  void* const target = to.mutable_data_ptr();
  queues_.at(to.device().index())
      .ops.push_back({.from = from.const_data_ptr(),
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

void MultiTensorApply::copy(const at::Tensor& to, const at::Tensor& from) {
  const bool are_alike = kernel_supports(to) && kernel_supports(from) && to.sizes() == from.sizes();
  if (!are_alike || !enqueue(ApplyKind::kCopyBytes, to, from)) overwrite_buffer(to, from);
}

at::Tensor MultiTensorApply::clone(const at::Tensor& from) {
  if (!kernel_supports(from)) return from.detach().clone();
  at::Tensor result = at::empty_like(from.detach());
  copy(result, from);
  return result;
}

at::Tensor MultiTensorApply::product(const at::Tensor& from) {
  if (kernel_supports(from)) {
    at::Tensor result = at::empty_like(from.detach(), wide_type(from.scalar_type()));
    if (enqueue(ApplyKind::kMultiply, result, from)) return result;
  }
  return device_factor_.defined() ? widened(from.detach()).mul(device_factor_) : widened(from.detach()).mul(factor_);
}

void MultiTensorApply::multiply(const at::Tensor& tensor) {
  if (enqueue(ApplyKind::kMultiply, tensor, tensor)) {
    bump_version(tensor);
  } else {
    device_factor_.defined() ? tensor.mul_(device_factor_) : tensor.mul_(factor_);
  }
}

at::Tensor MultiTensorApply::add(const at::Tensor& sum, const at::Tensor& from) {
  if (sum.sizes() == from.sizes() && enqueue(ApplyKind::kAdd, sum, from)) return sum;
  const at::Tensor addend = from.is_sparse() ? widened(from.detach()) : from.detach();
  return sum.add_(addend, factor_);
}

void MultiTensorApply::write_rows(ApplyKind kind, const at::Tensor& rows, const at::Tensor& from, int64_t skipped) {
  if (enqueue(kind, rows, from, skipped)) return;
  // A sparse tensor is widened first, because making it dense adds up its repeated rows.
  const at::Tensor flat = (from.is_sparse() ? widened(from).to_dense() : from).detach().reshape(-1);
  for_matching_views(rows, flat.slice(0, skipped, skipped + rows.numel()), [&](at::Tensor to, const at::Tensor& part) {
    if (kind == ApplyKind::kCopyBytes) {
      to.copy_(part);
    } else if (kind == ApplyKind::kAdd) {
      to.add_(part, factor_);
    } else if (part.scalar_type() == to.scalar_type()) {
      at::mul_out(to, part, factor_);
    } else {
      to.copy_(part).mul_(factor_);
    }
  });
}

void MultiTensorApply::read_rows(const at::Tensor& to, const at::Tensor& rows) {
  if (enqueue(ApplyKind::kCopyBytes, to, rows)) return;
  const at::Tensor flat = to.is_contiguous() ? to.view(-1) : to.new_empty({to.numel()});
  for_matching_views(rows, flat, [](const at::Tensor& from, const at::Tensor& part) { part.copy_(from); });
  if (!to.is_contiguous()) to.copy_(flat.view(to.sizes()));
}

void MultiTensorApply::launch() {
  for (const auto& [index, queued] : std::exchange(queues_, {})) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(queued.ops);
    if (chunks.empty()) continue;
    const at::Device device(at::kCUDA, index);
    const c10::DeviceGuard on_device(device);
    const at::Tensor tables =
        upload_together(device, {std::as_bytes(std::span(queued.ops)), std::as_bytes(std::span(chunks))});
    const auto* start = static_cast<const kernels::ApplyOp*>(tables.const_data_ptr());
    backend_for(device).apply(
        {.ops = start,
         .chunks = reinterpret_cast<const kernels::Chunk*>(start + queued.ops.size()),
         .op_count = static_cast<int32_t>(queued.ops.size()),
         .chunk_count = static_cast<int32_t>(chunks.size()),
         .factor = factor_,
         .device_factor = device_factor_.defined() ? device_factor_.const_data_ptr<float>() : nullptr},
        context_for(current_stream(device)));
  }
  in_use_.clear();
}

void MultiTensorReduce::enqueue(ReductionKind kind, const at::Tensor& tensor, const at::Tensor& other) {
  kernels::Reduction& queued = reductions_.emplace_back();
  uint64_t& result = results_.emplace_back();
  if (!tensor.defined()) return;
  const at::Device place = tensor.is_cpu() ? at::kCPU : device_;
  at::Tensor words = as_words(tensor).to(place);
  at::Tensor others = other.defined() ? as_words(other).to(place) : words;
  if (!same_order(words, others)) std::tie(words, others) = std::pair(words.contiguous(), others.contiguous());
  const kernels::Reduction reduction{.words = words.const_data_ptr(),
                                     .others = others.const_data_ptr(),
                                     .size = words.numel(),
                                     .kind = kind,
                                     .word_bytes = static_cast<int32_t>(words.element_size()),
                                     .exponent = exponent_of(words.scalar_type())};
  if (place.is_cpu()) {
    kernels::cpu_backend().reduce({.reductions = &reduction, .reduction_count = 1, .results = &result}, {});
    return;
  }
  queued = reduction;
  in_use_.insert(in_use_.end(), {words, others});
}

void MultiTensorReduce::non_finite(const at::Tensor& tensor) {
  at::Tensor values = tensor.defined() && can_have_gradient(tensor) ? tensor : at::Tensor();
  if (values.defined() && values.layout() != at::kStrided)
    values = values.is_sparse() ? unmerged_values(values.detach()) : values.detach().values();
  // Not every 8-bit type marks a NaN by its exponent alone.
  if (values.defined() && values.element_size() == 1) values = values.to(at::kFloat);
  enqueue(ReductionKind::kNonFinite, values);
}

at::Tensor MultiTensorReduce::launch() {
  if (results_.empty()) return at::empty({0}, at::device(device_).dtype(at::kLong));
  const c10::DeviceGuard on_device(device_);
  const std::vector<kernels::Chunk> chunks = kernels::make_chunks(reductions_);
  const at::Tensor tables = upload_together(
      device_,
      {std::as_bytes(std::span(results_)), std::as_bytes(std::span(reductions_)), std::as_bytes(std::span(chunks))});
  auto* results = static_cast<uint64_t*>(tables.data_ptr());
  const auto* reductions = reinterpret_cast<const kernels::Reduction*>(results + results_.size());
  if (!chunks.empty()) {
    backend_for(device_).reduce({.reductions = reductions,
                                 .chunks = reinterpret_cast<const kernels::Chunk*>(reductions + reductions_.size()),
                                 .reduction_count = static_cast<int32_t>(reductions_.size()),
                                 .chunk_count = static_cast<int32_t>(chunks.size()),
                                 .results = results},
                                context_for(current_stream(device_)));
  }
  return tables.view(at::kLong).narrow(0, 0, std::ssize(results_));
}

at::Tensor flatten_tensors(const Tensors& tensors, const at::TensorOptions& options) {
  int64_t length = 0;
  for (const at::Tensor& tensor : tensors) length += tensor.numel();
  at::Tensor flat = at::empty({length}, options);
  MultiTensorApply multi_apply;
  for (size_t index = 0; const at::Tensor& view : views_into(flat, tensors)) multi_apply.copy(view, tensors[index++]);
  multi_apply.launch();
  return flat;
}

void unflatten_into(const at::Tensor& flat, const Tensors& tensors) {
  MultiTensorApply multi_apply;
  for (size_t index = 0; const at::Tensor& view : views_into(flat, tensors)) multi_apply.copy(tensors[index++], view);
  multi_apply.launch();
}

void update_coalesced(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs,
                      const std::function<void(const at::Tensor&, const at::Tensor&)>& update) {
  // A tensor of this size keeps a GPU busy for about as long as a launch takes.
  constexpr int64_t kFull = 1 << 20;
  struct OpenBucket {
    Tensors targets;
    Tensors sources;
    int64_t length = 0;
  };
  const auto run = [&](const OpenBucket& full) {
    if (full.targets.empty()) return;
    const at::Tensor targets = flatten_tensors(full.targets, full.targets.front().options());
    update(targets, flatten_tensors(full.sources, full.sources.front().options()));
    unflatten_into(targets, full.targets);
  };
  std::map<std::tuple<at::DeviceIndex, at::ScalarType, at::ScalarType>, OpenBucket> buckets;
  for (const auto& [target, source] : pairs) {
    if (!target.is_cuda() || target.numel() >= kFull) {
      update(target, source);
      continue;
    }
    OpenBucket& open = buckets[{target.device().index(), target.scalar_type(), source.scalar_type()}];
    open.targets.push_back(target);
    open.sources.push_back(source);
    open.length += target.numel();
    if (open.length >= kFull) run(std::exchange(open, {}));
  }
  for (const auto& [types, open] : buckets) run(open);
}

}  // namespace ampguard::internal
