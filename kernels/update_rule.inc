// The arithmetic for each element is written once, over `Lanes`: one float, a GPU thread's eight, or a CPU vector.
//
// This file has no include guard. Each back end includes it inside a namespace of its own, after chunk_work.h, because
// CPU vector code has to be defined anew under each instruction set's compiler target.

template <class Lanes, class Slot>
AMPGUARD_ANYWHERE typename Lanes::Value load_gradient(const Slot& slot, int64_t at) {
  if (slot.gradient_type == DType::kFloat32) return Lanes::load(static_cast<const float*>(slot.gradient) + at);
  return Lanes::load_narrow(static_cast<const uint16_t*>(slot.gradient) + at, slot.gradient_type);
}

// Returns the sum that it has stored.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value unscale_elements(const UnscaleSlot& slot, float factor, int64_t at) {
  auto sum = load_gradient<Lanes>(slot, at) * Lanes::splat(factor);
  if (slot.accumulate != 0) sum = sum + Lanes::load(slot.sum + at);
  Lanes::store(slot.sum + at, sum);
  return sum;
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_or_zero(const float* array, int64_t at) {
  return array != nullptr ? Lanes::load(array + at) : Lanes::splat(0);
}

// Every stored value passes through this clamp, so an applied step leaves nothing infinite and needs no later check.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value clamp_abs(typename Lanes::Value value, float limit = kLargestFloat) {
  return Lanes::min(Lanes::max(value, Lanes::splat(-limit)), Lanes::splat(limit));
}

// A narrow weight that no longer matches its master was loaded, clamped or pruned from outside, and wins.
// Comparing here catches every such write, including those through data() that no version counter sees.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto master = Lanes::load(slot.master + at);
  if (slot.narrow == nullptr) return master;
  const auto visible = Lanes::load_narrow(static_cast<const uint16_t*>(slot.narrow) + at, slot.narrow_type);
  return Lanes::if_equal(Lanes::round_to(slot.narrow_type, clamp_abs<Lanes>(master, work.largest_weight)), visible,
                         master, visible);
}

// An Update holds the new moments and weights of some elements, before any of them is stored.
template <class Lanes>
struct Update {
  typename Lanes::Value first;
  typename Lanes::Value second;
  typename Lanes::Value largest_second;
  typename Lanes::Value weight;
};

// `kLimited` clamps the first moment and the direction. Without it, either of them makes the weight non-finite when it
// overflows, so a caller can test the weight alone. The second moment would not show there, and is always clamped.
template <class Lanes, bool kLimited>
AMPGUARD_ANYWHERE Update<Lanes> apply_rule(const CommitWork& work, int64_t at, const typename Lanes::Value& weight) {
  const TensorSlot& slot = work.slot;
  const GroupRule& group = work.group;
  // Loads come first, so that a GPU has them in flight together.
  auto first = load_or_zero<Lanes>(slot.first_moment, at);
  auto second = load_or_zero<Lanes>(slot.second_moment, at);
  auto gradient = load_gradient<Lanes>(slot, at);

  // The two factors are applied one by one, because for huge gradients their product would underflow.
  gradient = gradient * Lanes::splat(work.unscale) * Lanes::splat(work.clip);
  if (work.max_value > 0) gradient = clamp_abs<Lanes>(gradient, work.max_value);
  if (group.weight_decay != 0) gradient = gradient + Lanes::splat(group.weight_decay) * weight;

  auto direction = gradient;
  if (slot.first_moment != nullptr) {
    // m = beta1 * m + (1 - beta1) * g
    first = Lanes::splat(group.beta1) * first + Lanes::splat(work.coefficients.one_minus_beta1) * gradient;
    if (kLimited) first = clamp_abs<Lanes>(first);
    direction = group.nesterov != 0 ? gradient + Lanes::splat(group.beta1) * first : first;
  }
  auto largest_second = second;
  if (slot.second_moment != nullptr) {
    // v = beta2 * v + (1 - beta2) * g^2
    second = Lanes::splat(group.beta2) * second + Lanes::splat(group.one_minus_beta2) * gradient * gradient;
    largest_second = second = Lanes::min(second, Lanes::splat(kLargestFloat));
    if (slot.max_second_moment != nullptr)
      largest_second = Lanes::max(second, Lanes::load(slot.max_second_moment + at));
    const auto denom = Lanes::sqrt(largest_second) * Lanes::splat(work.coefficients.second_correction);
    direction = direction / (denom + Lanes::splat(group.eps));
  }
  if (kLimited) direction = clamp_abs<Lanes>(direction);
  return {first, second, largest_second,
          weight * Lanes::splat(group.decay_factor) - Lanes::splat(work.coefficients.step_size) * direction};
}

template <class Lanes>
AMPGUARD_ANYWHERE void store_state(const TensorSlot& slot, int64_t at, const Update<Lanes>& update) {
  if (slot.first_moment != nullptr) Lanes::store(slot.first_moment + at, update.first);
  if (slot.second_moment != nullptr) {
    Lanes::store(slot.second_moment + at, update.second);
    if (slot.max_second_moment != nullptr) Lanes::store(slot.max_second_moment + at, update.largest_second);
  }
  Lanes::store(slot.master + at, update.weight);
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value step_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto weight = load_weight<Lanes>(work, at);
  Update<Lanes> update = apply_rule<Lanes, true>(work, at, weight);
  // A weight that was not finite before the step, such as a mask's, is not clamped.
  const auto zero_if_finite = weight * Lanes::splat(0);
  const auto updated = update.weight;
  update.weight = Lanes::if_equal(zero_if_finite, Lanes::splat(0), clamp_abs<Lanes>(updated), updated);

  store_state<Lanes>(slot, at, update);
  if (slot.narrow != nullptr) {
    const auto visible =
        Lanes::if_equal(zero_if_finite, Lanes::splat(0), clamp_abs<Lanes>(updated, work.largest_weight), updated);
    Lanes::store_narrow(static_cast<uint16_t*>(slot.narrow) + at, slot.narrow_type, visible);
  }
  return update.weight;
}

template <class Lanes>
AMPGUARD_ANYWHERE void update_average(const CommitWork& work, int64_t at, const typename Lanes::Value& weight) {
  const TensorSlot& slot = work.slot;
  if (slot.average == nullptr) return;
  if (work.coefficients.one_minus_ema_decay == 1) {
    Lanes::store(slot.average + at, weight);
  } else {
    const auto average = Lanes::load(slot.average + at);
    Lanes::store(slot.average + at,
                 average + Lanes::splat(work.coefficients.one_minus_ema_decay) * clamp_abs<Lanes>(weight - average));
  }
}

template <class Lanes>
AMPGUARD_ANYWHERE void commit_elements(const CommitWork& work, int64_t at) {
  update_average<Lanes>(work, at,
                        work.slot.gradient != nullptr ? step_weight<Lanes>(work, at) : load_weight<Lanes>(work, at));
}
