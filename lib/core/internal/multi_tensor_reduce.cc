#include "ampguard/core/internal/multi_tensor_reduce.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/precision.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

using kernels::ReductionKind;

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

}  // namespace

void MultiTensorReduce::ask(ReductionKind kind, const at::Tensor& tensor, const at::Tensor& other) {
  kernels::Reduction& queued = reductions_.emplace_back();
  uint64_t& answer = results_.emplace_back();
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
    kernels::cpu_backend().reduce({.reductions = &reduction, .reduction_count = 1, .results = &answer}, {});
    return;
  }
  queued = reduction;
  in_use_.insert(in_use_.end(), {words, others});
}

void MultiTensorReduce::checksum(const at::Tensor& tensor) { ask(ReductionKind::kChecksum, tensor); }

void MultiTensorReduce::hash(const at::Tensor& tensor) { ask(ReductionKind::kHash, tensor); }

void MultiTensorReduce::differences(const at::Tensor& tensor, const at::Tensor& other) {
  ask(ReductionKind::kDifferences, tensor, other);
}

void MultiTensorReduce::non_finite(const at::Tensor& tensor) {
  at::Tensor values = tensor.defined() && can_have_gradient(tensor) ? tensor : at::Tensor();
  if (values.defined() && values.layout() != at::kStrided)
    values = values.is_sparse() ? unmerged_values(values.detach()) : values.detach().values();
  // Not every 8-bit type marks a NaN by its exponent alone.
  if (values.defined() && values.element_size() == 1) values = values.to(at::kFloat);
  ask(ReductionKind::kNonFinite, values);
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

}  // namespace ampguard::internal
