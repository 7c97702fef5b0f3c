// The arithmetic per element, written once over `Lanes`: one float, a GPU thread's eight, or a CPU vector.
//
// It has no include guard, and each back end includes it inside a namespace of its own after chunk_work.h,
// because CPU vector code has to be defined anew under each instruction set's compiler target.

template <class Lanes, class Slot>
AMPGUARD_ANYWHERE typename Lanes::Value load_gradient(const Slot& slot, int64_t at) {
  if (slot.gradient_type == DType::kFloat32) return Lanes::load(static_cast<const float*>(slot.gradient) + at);
  return Lanes::load_narrow(static_cast<const uint16_t*>(slot.gradient) + at, slot.gradient_type);
}

// Gives what it has stored.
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

// Whatever is stored is held by this, so an applied step leaves nothing infinite and needs no check afterwards.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value within(typename Lanes::Value value, float limit = kLargestFloat) {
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
  return Lanes::if_equal(Lanes::round_to(slot.narrow_type, within<Lanes>(master, work.largest_weight)), visible, master,
                         visible);
}

// What a step makes of some elements, before any of it is stored.
template <class Lanes>
struct Stepped {
  typename Lanes::Value first;
  typename Lanes::Value second;
  typename Lanes::Value largest_second;
  typename Lanes::Value weight;
};

// Without `kLimited`, a first moment or a direction that is not finite makes the weight so too. A second moment does
// not.
template <class Lanes, bool kLimited>
AMPGUARD_ANYWHERE Stepped<Lanes> apply_rule(const CommitWork& work, int64_t at, const typename Lanes::Value& weight) {
  const TensorSlot& slot = work.slot;
  const GroupRule& group = work.group;
  // Loads come first, so that a GPU has them in flight together.
  auto first = load_or_zero<Lanes>(slot.first_moment, at);
  auto second = load_or_zero<Lanes>(slot.second_moment, at);
  auto gradient = load_gradient<Lanes>(slot, at);

  // Two products: for huge gradients, unscale times clip would underflow.
  gradient = gradient * Lanes::splat(work.unscale) * Lanes::splat(work.clip);
  if (work.max_value > 0) gradient = within<Lanes>(gradient, work.max_value);
  if (group.weight_decay != 0) gradient = gradient + Lanes::splat(group.weight_decay) * weight;

  auto direction = gradient;
  if (slot.first_moment != nullptr) {
    first = Lanes::splat(group.beta1) * first + Lanes::splat(work.coefficients.one_minus_beta1) * gradient;
    if (kLimited) first = within<Lanes>(first);
    direction = group.nesterov != 0 ? gradient + Lanes::splat(group.beta1) * first : first;
  }
  auto largest_second = second;
  if (slot.second_moment != nullptr) {
    second = Lanes::splat(group.beta2) * second + Lanes::splat(group.one_minus_beta2) * gradient * gradient;
    largest_second = second = Lanes::min(second, Lanes::splat(kLargestFloat));
    if (slot.max_second_moment != nullptr)
      largest_second = Lanes::max(second, Lanes::load(slot.max_second_moment + at));
    const auto spread = Lanes::sqrt(largest_second) * Lanes::splat(work.coefficients.second_correction);
    direction = direction / (spread + Lanes::splat(group.eps));
  }
  if (kLimited) direction = within<Lanes>(direction);
  return {first, second, largest_second,
          weight * Lanes::splat(group.decay_factor) - Lanes::splat(work.coefficients.step_size) * direction};
}

template <class Lanes>
AMPGUARD_ANYWHERE void store_state(const TensorSlot& slot, int64_t at, const Stepped<Lanes>& stepped) {
  if (slot.first_moment != nullptr) Lanes::store(slot.first_moment + at, stepped.first);
  if (slot.second_moment != nullptr) {
    Lanes::store(slot.second_moment + at, stepped.second);
    if (slot.max_second_moment != nullptr) Lanes::store(slot.max_second_moment + at, stepped.largest_second);
  }
  Lanes::store(slot.master + at, stepped.weight);
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value step_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto weight = load_weight<Lanes>(work, at);
  Stepped<Lanes> stepped = apply_rule<Lanes, true>(work, at, weight);
  // A weight that was not finite before, such as a mask's, is not the step's to hide.
  const auto zero_if_finite = weight * Lanes::splat(0);
  const auto moved = stepped.weight;
  stepped.weight = Lanes::if_equal(zero_if_finite, Lanes::splat(0), within<Lanes>(moved), moved);

  store_state<Lanes>(slot, at, stepped);
  if (slot.narrow != nullptr) {
    const auto visible =
        Lanes::if_equal(zero_if_finite, Lanes::splat(0), within<Lanes>(moved, work.largest_weight), moved);
    Lanes::store_narrow(static_cast<uint16_t*>(slot.narrow) + at, slot.narrow_type, visible);
  }
  return stepped.weight;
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
                 average + Lanes::splat(work.coefficients.one_minus_ema_decay) * within<Lanes>(weight - average));
  }
}

template <class Lanes>
AMPGUARD_ANYWHERE void commit_elements(const CommitWork& work, int64_t at) {
  update_average<Lanes>(work, at,
                        work.slot.gradient != nullptr ? step_weight<Lanes>(work, at) : load_weight<Lanes>(work, at));
}
