// The kernel behind Backend::transfer().
#pragma once

#include <cstdint>

#include "kernels/chunk_work.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/packed_lanes.cuh"
#include "kernels/transfer.h"

namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE {

inline constexpr int kTransferThreads = 128;

AMPGUARD_DEVICE void move_pack(const Move& move, float factor, int64_t at) {
  if (move.kind == MoveKind::kCopyBytes) {
    device::store_packet(static_cast<uint8_t*>(move.to) + at,
                         device::load_packet(static_cast<const uint8_t*>(move.from) + at));
    return;
  }
  float* to = static_cast<float*>(move.to) + at;
  const Pack from = move.from_type == DType::kFloat32
                        ? PackedLanes::load(static_cast<const float*>(move.from) + at)
                        : PackedLanes::load_narrow(static_cast<const uint16_t*>(move.from) + at, move.from_type);
  const Pack old = move.kind == MoveKind::kAdd ? PackedLanes::load(to) : PackedLanes::splat(0);
  PackedLanes::store(to, make_pack([&](int i) { return moved_value(move.kind, factor, from.items[i], old.items[i]); }));
}

AMPGUARD_KERNEL(kTransferThreads) transfer_kernel(const Transfer transfer) {
  if (is_called_off(transfer.only_if_finite)) return;
  const int64_t thread = device::thread_index();
  const Chunk chunk = transfer.chunks[device::block_index()];
  const Move move = transfer.moves[chunk.tensor];
  const Span span = span_of(chunk, move.size);
  const int64_t pack_size = move.kind == MoveKind::kCopyBytes ? sizeof(Packet<uint8_t>) : kPackSize;
  const int64_t packed_end = end_of_packs(span, address_of(move.from) | address_of(move.to), pack_size);

  for (int64_t at = span.begin + (thread * pack_size); at < packed_end; at += kTransferThreads * pack_size) {
    move_pack(move, transfer.factor, at);
  }
  for (int64_t at = packed_end + thread; at < span.end; at += kTransferThreads) move_element(move, transfer.factor, at);
}

}  // namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE
