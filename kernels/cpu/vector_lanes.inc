// These are the CPU's vector lanes for update_rule.inc. Like that file, this one is included once for each instruction
// set, and so has no include guard.

struct VectorLanes {
  using Tag = hn::ScalableTag<float>;
  using Value = hn::Vec<Tag>;
  using Fp16 = hn::Rebind<hwy::float16_t, Tag>;
  using Bf16 = hn::Rebind<hwy::bfloat16_t, Tag>;
  using Halves = hn::Rebind<uint16_t, Tag>;
  using Words = hn::RebindToUnsigned<Tag>;
  using Bits = hn::Vec<Words>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());

  static HWY_INLINE Value widen(hn::Vec<Halves> bits, DType type) {
    return type == DType::kFloat16 ? hn::PromoteTo(Tag(), hn::BitCast(Fp16(), bits))
                                   : hn::PromoteTo(Tag(), hn::BitCast(Bf16(), bits));
  }
  static HWY_INLINE hn::Vec<Halves> narrow(Value value, DType type) {
    return type == DType::kFloat16 ? hn::BitCast(Halves(), hn::DemoteTo(Fp16(), value))
                                   : hn::BitCast(Halves(), hn::DemoteTo(Bf16(), value));
  }

  static HWY_INLINE Value splat(float value) { return hn::Set(Tag(), value); }
  static HWY_INLINE Value load(const float* from) { return hn::LoadU(Tag(), from); }
  static HWY_INLINE void store(float* to, Value value) { hn::StoreU(value, Tag(), to); }
  static HWY_INLINE Value load_narrow(const uint16_t* from, DType type) {
    return widen(hn::LoadU(Halves(), from), type);
  }
  static HWY_INLINE void store_narrow(uint16_t* to, DType type, Value value) {
    hn::StoreU(narrow(value, type), Halves(), to);
  }
  static HWY_INLINE Value round_to(DType type, Value value) { return widen(narrow(value, type), type); }

  static HWY_INLINE Value sqrt(Value value) { return hn::Sqrt(value); }
  static HWY_INLINE Value max(Value a, Value b) { return hn::Max(a, b); }
  static HWY_INLINE Value min(Value a, Value b) { return hn::Min(a, b); }
  static HWY_INLINE Value if_equal(Value a, Value b, Value then, Value otherwise) {
    return hn::IfThenElse(hn::Eq(a, b), then, otherwise);
  }

  static HWY_INLINE Bits splat_bits(uint32_t bits) { return hn::Set(Words(), bits); }
  static HWY_INLINE Bits count_from(uint32_t first) { return hn::Iota(Words(), 0) + splat_bits(first); }
  static HWY_INLINE Bits to_bits(Value value) { return hn::BitCast(Words(), value); }
  static HWY_INLINE Value from_bits(Bits bits) { return hn::BitCast(Tag(), bits); }
  static HWY_INLINE Bits high_half(Bits bits) { return hn::ShiftRight<16>(bits); }
  static HWY_INLINE Bits load_signed_half(const uint16_t* from) {
    const auto halves = hn::BitCast(hn::RebindToSigned<Halves>(), hn::LoadU(Halves(), from));
    return hn::BitCast(Words(), hn::PromoteTo(hn::RebindToSigned<Tag>(), halves));
  }
  static HWY_INLINE void store_low_half(uint16_t* to, Bits bits) {
    hn::StoreU(hn::TruncateTo(Halves(), bits), Halves(), to);
  }
  static HWY_INLINE void store_high_half(uint16_t* to, Bits bits) { store_low_half(to, high_half(bits)); }
};

template <class Vector>
struct Pair {
  Vector even;
  Vector odd;

  HWY_INLINE Pair operator+(const Pair& other) const { return {even + other.even, odd + other.odd}; }
  HWY_INLINE Pair operator-(const Pair& other) const { return {even - other.even, odd - other.odd}; }
  HWY_INLINE Pair operator*(const Pair& other) const { return {even * other.even, odd * other.odd}; }
  HWY_INLINE Pair operator/(const Pair& other) const { return {even / other.even, odd / other.odd}; }
  HWY_INLINE Pair operator^(const Pair& other) const { return {even ^ other.even, odd ^ other.odd}; }
  HWY_INLINE Pair operator&(const Pair& other) const { return {even & other.even, odd & other.odd}; }
};

// PairedLanes holds the even and the odd elements in two vectors, for the fast path of compact state. Two bf16 numbers
// share each 32-bit word, so one shift or mask widens them where they are, and no value has to change its lane.
struct PairedLanes {
  using One = VectorLanes;
  using Value = Pair<One::Value>;
  using Bits = Pair<One::Bits>;
  using AllHalves = hn::Repartition<uint16_t, One::Tag>;
  static constexpr int64_t kWidth = 2 * One::kWidth;

  static HWY_INLINE One::Bits load_words(const uint16_t* from) {
    return hn::BitCast(One::Words(), hn::LoadU(AllHalves(), from));
  }
  // Stores the low halves of `even` and the high halves of `odd`.
  static HWY_INLINE void store_words(uint16_t* to, One::Bits even, One::Bits odd) {
    hn::StoreU(hn::OddEven(hn::BitCast(AllHalves(), odd), hn::BitCast(AllHalves(), even)), AllHalves(), to);
  }

  static HWY_INLINE Value splat(float value) { return {One::splat(value), One::splat(value)}; }
  static HWY_INLINE Value load(const float* from) {
    const One::Value low = One::load(from);
    const One::Value high = One::load(from + One::kWidth);
    return {hn::ConcatEven(One::Tag(), high, low), hn::ConcatOdd(One::Tag(), high, low)};
  }
  static HWY_INLINE void store(float* to, const Value& value) {
    hn::StoreInterleaved2(value.even, value.odd, One::Tag(), to);
  }
  static HWY_INLINE Value load_narrow(const uint16_t* from, DType /*always bf16*/) {
    const One::Bits words = load_words(from);
    return from_bits({hn::ShiftLeft<16>(words), words & One::splat_bits(0xFFFF0000U)});
  }

  static HWY_INLINE Value sqrt(const Value& value) { return {One::sqrt(value.even), One::sqrt(value.odd)}; }
  static HWY_INLINE Value max(const Value& a, const Value& b) {
    return {One::max(a.even, b.even), One::max(a.odd, b.odd)};
  }
  static HWY_INLINE Value min(const Value& a, const Value& b) {
    return {One::min(a.even, b.even), One::min(a.odd, b.odd)};
  }

  static HWY_INLINE Bits splat_bits(uint32_t bits) { return {One::splat_bits(bits), One::splat_bits(bits)}; }
  static HWY_INLINE Bits count_from(uint32_t first) {
    const One::Bits steps = hn::ShiftLeft<1>(One::count_from(0));
    return Bits{steps, steps + One::splat_bits(1)} + splat_bits(first);
  }
  static HWY_INLINE Bits to_bits(const Value& value) { return {One::to_bits(value.even), One::to_bits(value.odd)}; }
  static HWY_INLINE Value from_bits(const Bits& bits) { return {One::from_bits(bits.even), One::from_bits(bits.odd)}; }
  static HWY_INLINE Bits high_half(const Bits& bits) { return {One::high_half(bits.even), One::high_half(bits.odd)}; }
  static HWY_INLINE Bits load_signed_half(const uint16_t* from) {
    const auto words = hn::BitCast(hn::RebindToSigned<One::Tag>(), load_words(from));
    return {hn::BitCast(One::Words(), hn::ShiftRight<16>(hn::ShiftLeft<16>(words))),
            hn::BitCast(One::Words(), hn::ShiftRight<16>(words))};
  }
  static HWY_INLINE void store_low_half(uint16_t* to, const Bits& bits) {
    store_words(to, bits.even, hn::ShiftLeft<16>(bits.odd));
  }
  static HWY_INLINE void store_high_half(uint16_t* to, const Bits& bits) {
    store_words(to, One::high_half(bits.even), bits.odd);
  }
};
