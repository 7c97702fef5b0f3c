// The part of libtorch_private.h that hooks the dispatcher, to tell one thread's random draws from another's.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/libtorch_private_dispatch.h"

namespace ampguard::internal {
namespace {

// LibTorch leaves this key unused too.
constexpr c10::DispatchKey kRandomDispatchKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
AroundOperator around_random_operators = nullptr;

void run_random_operator(const c10::OperatorHandle& called, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::optional<at::Generator> given;
  for (const c10::IValue& argument : torch::jit::last(*stack, called.schema().arguments().size())) {
    if (argument.isGenerator() && argument.toGenerator().defined()) given = argument.toGenerator();
  }
  around_random_operators(given, [&] {
    called.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRandomDispatchKey), stack);
  });
}

struct RandomOperators {
  explicit RandomOperators(AroundOperator around) {
    around_random_operators = around;
    others.fallback(torch::CppFunction::makeFallthrough());
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const std::optional<c10::OperatorHandle> found = dispatcher.findSchema(name);
      if (!found || !may_draw(*found)) continue;
      const std::string full = name.overload_name.empty() ? name.name : name.name + "." + name.overload_name;
      random.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_random_operator>());
    }
  }

  torch::Library others{torch::Library::IMPL, "_", kRandomDispatchKey, __FILE__, __LINE__};
  torch::Library random{torch::Library::IMPL, "aten", kRandomDispatchKey, __FILE__, __LINE__};
};

}  // namespace

std::shared_ptr<void> wrap_random_operators(AroundOperator around) {
  static const RandomOperators registered(around);
  return std::make_shared<c10::impl::IncludeDispatchKeyGuard>(kRandomDispatchKey);
}

}  // namespace ampguard::internal
