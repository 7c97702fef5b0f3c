// Multi-tensor apply copies, multiplies or adds many tensors in one launch, for the work that a Trainer does around a
// step.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/portability.h"
#include "kernels/scalar_lanes.h"
#include "kernels/step.h"

namespace ampguard::kernels {

enum class ApplyKind : int32_t {
  kCopyBytes,
  kMultiply,  // to = factor * from
  kAdd,       // to += factor * from
};

// A Layout says where an op's elements lie in a tensor of up to three axes. The default is a contiguous tensor.
struct Layout {
  int64_t skipped = 0;  // The op begins after this many elements.
  int64_t inner_size = INT64_MAX;
  int64_t middle_size = 1;
  int64_t inner_stride = 1;
  int64_t middle_stride = 0;
  int64_t outer_stride = 0;
};

AMPGUARD_ANYWHERE int64_t offset_of(const Layout& layout, int64_t at) {
  const int64_t index = layout.skipped + at;
  if (index < layout.inner_size) return index * layout.inner_stride;
  const int64_t row = index / layout.inner_size;
  const int64_t outer = row / layout.middle_size;
  return ((index - (row * layout.inner_size)) * layout.inner_stride) +
         ((row - (outer * layout.middle_size)) * layout.middle_stride) + (outer * layout.outer_stride);
}

// An ApplyOp is the work on one pair of tensors. No two ops of one launch may write the same memory, and none may read
// what another writes.
struct ApplyOp {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t size = 0;  // The size counts elements.
  ApplyKind kind = ApplyKind::kCopyBytes;
  DType from_type = DType::kFloat32;
  // A copy's elements have 1, 2, 4, 8 or 16 bytes. For arithmetic, 8 selects fp64 and anything else gives fp32.
  int64_t element_bytes = 1;
  Layout from_layout = {};
  Layout to_layout = {};
};

AMPGUARD_ANYWHERE bool is_in_fp64(const ApplyOp& op) {
  return op.kind != ApplyKind::kCopyBytes && op.element_bytes == sizeof(double);
}
AMPGUARD_ANYWHERE int64_t bytes_of_result(const ApplyOp& op) {
  return op.kind == ApplyKind::kCopyBytes || is_in_fp64(op) ? op.element_bytes : int64_t{sizeof(float)};
}
AMPGUARD_ANYWHERE int64_t bytes_of_source(const ApplyOp& op) {
  return op.from_type == DType::kFloat32 ? bytes_of_result(op) : int64_t{sizeof(uint16_t)};
}

// An Apply is the argument of one launch. Its pointers are all to the back end's memory.
struct Apply {
  const ApplyOp* ops = nullptr;
  const Chunk* chunks = nullptr;
  int32_t op_count = 0;
  int32_t chunk_count = 0;
  double factor = 1;
  const float* device_factor = nullptr;  // Unless this is null, its value replaces `factor`.
};

AMPGUARD_ANYWHERE double factor_of(const Apply& apply) {
  return apply.device_factor != nullptr ? static_cast<double>(*apply.device_factor) : apply.factor;
}

// The fused multiply-add rounds a sum once, as ATen's add_() does with an alpha.
AMPGUARD_ANYWHERE float applied_value(ApplyKind kind, float factor, float from, float to) {
  return kind == ApplyKind::kAdd ? fmaf(factor, from, to) : factor * from;
}

template <class Word>
AMPGUARD_ANYWHERE void copy_word(const ApplyOp& op, int64_t from, int64_t to) {
  static_cast<Word*>(op.to)[to] = static_cast<const Word*>(op.from)[from];
}

AMPGUARD_ANYWHERE void copy_element(const ApplyOp& op, int64_t from, int64_t to) {
  if (op.element_bytes == 1) copy_word<uint8_t>(op, from, to);
  if (op.element_bytes == 2) copy_word<uint16_t>(op, from, to);
  if (op.element_bytes == 4) copy_word<uint32_t>(op, from, to);
  const int64_t words = op.element_bytes / 8;
  for (int64_t word = 0; word < words; ++word) copy_word<uint64_t>(op, (from * words) + word, (to * words) + word);
}

AMPGUARD_ANYWHERE void apply_element(const ApplyOp& op, double factor, int64_t at) {
  const int64_t source = offset_of(op.from_layout, at);
  const int64_t target = offset_of(op.to_layout, at);
  if (op.kind == ApplyKind::kCopyBytes) {
    copy_element(op, source, target);
  } else if (is_in_fp64(op)) {
    const double from = static_cast<const double*>(op.from)[source];
    double* to = static_cast<double*>(op.to) + target;
    *to = op.kind == ApplyKind::kAdd ? fma(factor, from, *to) : factor * from;
  } else {
    const float from = op.from_type == DType::kFloat32
                           ? static_cast<const float*>(op.from)[source]
                           : ScalarLanes::load_narrow(static_cast<const uint16_t*>(op.from) + source, op.from_type);
    float* to = static_cast<float*>(op.to) + target;
    *to = applied_value(op.kind, static_cast<float>(factor), from, op.kind == ApplyKind::kAdd ? *to : 0);
  }
}

}  // namespace ampguard::kernels
