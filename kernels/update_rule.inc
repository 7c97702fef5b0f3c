// The arithmetic per element, written once over `Lanes`: one float, a GPU thread's eight, or a CPU vector.
//
// It has no include guard, and each back end includes it inside a namespace of its own after chunk_work.h,
// because CPU vector code has to be defined anew under each instruction set's compiler target.

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_gradient(const TensorSlot& slot, int64_t at) {
  if (slot.gradient_type == DType::kFloat32) return Lanes::load(static_cast<const float*>(slot.gradient) + at);
  return Lanes::load_narrow(static_cast<const uint16_t*>(slot.gradient) + at, slot.gradient_type);
}

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value load_or_zero(const float* array, int64_t at) {
  return array != nullptr ? Lanes::load(array + at) : Lanes::splat(0);
}

// Whatever is stored passes through this, so an applied step leaves nothing infinite and needs no check afterwards.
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

template <class Lanes>
AMPGUARD_ANYWHERE typename Lanes::Value step_weight(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const GroupRule& group = work.group;
  // Loads come first, so that a GPU has them in flight together.
  auto first = load_or_zero<Lanes>(slot.first_moment, at);
  auto second = load_or_zero<Lanes>(slot.second_moment, at);
  auto gradient = load_gradient<Lanes>(slot, at);
  auto weight = load_weight<Lanes>(work, at);

  // Two products: for huge gradients, unscale times clip would underflow.
  gradient = gradient * Lanes::splat(work.unscale) * Lanes::splat(work.clip);
  if (work.max_value > 0) gradient = within<Lanes>(gradient, work.max_value);
  if (group.weight_decay != 0) gradient = gradient + Lanes::splat(group.weight_decay) * weight;

  auto direction = gradient;
  if (slot.first_moment != nullptr) {
    first =
        within<Lanes>(Lanes::splat(group.first_keep) * first + Lanes::splat(work.coefficients.first_take) * gradient);
    Lanes::store(slot.first_moment + at, first);
    direction = group.nesterov != 0 ? gradient + Lanes::splat(group.first_keep) * first : first;
  }
  if (slot.second_moment != nullptr) {
    second = Lanes::splat(group.second_keep) * second + Lanes::splat(group.second_take) * gradient * gradient;
    second = Lanes::min(second, Lanes::splat(kLargestFloat));
    Lanes::store(slot.second_moment + at, second);
    if (slot.max_second_moment != nullptr) {
      second = Lanes::max(second, Lanes::load(slot.max_second_moment + at));
      Lanes::store(slot.max_second_moment + at, second);
    }
    const auto spread = Lanes::sqrt(second) * Lanes::splat(work.coefficients.second_correction);
    direction = direction / (spread + Lanes::splat(group.eps));
  }
  const auto moved =
      weight * Lanes::splat(group.weight_keep) - Lanes::splat(work.coefficients.step_size) * within<Lanes>(direction);
  // A weight that was not finite before, such as a mask's, is not the step's to hide.
  const auto zero_if_finite = weight * Lanes::splat(0);
  weight = Lanes::if_equal(zero_if_finite, Lanes::splat(0), within<Lanes>(moved), moved);

  Lanes::store(slot.master + at, weight);
  if (slot.narrow != nullptr) {
    const auto visible =
        Lanes::if_equal(zero_if_finite, Lanes::splat(0), within<Lanes>(weight, work.largest_weight), weight);
    Lanes::store_narrow(static_cast<uint16_t*>(slot.narrow) + at, slot.narrow_type, visible);
  }
  return weight;
}

template <class Lanes>
AMPGUARD_ANYWHERE void commit_elements(const CommitWork& work, int64_t at) {
  const TensorSlot& slot = work.slot;
  const auto weight = slot.gradient != nullptr ? step_weight<Lanes>(work, at) : load_weight<Lanes>(work, at);
  if (slot.average == nullptr) return;
  if (work.coefficients.average_take == 1) {
    Lanes::store(slot.average + at, weight);
  } else {
    const auto average = Lanes::load(slot.average + at);
    Lanes::store(slot.average + at,
                 average + Lanes::splat(work.coefficients.average_take) * within<Lanes>(weight - average));
  }
}
