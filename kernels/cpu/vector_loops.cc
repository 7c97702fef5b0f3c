// Highway includes this file once more for each instruction set. Only its headers are used, and the choice
// between the sets is made here, so that a program that links ampguard does not have to link Highway.
#include <algorithm>
#include <utility>

#include "kernels/cpu/chunk_loops.h"
#include "kernels/ieee.h"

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

#include "kernels/cpu/vector_lanes.inc"
#include "kernels/update_rule.inc"

constexpr int64_t kWidth = VectorLanes::kWidth;
// An iteration of a loop takes one cache line of each narrow array, and so two of each fp32 one.
constexpr int64_t kElementsPerIteration = 32;

// The hardware's prefetcher stops at each page's end. A prefetch is only a hint, so it may run past an array's end.
template <class T>
HWY_INLINE void prefetch_iteration(const void* array, int64_t at) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + (at * sizeof(T));
  for (size_t offset = 0; offset < kElementsPerIteration * sizeof(T); offset += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): as pointer arithmetic it would not be harmless
    __builtin_prefetch(reinterpret_cast<void*>(address + offset));
  }
}

HWY_INLINE void prefetch_gradient(const TensorSlot& slot, int64_t at) {
  slot.gradient_type == DType::kFloat32 ? prefetch_iteration<float>(slot.gradient, at)
                                        : prefetch_iteration<uint16_t>(slot.gradient, at);
}

template <DType kType>
Partial measure_as(const TensorSlot& given, Span span, float unscale, const TensorSlot& next) {
  // This loop prefetches further ahead than commit does, because it does so little with each element.
  const int64_t distance = std::min<int64_t>(1536, given.size);
  constexpr int kVectorsPerIteration = kElementsPerIteration / kWidth;
  const TensorSlot slot = {.gradient = given.gradient, .gradient_type = kType};
  const hn::ScalableTag<double> wide;
  // Each addition takes several cycles, so many sums are kept going.
  hn::Vec<decltype(wide)> sums[2 * kVectorsPerIteration];
  for (auto& sum : sums) sum = hn::Zero(wide);
  const auto add = [&](int which, int64_t at) HWY_ATTR {
    const auto unscaled = load_gradient<VectorLanes>(slot, at) * VectorLanes::splat(unscale);
    const auto lower = hn::PromoteLowerTo(wide, unscaled);
    const auto upper = hn::PromoteUpperTo(wide, unscaled);
    sums[2 * which] = hn::MulAdd(lower, lower, sums[2 * which]);
    sums[(2 * which) + 1] = hn::MulAdd(upper, upper, sums[(2 * which) + 1]);
  };
  int64_t at = span.begin;
  for (; at + kElementsPerIteration <= span.end; at += kElementsPerIteration) {
    if (at + distance < given.size) {
      prefetch_gradient(slot, at + distance);
    } else if (next.gradient != nullptr) {
      prefetch_gradient(next, at + distance - given.size);
    }
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectorsPerIteration; ++vector) add(vector, at + (vector * kWidth));
  }
  for (; at + kWidth <= span.end; at += kWidth) add(0, at);
  for (int index = 1; index < 2 * kVectorsPerIteration; ++index) sums[0] += sums[index];

  Partial partial = {.sum_of_squares = hn::ReduceSum(wide, sums[0])};
  // The sum is finite exactly when every element is, so only a chunk that overflowed needs counting.
  if (!ampguard::is_finite(partial.sum_of_squares)) return measure_portably(slot, span, unscale);
  for (; at < span.end; ++at) add_element(partial, load_gradient<ScalarLanes>(slot, at) * unscale);
  return partial;
}

Partial measure(const TensorSlot& slot, Span span, float unscale, const TensorSlot& next) {
  if (slot.gradient_type == DType::kFloat32) return measure_as<DType::kFloat32>(slot, span, unscale, next);
  return slot.gradient_type == DType::kFloat16 ? measure_as<DType::kFloat16>(slot, span, unscale, next)
                                               : measure_as<DType::kBFloat16>(slot, span, unscale, next);
}

int64_t unscale(const UnscaleSlot& given, Span span, float factor) {
  const UnscaleSlot slot = given;
  const VectorLanes::Tag tag;
  int64_t non_finite = 0;
  int64_t at = span.begin;
  for (; at + kWidth <= span.end; at += kWidth) {
    const auto is_finite = hn::IsFinite(unscale_elements<VectorLanes>(slot, factor, at));
    if (HWY_UNLIKELY(!hn::AllTrue(tag, is_finite)))
      non_finite += kWidth - static_cast<int64_t>(hn::CountTrue(tag, is_finite));
  }
  return non_finite + unscale_portably(slot, {.begin = at, .end = span.end}, factor);
}

template <class T>
HWY_INLINE void prefetch_state(const TensorSlot& slot, int64_t at) {
  if (slot.master != nullptr) prefetch_iteration<T>(slot.master, at);
  if (slot.first_moment != nullptr) prefetch_iteration<T>(slot.first_moment, at);
  if (slot.second_moment != nullptr) prefetch_iteration<T>(slot.second_moment, at);
  if (slot.max_second_moment != nullptr) prefetch_iteration<T>(slot.max_second_moment, at);
}

HWY_INLINE void prefetch_arrays(const TensorSlot& slot, int64_t at) {
  slot.is_compact != 0 ? prefetch_state<uint16_t>(slot, at) : prefetch_state<float>(slot, at);
  if (slot.gradient != nullptr) prefetch_gradient(slot, at);
  if (slot.narrow != nullptr) prefetch_iteration<uint16_t>(slot.narrow, at);
  if (slot.average != nullptr) prefetch_iteration<float>(slot.average, at);
}

// This is the fast path. Nearly always no limit is reached and no weight was written from outside, and then it gives
// commit_elements' bits in fewer instructions. Otherwise it stores nothing and returns false.
HWY_INLINE bool commit_if_ordinary(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const VectorLanes::Tag tag;
  const auto* const narrow = static_cast<const uint16_t*>(slot.narrow);
  const auto master = load_master<VectorLanes>(slot, at);
  const auto update = apply_rule<VectorLanes, false>(work, at, master);
  auto is_ordinary = hn::Le(hn::Abs(update.weight), VectorLanes::splat(work.largest_weight));
  if (narrow != nullptr) {
    const auto visible = VectorLanes::load_narrow(narrow + at, slot.narrow_type);
    const auto rounded = VectorLanes::round_to(slot.narrow_type, master);
    // The weights are compared by their difference, so that two infinities do not match.
    is_ordinary = hn::And(is_ordinary, hn::Eq(visible - rounded, hn::Zero(tag)));
  }
  if (HWY_UNLIKELY(!hn::AllTrue(tag, is_ordinary))) return false;
  store_moments<VectorLanes>(work, at, update);
  store_weight<VectorLanes>(slot, at, update.weight, update.weight);
  update_average<VectorLanes>(work, at, update.weight);
  return true;
}

// This is the same for compact state, whose old master and new first moment have to be in bf16's range too.
HWY_INLINE bool commit_if_ordinary_and_compact(const CommitWork& work, int64_t at) {
  using One = VectorLanes;
  const auto master = load_master<PairedLanes>(work.slot, at);
  const auto update = apply_rule<PairedLanes, false>(work, at, master);
  // Without their signs, the bits of floats are ordered as the floats are, with infinity and then NaN on top.
  const auto size_of = [](const PairedLanes::Value& value) HWY_ATTR {
    return hn::Max(One::to_bits(hn::Abs(value.even)), One::to_bits(hn::Abs(value.odd)));
  };
  const auto largest = hn::Max(hn::Max(size_of(master), size_of(update.first)), size_of(update.weight));
  if (HWY_UNLIKELY(!hn::AllTrue(One::Tag(), hn::Le(One::from_bits(largest), One::splat(kLargestBFloat16)))))
    return false;
  store_moments<PairedLanes>(work, at, update);
  store_compact_weight<PairedLanes>(work.slot, at, update.weight);
  update_average<PairedLanes>(work, at, update.weight);
  return true;
}

HWY_INLINE bool commit_with_limits(const CommitWork& work, int64_t at) {
  commit_elements<VectorLanes>(work, at);
  return true;
}

// Goes through the whole vectors from `at` for as long as `kCommit` returns true, and says where it stopped.
template <auto kCommit, int64_t kStride = kWidth>
HWY_INLINE int64_t commit_vectors(const CommitWork& work, int64_t at, const TensorSlot& next) {
  const TensorSlot& slot = work.slot;
  // Either distance is 2 KiB of each array of state.
  const int64_t distance = std::min<int64_t>(slot.is_compact != 0 ? 1024 : 512, slot.size);
  for (; at + kElementsPerIteration <= work.span.end; at += kElementsPerIteration) {
    if (at + distance < slot.size) {
      prefetch_arrays(slot, at + distance);
    } else {
      prefetch_arrays(next, at + distance - slot.size);
    }
    HWY_UNROLL(4)
    for (int64_t offset = 0; offset < kElementsPerIteration; offset += kStride) {
      if (!kCommit(work, at + offset)) return at + offset;
    }
  }
  while (at + kStride <= work.span.end && kCommit(work, at)) at += kStride;
  return at;
}

// A Variant holds the types and options that the arithmetic would otherwise test again for each vector.
struct Variant {
  DType gradient_type;
  DType weight_type;
  bool is_compact = false;
  int moments = 0;
  bool is_plain = false;  // A plain step has no clipping by value, L2 penalty, Nesterov momentum or AMSGrad.

  bool operator==(const Variant&) const = default;
};

HWY_INLINE Variant variant_of(const CommitWork& work) {
  const TensorSlot& slot = work.slot;
  const bool is_usual = slot.gradient != nullptr && slot.direction == nullptr &&
                        (slot.first_moment != nullptr || slot.second_moment == nullptr);
  return {.gradient_type = slot.gradient_type,
          .weight_type = slot.narrow != nullptr ? slot.narrow_type : DType::kFloat32,
          .is_compact = slot.is_compact != 0,
          .moments = !is_usual                       ? -1
                     : slot.second_moment != nullptr ? 2
                     : slot.first_moment != nullptr  ? 1
                                                     : 0,
          .is_plain = work.max_value <= 0 && work.group.weight_decay == 0 && work.group.nesterov == 0 &&
                      slot.max_second_moment == nullptr};
}

template <class T>
HWY_INLINE void assume_present(T*& array, bool is_there) {
  if (!is_there) array = nullptr;
  if (is_there && array == nullptr) __builtin_unreachable();
}

// Writes the variant into a copy of the work as constants, so that the compiler drops the branches on them.
template <Variant kVariant>
HWY_NOINLINE HWY_FLATTEN int64_t commit_as(const CommitWork& given, const TensorSlot& next) {
  CommitWork work = given;
  TensorSlot& slot = work.slot;
  slot.gradient_type = kVariant.gradient_type;
  slot.narrow_type = kVariant.weight_type;
  slot.is_compact = kVariant.is_compact ? 1 : 0;
  slot.direction = nullptr;
  assume_present(slot.gradient, true);
  assume_present(slot.master, true);
  assume_present(slot.narrow, kVariant.weight_type != DType::kFloat32);
  assume_present(slot.first_moment, kVariant.moments >= 1);
  assume_present(slot.second_moment, kVariant.moments == 2);
  if (kVariant.is_plain || kVariant.moments < 2) slot.max_second_moment = nullptr;
  if (kVariant.is_plain) {
    work.max_value = work.group.weight_decay = 0;
    work.group.nesterov = 0;
  }
  if (kVariant.is_compact)
    return commit_vectors<commit_if_ordinary_and_compact, PairedLanes::kWidth>(work, work.span.begin, next);
  return commit_vectors<commit_if_ordinary>(work, work.span.begin, next);
}

// A narrow weight has a gradient of its own type, or an fp32 sum of several.
constexpr Variant numbered_variant(size_t number) {
  constexpr Variant kTypes[] = {
      {.gradient_type = DType::kFloat32, .weight_type = DType::kFloat32},
      {.gradient_type = DType::kFloat16, .weight_type = DType::kFloat16},
      {.gradient_type = DType::kBFloat16, .weight_type = DType::kBFloat16},
      {.gradient_type = DType::kBFloat16, .weight_type = DType::kBFloat16, .is_compact = true},
      {.gradient_type = DType::kFloat32, .weight_type = DType::kFloat16},
      {.gradient_type = DType::kFloat32, .weight_type = DType::kBFloat16},
      {.gradient_type = DType::kFloat32, .weight_type = DType::kBFloat16, .is_compact = true}};
  Variant variant = kTypes[number / 6];
  variant.moments = 2 - static_cast<int>(number % 6 / 2);
  variant.is_plain = number % 2 == 0;
  return variant;
}
constexpr size_t kVariantCount = 42;

// Returns where it stopped, which is at the start for a variant that has no loop of its own.
template <size_t... kNumbers>
HWY_INLINE int64_t commit_specialised(const CommitWork& work, const TensorSlot& next,
                                      std::index_sequence<kNumbers...> /*all*/) {
  const Variant variant = variant_of(work);
  int64_t at = work.span.begin;
  (void)((variant == numbered_variant(kNumbers) && (at = commit_as<numbered_variant(kNumbers)>(work, next), true)) ||
         ...);
  return at;
}

HWY_NOINLINE HWY_FLATTEN int64_t commit_generic(const CommitWork& shared, int64_t from, const TensorSlot& next) {
  const CommitWork work = shared;
  return commit_vectors<commit_with_limits>(work, from, next);
}

HWY_FLATTEN void commit(const CommitWork& work, const TensorSlot& next) {
  int64_t at = commit_specialised(work, next, std::make_index_sequence<kVariantCount>());
  if (at + kWidth <= work.span.end) at = commit_generic(work, at, next);
  for (; at < work.span.end; ++at) commit_elements<ScalarLanes>(work, at);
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
    loops.push_back(
        {.name = "avx512", .measure = N_AVX3::measure, .commit = N_AVX3::commit, .unscale = N_AVX3::unscale});
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    loops.push_back({.name = "avx2", .measure = N_AVX2::measure, .commit = N_AVX2::commit, .unscale = N_AVX2::unscale});
  }
#endif
  return loops;
}

}  // namespace ampguard::kernels::cpu
#endif

#else

std::vector<ampguard::kernels::cpu::ChunkLoops> ampguard::kernels::cpu::vector_loops() { return {}; }

#endif
