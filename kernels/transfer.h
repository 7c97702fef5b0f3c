// Copies, products and sums over many tensors in one launch, for the work that a Trainer does around a step.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/portability.h"
#include "kernels/scalar_lanes.h"
#include "kernels/step.h"

namespace ampguard::kernels {

enum class MoveKind : int32_t {
  kCopyBytes,
  kMultiply,  // to = factor * from, in fp32
  kAdd,       // to += factor * from, likewise
};

// No two moves of one transfer write the same memory, and none reads what another writes.
struct Move {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t size = 0;  // elements, or bytes for a copy
  MoveKind kind = MoveKind::kCopyBytes;
  DType from_type = DType::kFloat32;
};

// Every pointer is to the back end's memory.
struct Transfer {
  const Move* moves = nullptr;
  const Chunk* chunks = nullptr;
  int32_t move_count = 0;
  int32_t chunk_count = 0;
  float factor = 1;
  const float* only_if_finite = nullptr;  // as in Step
};

// A sum is rounded once, as by ATen's add_() with an alpha.
AMPGUARD_ANYWHERE float moved_value(MoveKind kind, float factor, float from, float to) {
  return kind == MoveKind::kAdd ? fmaf(factor, from, to) : factor * from;
}

AMPGUARD_ANYWHERE void move_element(const Move& move, float factor, int64_t at) {
  if (move.kind == MoveKind::kCopyBytes) {
    static_cast<uint8_t*>(move.to)[at] = static_cast<const uint8_t*>(move.from)[at];
    return;
  }
  const float from = move.from_type == DType::kFloat32
                         ? static_cast<const float*>(move.from)[at]
                         : ScalarLanes::load_narrow(static_cast<const uint16_t*>(move.from) + at, move.from_type);
  float* to = static_cast<float*>(move.to) + at;
  *to = moved_value(move.kind, factor, from, move.kind == MoveKind::kAdd ? *to : 0);
}

}  // namespace ampguard::kernels
