#include "ampguard/core/internal/libtorch_private_dispatch.h"

#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/library.h>

#include <atomic>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {

// Debug info reaches other threads together with the dispatch key. LibTorch itself never reads this kind.
struct Interception final : c10::DebugInfoBase {
  std::function<void(OperatorCall&)> interceptor;
  // A saved copy of the thread's state, such as recompute() keeps, may outlive the interceptor.
  std::atomic<bool> has_ended = false;
};

namespace {

// LibTorch reserves this key for an extension, and has no kernel for it.
constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;
thread_local const OperatorCall* running_operator = nullptr;

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::DispatchKeySet below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInterceptKey);
  auto* open = dynamic_cast<Interception*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::INFERENCE_CONTEXT));
  const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
  if (open == nullptr || open->has_ended) return op.redispatchBoxed(below, stack);
  OperatorCall call(op, below, *stack);
  open->interceptor(call);
}

struct InterceptFallback {
  InterceptFallback() {
    // A process may hold two copies of this library.
    if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kInterceptKey))
      all.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
  }

  torch::Library all{torch::Library::IMPL, "_", kInterceptKey, __FILE__, __LINE__};
};

struct OpenInterception {
  explicit OpenInterception(const std::shared_ptr<Interception>& interception)
      : info(c10::DebugInfoKind::INFERENCE_CONTEXT, interception),
        end([interception] { interception->has_ended = true; }) {}

  c10::DebugInfoGuard info;
  c10::impl::IncludeDispatchKeyGuard key{kInterceptKey};
  ScopeGuard end;
};

}  // namespace

bool may_draw(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::") && op.hasTag(at::Tag::nondeterministic_seeded) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

OperatorCall::OperatorCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values& stack)
    : op_(op), keys_(keys), stack_(stack), outer_(running_operator) {}

bool OperatorCall::is_composite() const {
  return op_.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

bool OperatorCall::is_made_of_others() const {
  return is_composite() && !op_.hasKernelForDispatchKey(c10::highestPriorityBackendTypeId(keys_));
}

bool OperatorCall::has_a_rule() const {
  return keys_.has_any(c10::autocast_dispatch_keyset) || keys_.has(kSpareDispatchKey);
}

c10::IValue* OperatorCall::argument(const char* its_name) const {
  const std::optional<int> index = op_.schema().argumentIndexWithName(its_name);
  return index ? &arguments()[*index] : nullptr;
}

void OperatorCall::as_outer(const std::function<void()>& work) {
  const c10::impl::LocalDispatchKeySet now = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard seen(now.included_, now.excluded_.remove(kInterceptKey));
  running_operator = this;
  const ScopeGuard back([this] { running_operator = outer_; });
  work();
}

void OperatorCall::run(bool shows_parts) {
  const auto pass_on = [this] { op_.redispatchBoxed(keys_, &stack_); };
  shows_parts || is_composite() ? as_outer(pass_on) : pass_on();
}

void OperatorCall::replace(const std::function<Values()>& work) {
  Values values;
  as_outer([&] { values = work(); });
  torch::jit::drop(stack_, arguments().size());
  stack_.insert(stack_.end(), values.begin(), values.end());
}

std::shared_ptr<void> intercept_operators(std::function<void(OperatorCall&)> interceptor) {
  static const InterceptFallback registered;
  const auto interception = std::make_shared<Interception>();
  interception->interceptor = std::move(interceptor);
  return std::make_shared<OpenInterception>(interception);
}

void as_plain_libtorch(const std::function<void()>& work) {
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  const at::AutoGradMode without_grad(false);
  work();
}

at::Tensor attention_by_formula(const OperatorCall& call) {
  const auto tensor = [&](const char* name) { return call.argument(name)->toTensor(); };
  auto mask = call.argument("attn_mask")->toOptional<at::Tensor>();
  if (mask && mask->defined() && mask->scalar_type() == at::kBool)
    mask = at::zeros_like(*mask, tensor("query").options()).masked_fill(mask->logical_not(), -INFINITY);
  return std::get<0>(at::_scaled_dot_product_attention_math(
      tensor("query"), tensor("key"), tensor("value"), mask, call.argument("dropout_p")->toDouble(),
      call.argument("is_causal")->toBool(), /*dropout_mask=*/std::nullopt, call.argument("scale")->toOptional<double>(),
      call.argument("enable_gqa")->toBool()));
}

c10::IValue with_each_tensor(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_each_tensor(item, replace));
  return list;
}

Tensors tensors_among(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isList())
      std::ranges::copy(tensors_among({value.toListRef().data(), value.toListRef().size()}),
                        std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace ampguard::internal
