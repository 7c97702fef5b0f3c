// This file has the Autocast guard and the rules that LibTorch lacks: CUDA's rules for the CPU, bf16 RNNs for CUDA, and
// rules for masks and indexed copies on both.
#include "ampguard/amp/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ampguard/amp/internal/operator_rules.h"
#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

using c10::DispatchKey;

// These are LibTorch's own lists for CUDA, so that the CPU follows them in each release.
#define AMPGUARD_OPERATOR(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
constexpr std::array kInNarrow = {AT_FORALL_LOWER_PRECISION_FP(AMPGUARD_OPERATOR)};
constexpr std::array kInFp32 = {AT_FORALL_FP32(AMPGUARD_OPERATOR)
                                    AT_FORALL_FP32_SET_OPT_DTYPE(AMPGUARD_OPERATOR) "norm.Scalar",
                                "norm.ScalarOpt_dim", "norm.names_ScalarOpt_dim"};
constexpr std::array kInWidest = {AT_FORALL_PROMOTE(AMPGUARD_OPERATOR)};
#undef AMPGUARD_OPERATOR

// LibTorch's fp32 list lacks the sparse operators, and in older releases rms_norm.
constexpr std::array kAlsoInFp32 = {"rms_norm", "_sparse_softmax.int", "_sparse_log_softmax.int"};

// These operators also need all arguments in one type. They run under LibTorch's CPU autocast, which widens less, so
// they have to run under an Autocast too.
constexpr std::array kAlsoInWidest = {"index_add",          "index_reduce", "lerp.Scalar", "lerp.Tensor", "put",
                                      "scatter_reduce.two", "inner",        "heaviside",   "isclose",     "allclose"};
constexpr std::array kInTheirTargetsType = {"index_add_", "index_reduce_", "lerp_.Scalar",        "lerp_.Tensor",
                                            "put_",       "scatter_add_",  "scatter_reduce_.two", "addmm_",
                                            "addmv_",     "baddbmm_"};

// These operators copy chosen elements, as into a KV cache. They refuse mixed types on any device, though copy_ does
// not, and it is autocast that chooses the type of their source.
constexpr std::array kIndexedCopies = {"index_copy", "masked_scatter", "scatter.src"};
constexpr std::array kIndexedCopiesInPlace = {"index_copy_", "index_put_", "masked_scatter_", "scatter_.src"};

// These operators put a constant, such as attention's -1e9, where a mask says. The result has their one floating
// tensor's type.
constexpr std::array kMaskedFills = {"masked_fill.Scalar", "masked_fill_.Scalar", "where.ScalarSelf",
                                     "where.ScalarOther"};

// The open guards are kept as debug info and not in a thread_local, because at::ThreadLocalState carries that to other
// threads together with the rest of the autocast state. LibTorch itself never reads this kind of debug info.
struct OpenGuards final : c10::DebugInfoBase {
  c10::DispatchKeySet keys;
};

c10::DispatchKeySet guarded_keys() {
  const auto* open = dynamic_cast<const OpenGuards*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
  return open != nullptr ? open->keys : c10::DispatchKeySet();
}

// A policy returns the type to run an operator in, or none to leave it alone.
using Policy = std::optional<at::ScalarType> (*)(Arguments);

std::optional<at::ScalarType> narrow(Arguments /*arguments*/) { return at::autocast::get_autocast_dtype(at::kCPU); }
std::optional<at::ScalarType> fp32(Arguments /*arguments*/) { return at::kFloat; }

std::optional<at::ScalarType> widest(Arguments arguments) {
  std::optional<at::ScalarType> type;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !is_eligible(argument.toTensor())) continue;
    type = c10::promoteTypes(type.value_or(argument.toTensor().scalar_type()), argument.toTensor().scalar_type());
  }
  return type;
}

std::optional<at::ScalarType> of_target(Arguments arguments) {
  const at::Tensor& target = arguments.front().toTensor();
  return is_eligible(target) ? std::optional(target.scalar_type()) : std::nullopt;
}

template <DispatchKey kKey, Policy kPolicy>
void rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto type = guarded_keys().has(kKey) ? kPolicy(top_of(*stack, op.schema().arguments().size())) : std::nullopt;
  if (type) {
    call_in(*type, kKey, op, stack);
  } else {
    pass_on(kKey, op, keys, stack);
  }
}

c10::Scalar saturated(const c10::Scalar& constant, at::ScalarType type) {
  if (constant.isSymbolic() || constant.isComplex()) return constant;
  const double largest = type == at::kHalf ? static_cast<float>(std::numeric_limits<at::Half>::max())
                                           : static_cast<float>(std::numeric_limits<at::BFloat16>::max());
  const double value = constant.toDouble();
  return std::isfinite(value) && std::abs(value) > largest ? std::copysign(largest, value) : constant;
}

// A constant that was chosen for fp32 may not fit the type that autocast has given the tensor. LibTorch refuses it or
// makes it infinite, and the softmax of a row of -inf is NaN. The type's largest value masks as well, and stays finite.
template <DispatchKey kKey>
void saturating_rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = top_of(*stack, op.schema().arguments().size());
  const auto filled = std::ranges::find_if(arguments, [](const c10::IValue& argument) {
    return argument.isTensor() && is_narrow(argument.toTensor().scalar_type());
  });
  if (filled != arguments.end() && guarded_keys().has(kKey)) {
    for (c10::IValue& argument : arguments) {
      if (argument.isScalar()) argument = saturated(argument.toScalar(), filled->toTensor().scalar_type());
    }
  }
  pass_on(kKey, op, keys, stack);
}

template <DispatchKey kKey>
void add_rules_for_any_device(torch::Library& library) {
  add_rule<rule<kKey, fp32>>(library, kKey, kAlsoInFp32);
  add_rule<rule<kKey, widest>>(library, kKey, kIndexedCopies);
  add_rule<rule<kKey, of_target>>(library, kKey, kIndexedCopiesInPlace);
  add_rule<saturating_rule<kKey>>(library, kKey, kMaskedFills);
}

// LibTorch runs cuDNN's RNNs in fp16 even under bf16 autocast, where no loss scale keeps their gradients from
// vanishing. They run in their weights' own type instead, which also keeps the weights in cuDNN's layout.
void cuda_rnn_rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!guarded_keys().has(DispatchKey::AutocastCUDA) || at::autocast::get_autocast_dtype(at::kCUDA) != at::kBFloat16) {
    pass_on(DispatchKey::AutocastCUDA, op, keys, stack);
    return;
  }
  const c10::IValue& weights =
      top_of(*stack, op.schema().arguments().size())[*op.schema().argumentIndexWithName("params")];
  call_in(weights.toTensorVector().at(0).scalar_type(), DispatchKey::AutocastCUDA, op, stack);
  cast_all(top_of(*stack, op.schema().returns().size()), at::kBFloat16);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutocastCPU, library) {
  // This call also keeps any_precision_rules.cc in a program that links the library statically.
  register_rules_for_any_precision();
  constexpr DispatchKey kCpu = DispatchKey::AutocastCPU;
  // Left alone, LibTorch picks oneDNN for an fp32 input and only then casts to a type that oneDNN may not have.
  add_rule<rule<kCpu, narrow>>(library, kCpu, kRnns);
  add_rule<rule<kCpu, narrow>>(library, kCpu, kInNarrow);
  add_rule<rule<kCpu, fp32>>(library, kCpu, kInFp32);
  add_rule<rule<kCpu, widest>>(library, kCpu, kInWidest);
  add_rule<rule<kCpu, widest>>(library, kCpu, kAlsoInWidest);
  add_rule<rule<kCpu, of_target>>(library, kCpu, kInTheirTargetsType);
  add_rules_for_any_device<kCpu>(library);
}

TORCH_LIBRARY_IMPL(aten, AutocastCUDA, library) {
  add_rule<cuda_rnn_rule>(library, DispatchKey::AutocastCUDA, kRnns);
  add_rules_for_any_device<DispatchKey::AutocastCUDA>(library);
}

}  // namespace ampguard::internal

namespace ampguard {
namespace {

// Autograd's CUDA threads take over autocast from the caller of backward(), but not the switch for its cache. They
// do take over observers of operators, so this pair turns the cache off around each operator there.
std::unique_ptr<at::ObserverContext> pause_cache(const at::RecordFunction& /*op*/) {
  if (!at::autocast::is_autocast_cache_enabled()) return nullptr;
  at::autocast::set_autocast_cache_enabled(false);
  struct Paused : at::ObserverContext {};
  return std::make_unique<Paused>();
}

void resume_cache(const at::RecordFunction& /*op*/, at::ObserverContext* paused) {
  if (paused != nullptr) at::autocast::set_autocast_cache_enabled(true);
}

}  // namespace

Autocast::Autocast(c10::Device device, c10::ScalarType dtype) : device_type_(internal::resolve_device(device).type()) {
  const bool enable = internal::is_narrow(dtype);
  AMPGUARD_CHECK_OPTION(enable || dtype == at::kFloat, "Autocast's dtype", dtype, "Half, BFloat16 or Float");
  was_enabled_ = at::autocast::is_autocast_enabled(device_type_);
  was_caching_ = at::autocast::is_autocast_cache_enabled();
  previous_dtype_ = at::autocast::get_autocast_dtype(device_type_);

  at_any_precision_ = internal::with_spare_dispatch_key();
  auto open = std::make_shared<internal::OpenGuards>();
  open->keys = internal::guarded_keys().add(at::autocast::get_autocast_dispatch_key_from_device_type(device_type_));
  rules_.emplace(c10::DebugInfoKind::PRODUCER_INFO, std::move(open));
  // LibTorch's cache goes stale after a step, is shared between threads, and ignores a change of dtype.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_enabled(device_type_, enable);
  if (enable) at::autocast::set_autocast_dtype(device_type_, dtype);
  if (enable && device_type_ == at::kCUDA) {
    cache_callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(pause_cache, resume_cache).scopes({at::RecordScope::FUNCTION}));
  }
}

Autocast::~Autocast() {
  if (cache_callback_) at::removeCallback(*cache_callback_);
  at::autocast::set_autocast_dtype(device_type_, previous_dtype_);
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace ampguard
