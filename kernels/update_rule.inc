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
AMPGUARD_ANYWHERE typename Lanes::Value load_moment(const TensorSlot& slot, const void* moment, int64_t at) {
  if (moment == nullptr) return Lanes::splat(0);
  if (slot.is_compact != 0) return Lanes::load_narrow(static_cast<const uint16_t*>(moment) + at, DType::kBFloat16);
  return Lanes::load(static_cast<const float*>(moment) + at);
}

// Every stored value passes through this clamp, so an applied step leaves nothing infinite and needs no later check.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value clamp_abs(typename Lanes::Value value, float limit = kLargestFloat) {
  return Lanes::min(Lanes::max(value, Lanes::splat(-limit)), Lanes::splat(limit));
}

// A compact master is its weight's bits plus the low half of its own, taken as a signed number.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_master(const TensorSlot& slot, int64_t at) {
  if (slot.is_compact == 0) return Lanes::load(static_cast<const float*>(slot.master) + at);
  const auto visible = Lanes::load_narrow(static_cast<const uint16_t*>(slot.narrow) + at, DType::kBFloat16);
  return Lanes::from_bits(Lanes::to_bits(visible) +
                          Lanes::load_signed_half(static_cast<const uint16_t*>(slot.master) + at));
}

// A compact weight rounds its ties away from zero. With ties to even, 65,537 masters would share some weights.
template <class Lanes>
AMPGUARD_ANYWHERE void store_compact_weight(const TensorSlot& slot, int64_t at, const typename Lanes::Value& master) {
  Lanes::store_low_half(static_cast<uint16_t*>(slot.master) + at, Lanes::to_bits(master));
  Lanes::store_high_half(static_cast<uint16_t*>(slot.narrow) + at, Lanes::to_bits(master) + Lanes::splat_bits(0x8000));
}

template <class Lanes>
AMPGUARD_ANYWHERE void store_weight(const TensorSlot& slot, int64_t at, const typename Lanes::Value& master,
                                    const typename Lanes::Value& visible) {
  if (slot.is_compact != 0) return store_compact_weight<Lanes>(slot, at, master);
  Lanes::store(static_cast<float*>(slot.master) + at, master);
  if (slot.narrow != nullptr) Lanes::store_narrow(static_cast<uint16_t*>(slot.narrow) + at, slot.narrow_type, visible);
}

// A narrow weight that no longer matches its master was loaded, clamped or pruned from outside, and wins.
// Comparing here catches every such write, including those through data() that no version counter sees.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto master = load_master<Lanes>(slot, at);
  if (slot.narrow == nullptr) return master;
  const auto visible = Lanes::load_narrow(static_cast<const uint16_t*>(slot.narrow) + at, slot.narrow_type);
  // Old low bits cannot move a compact weight to another, but they can make a NaN of a zero or a number of an infinity.
  if (slot.is_compact != 0)
    return Lanes::if_equal(master * Lanes::splat(0), visible * Lanes::splat(0), master, visible);
  const auto limited = clamp_abs<Lanes>(master, work.largest_weight);
  const auto rounded = Lanes::round_to(slot.narrow_type, limited);
  // At a tie the other neighbour matches too, because a compact run may have rounded the master.
  const auto mirrored = limited + (limited - rounded);
  return Lanes::if_equal(rounded, visible, master, Lanes::if_equal(mirrored, visible, master, visible));
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_clipped_gradient(const CommitWork& work, int64_t at) {
  // The two factors are applied one by one, because for huge gradients their product would underflow.
  const auto gradient = load_gradient<Lanes>(work.slot, at) * Lanes::splat(work.unscale) * Lanes::splat(work.clip);
  return work.max_value > 0 ? clamp_abs<Lanes>(gradient, work.max_value) : gradient;
}

// Muon's direction is the momentum that commit is going to store, or with Nesterov that of one more such step.
template <class Lanes>
AMPGUARD_ANYWHERE void direct_elements(const CommitWork& work, bool is_applied, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto beta1 = Lanes::splat(work.group.beta1);
  const auto term = Lanes::splat(work.group.one_minus_beta1) * load_clipped_gradient<Lanes>(work, at);
  auto direction = beta1 * load_moment<Lanes>(slot, slot.first_moment, at) + term;
  if (work.group.nesterov != 0) direction = beta1 * direction + term;
  Lanes::store_narrow(slot.direction + at, DType::kBFloat16, is_applied ? direction : Lanes::splat(0));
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
  auto first = load_moment<Lanes>(slot, slot.first_moment, at);
  auto second = load_moment<Lanes>(slot, slot.second_moment, at);
  auto gradient = load_clipped_gradient<Lanes>(work, at);
  if (group.weight_decay != 0) gradient = gradient + Lanes::splat(group.weight_decay) * weight;

  const float largest_moment = slot.is_compact != 0 ? kLargestBFloat16 : kLargestFloat;
  auto direction = gradient;
  if (slot.first_moment != nullptr) {
    // m = beta1 * m + (1 - beta1) * g
    first = Lanes::splat(group.beta1) * first + Lanes::splat(work.coefficients.one_minus_beta1) * gradient;
    if (kLimited) first = clamp_abs<Lanes>(first, largest_moment);
    direction = group.nesterov != 0 ? gradient + Lanes::splat(group.beta1) * first : first;
  }
  auto largest_second = second;
  if (slot.second_moment != nullptr) {
    // v = beta2 * v + (1 - beta2) * g^2
    second = Lanes::splat(group.beta2) * second + Lanes::splat(group.one_minus_beta2) * gradient * gradient;
    largest_second = second = Lanes::min(second, Lanes::splat(largest_moment));
    if (slot.max_second_moment != nullptr)
      largest_second = Lanes::max(second, load_moment<Lanes>(slot, slot.max_second_moment, at));
    const auto denom = Lanes::sqrt(largest_second) * Lanes::splat(work.coefficients.second_correction);
    direction = direction / (denom + Lanes::splat(group.eps));
  }
  if (slot.direction != nullptr)
    direction = Lanes::load_narrow(slot.direction + at, DType::kBFloat16) * Lanes::splat(slot.direction_scale);
  if (kLimited) direction = clamp_abs<Lanes>(direction);
  return {first, second, largest_second,
          weight * Lanes::splat(group.decay_factor) - Lanes::splat(work.coefficients.step_size) * direction};
}

// Returns 32 random bits for each element, by hashing its counter. The hash is a bijection and each step's counters
// begin at a random place, so the bits are uniform.
template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Bits noise_for(const CommitWork& work, int64_t at) {
  auto bits = Lanes::count_from(work.coefficients.noise_counter + static_cast<uint32_t>(at));
  bits = (bits ^ Lanes::high_half(bits)) * Lanes::splat_bits(0x7FEB352DU);
  bits = (bits ^ Lanes::high_half(bits)) * Lanes::splat_bits(0x846CA68BU);
  return bits ^ Lanes::high_half(bits);
}

// A compact moment is rounded stochastically: 16 bits of noise carry into the high half as often as the low half says.
template <class Lanes>
AMPGUARD_ANYWHERE void store_moment(const TensorSlot& slot, void* moment, int64_t at,
                                    const typename Lanes::Value& value, const typename Lanes::Bits& noise) {
  if (moment == nullptr) return;
  if (slot.is_compact == 0) return Lanes::store(static_cast<float*>(moment) + at, value);
  Lanes::store_high_half(static_cast<uint16_t*>(moment) + at, Lanes::to_bits(value) + noise);
}

template <class Lanes>
AMPGUARD_ANYWHERE void store_moments(const CommitWork& work, int64_t at, const Update<Lanes>& update) {
  const TensorSlot& slot = work.slot;
  const auto noise = slot.is_compact != 0 ? noise_for<Lanes>(work, at) : Lanes::splat_bits(0);
  store_moment<Lanes>(slot, slot.first_moment, at, update.first, noise & Lanes::splat_bits(0xFFFF));
  // These two share their noise, so that the largest second moment is never below the present one.
  store_moment<Lanes>(slot, slot.second_moment, at, update.second, Lanes::high_half(noise));
  store_moment<Lanes>(slot, slot.max_second_moment, at, update.largest_second, Lanes::high_half(noise));
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value step_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto weight = load_weight<Lanes>(work, at);
  const Update<Lanes> update = apply_rule<Lanes, true>(work, at, weight);
  // A weight that was not finite before the step, such as a mask's, is not clamped.
  const auto zero_if_finite = weight * Lanes::splat(0);
  auto unclamped = update.weight;
  // The low bits of a NaN could carry into its sign.
  if (slot.is_compact != 0) unclamped = Lanes::round_to(DType::kBFloat16, unclamped);
  const auto visible =
      Lanes::if_equal(zero_if_finite, Lanes::splat(0), clamp_abs<Lanes>(update.weight, work.largest_weight), unclamped);
  const auto master = slot.is_compact != 0 ? visible
                                           : Lanes::if_equal(zero_if_finite, Lanes::splat(0),
                                                             clamp_abs<Lanes>(update.weight), unclamped);
  store_moments<Lanes>(work, at, update);
  store_weight<Lanes>(slot, at, master, visible);
  return master;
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
