// This kernel does the work of Backend::apply().
#pragma once

#include <cstdint>

#include "kernels/apply.h"
#include "kernels/chunk_work.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/packed_lanes.cuh"

namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE {

inline constexpr int kApplyThreads = 128;

AMPGUARD_DEVICE bool is_contiguous_in(const Layout& layout, Span span) {
  return layout.inner_stride == 1 &&
         (layout.skipped + span.begin) % layout.inner_size <= layout.inner_size - (span.end - span.begin);
}

// `at` counts elements from `source` and `target`.
AMPGUARD_DEVICE void apply_pack(const ApplyOp& op, float factor, const uint8_t* source, uint8_t* target, int64_t at) {
  if (op.kind == ApplyKind::kCopyBytes) {
    const int64_t offset = at * op.element_bytes;
    device::store_packet(target + offset, device::load_packet(source + offset));
    return;
  }
  float* to = reinterpret_cast<float*>(target) + at;
  const Pack from = op.from_type == DType::kFloat32
                        ? PackedLanes::load(reinterpret_cast<const float*>(source) + at)
                        : PackedLanes::load_narrow(reinterpret_cast<const uint16_t*>(source) + at, op.from_type);
  const Pack old = op.kind == ApplyKind::kAdd ? PackedLanes::load(to) : PackedLanes::splat(0);
  PackedLanes::store(to, make_pack([&](int i) { return applied_value(op.kind, factor, from.items[i], old.items[i]); }));
}

AMPGUARD_KERNEL(kApplyThreads) apply_kernel(const Apply apply) {
  const int64_t thread = device::thread_index();
  const Chunk chunk = apply.chunks[device::block_index()];
  const ApplyOp op = apply.ops[chunk.tensor];
  const Span span = span_of(chunk, op.size);
  const double factor = factor_of(apply);
  const int64_t from_bytes = bytes_of_source(op);
  const int64_t to_bytes = bytes_of_result(op);
  const auto* from = static_cast<const uint8_t*>(op.from) + (offset_of(op.from_layout, span.begin) * from_bytes);
  auto* to = static_cast<uint8_t*>(op.to) + (offset_of(op.to_layout, span.begin) * to_bytes);
  const int64_t pack_size = op.kind == ApplyKind::kCopyBytes ? int64_t{sizeof(Packet<uint8_t>)} / to_bytes : kPackSize;
  const bool has_packs =
      is_contiguous_in(op.from_layout, span) && is_contiguous_in(op.to_layout, span) && !is_in_fp64(op);
  const int64_t packed_end = has_packs ? end_of_packs(span, address_of(from) | address_of(to), pack_size) : span.begin;

  for (int64_t at = thread * pack_size; at < packed_end - span.begin; at += kApplyThreads * pack_size) {
    apply_pack(op, static_cast<float>(factor), from, to, at);
  }
  for (int64_t at = packed_end + thread; at < span.end; at += kApplyThreads) apply_element(op, factor, at);
}

}  // namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE
