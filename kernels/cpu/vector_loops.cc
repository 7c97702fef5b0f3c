// Highway includes this file once more for each instruction set. Only its headers are used, and the choice
// between the sets is made here, so that a program that links ampguard does not have to link Highway.
#include <cmath>

#include "kernels/cpu/chunk_loops.h"

#if defined(__x86_64__) && !defined(AMPGUARD_WITHOUT_HIGHWAY)

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_STATIC_TARGET_CANDIDATES))
#define HWY_STATIC_TARGET_CANDIDATES (HWY_SSE2 | HWY_EMU128 | HWY_SCALAR)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_loops.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace ampguard::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

struct VectorLanes {
  using Tag = hn::ScalableTag<float>;
  using Value = hn::Vec<Tag>;
  using Fp16 = hn::Rebind<hwy::float16_t, Tag>;
  using Bf16 = hn::Rebind<hwy::bfloat16_t, Tag>;
  using Bits = hn::Rebind<uint16_t, Tag>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());

  static HWY_INLINE Value widen(hn::Vec<Bits> bits, DType type) {
    return type == DType::kFloat16 ? hn::PromoteTo(Tag(), hn::BitCast(Fp16(), bits))
                                   : hn::PromoteTo(Tag(), hn::BitCast(Bf16(), bits));
  }
  static HWY_INLINE hn::Vec<Bits> narrow(Value value, DType type) {
    return type == DType::kFloat16 ? hn::BitCast(Bits(), hn::DemoteTo(Fp16(), value))
                                   : hn::BitCast(Bits(), hn::DemoteTo(Bf16(), value));
  }

  static HWY_INLINE Value splat(float value) { return hn::Set(Tag(), value); }
  static HWY_INLINE Value load(const float* from) { return hn::LoadU(Tag(), from); }
  static HWY_INLINE void store(float* to, Value value) { hn::StoreU(value, Tag(), to); }
  static HWY_INLINE Value load_narrow(const uint16_t* from, DType type) { return widen(hn::LoadU(Bits(), from), type); }
  static HWY_INLINE void store_narrow(uint16_t* to, DType type, Value value) {
    hn::StoreU(narrow(value, type), Bits(), to);
  }
  static HWY_INLINE Value round_to(DType type, Value value) { return widen(narrow(value, type), type); }

  static HWY_INLINE Value sqrt(Value value) { return hn::Sqrt(value); }
  static HWY_INLINE Value max(Value a, Value b) { return hn::Max(a, b); }
  static HWY_INLINE Value min(Value a, Value b) { return hn::Min(a, b); }
  static HWY_INLINE Value if_equal(Value a, Value b, Value then, Value otherwise) {
    return hn::IfThenElse(hn::Eq(a, b), then, otherwise);
  }
};

#include "kernels/update_rule.inc"

// The hardware's prefetcher stops at each page's end. This is a hint, so running past an array's end is harmless.
template <class T>
HWY_INLINE void prefetch_ahead(const T* array, int64_t at) {
  constexpr int64_t kElementsAhead = 256;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): as pointer arithmetic it would not be harmless
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + ((at + kElementsAhead) * sizeof(T))));
}

HWY_INLINE void prefetch_gradient(const TensorSlot& slot, int64_t at) {
  if (slot.gradient_type == DType::kFloat32) {
    prefetch_ahead(static_cast<const float*>(slot.gradient), at);
  } else {
    prefetch_ahead(static_cast<const uint16_t*>(slot.gradient), at);
  }
}

Partial measure(const TensorSlot& slot, Span span, float unscale) {
  const hn::ScalableTag<double> wide;
  const auto factor = VectorLanes::splat(unscale);
  auto lower_sum = hn::Zero(wide);
  auto upper_sum = hn::Zero(wide);
  int64_t at = span.begin;
  for (; at + VectorLanes::kWidth <= span.end; at += VectorLanes::kWidth) {
    prefetch_gradient(slot, at + 512);  // further, as this loop does so little with each element
    const auto unscaled = load_gradient<VectorLanes>(slot, at) * factor;
    const auto lower = hn::PromoteLowerTo(wide, unscaled);
    const auto upper = hn::PromoteUpperTo(wide, unscaled);
    lower_sum = hn::MulAdd(lower, lower, lower_sum);
    upper_sum = hn::MulAdd(upper, upper, upper_sum);
  }
  const double sum = hn::ReduceSum(wide, lower_sum + upper_sum);
  // The sum is finite exactly when every element is, so only a chunk that overflowed needs counting.
  if (!std::isfinite(sum)) return measure_portably(slot, span, unscale);
  Partial partial = measure_portably(slot, {.begin = at, .end = span.end}, unscale);
  partial.sum_of_squares += sum;
  return partial;
}

void commit(const CommitWork& shared) {
  const CommitWork work = shared;
  int64_t at = work.span.begin;
  for (; at + VectorLanes::kWidth <= work.span.end; at += VectorLanes::kWidth) {
    const TensorSlot& slot = work.slot;
    prefetch_ahead(slot.master, at);
    if (slot.gradient != nullptr) prefetch_gradient(slot, at);
    if (slot.narrow != nullptr) prefetch_ahead(static_cast<const uint16_t*>(slot.narrow), at);
    if (slot.first_moment != nullptr) prefetch_ahead(slot.first_moment, at);
    if (slot.second_moment != nullptr) prefetch_ahead(slot.second_moment, at);
    if (slot.average != nullptr) prefetch_ahead(slot.average, at);
    commit_elements<VectorLanes>(work, at);
  }
  if (at == work.span.end) return;
  CommitWork tail = shared;
  tail.span.begin = at;
  commit_portably(tail);
}

}  // namespace
}  // namespace ampguard::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace ampguard::kernels::cpu {

std::vector<ChunkLoops> vector_loops() {
  std::vector<ChunkLoops> loops;
#if HWY_TARGETS & HWY_AVX3
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    loops.push_back({.name = "avx512", .measure = N_AVX3::measure, .commit = N_AVX3::commit});
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    loops.push_back({.name = "avx2", .measure = N_AVX2::measure, .commit = N_AVX2::commit});
  }
#endif
  return loops;
}

}  // namespace ampguard::kernels::cpu
#endif

#else

std::vector<ampguard::kernels::cpu::ChunkLoops> ampguard::kernels::cpu::vector_loops() { return {}; }

#endif
