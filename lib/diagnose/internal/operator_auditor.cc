#include "ampguard/diagnose/internal/operator_auditor.h"

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

// A rule of autocast casts an operator's arguments and calls it again. Only that second call is the kernel's.
struct RunningKernel {
  const std::string& name;
  bool was_called_again = false;
};
thread_local RunningKernel* running_kernel = nullptr;

bool only_allocates(const OperatorCall& call) {
  return call.name().starts_with("aten::") && call.name().find("empty") != std::string::npos;
}

// Such an operator makes a view, or changes a tensor's shape or place.
bool computes_nothing(const OperatorCall& call) {
  const auto& results = call.op().schema().returns();
  const bool is_a_view = !results.empty() && results[0].alias_info() != nullptr && !call.op().schema().is_mutable();
  return is_a_view || call.op().hasTag(at::Tag::inplace_view) || call.name().ends_with("unsafe_view") ||
         call.name().starts_with("aten::unsafe_split") || call.name().ends_with("rnn_flatten_weight");
}

}  // namespace

void OperatorAuditor::run(OperatorCall& call, std::optional<size_t> traced) {
  if (running_kernel != nullptr && running_kernel->name != call.name()) return call.run();
  if (running_kernel != nullptr) running_kernel->was_called_again = true;
  if (call.is_made_of_others() || computes_nothing(call)) return call.run();
  const AuditedCall audited{.operation = call.name(), .in_backward = ThisPass::node().has_value(), .traced = traced};
  if (only_allocates(call)) {
    call.run();
    return note_allocation(call, audited);
  }
  note_writes(call);
  run_kernel(call, audited);
}

void OperatorAuditor::run_kernel(OperatorCall& call, AuditedCall audited) {
  const OperatorCall::Values given(call.arguments().begin(), call.arguments().end());
  std::optional<KernelCall> kept;
  as_plain_libtorch([&] { kept.emplace(call); });
  RunningKernel kernel{.name = call.name()};
  {
    const ScopeGuard back([outer = std::exchange(running_kernel, &kernel)] { running_kernel = outer; });
    call.run(/*shows_parts=*/call.has_a_rule());
  }
  if (kernel.was_called_again || !kept) return;

  OperatorCall::Values results(call.results().begin(), call.results().end());
  for (const size_t index : kept->hidden_results()) results.push_back(given[index]);
  as_plain_libtorch([&] {
    const std::optional<CallCheck> check = check_against_fp64(*kept, results, tolerance_);
    if (!check) return;
    audited.check = *check;
    const std::scoped_lock lock(mutex_);
    calls_.push_back(audited);
  });
}

// A custom function runs with gradients off. LibTorch's own code also fills tensors through pointers, with constants.
void OperatorAuditor::note_allocation(const OperatorCall& call, AuditedCall audited) {
  const std::optional<GraphNode> node = ThisPass::node();
  if (!call.is_outermost() || (node ? !node->is_custom_function() : at::GradMode::is_enabled())) return;
  audited.check.unchecked = Unchecked::kOwnKernel;
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& tensor : tensors_among(call.results())) {
    if (can_have_gradient(tensor) && tensor.has_storage() && tensor.numel() > 0)
      unfilled_.try_emplace(identity_of_memory(tensor), Unfilled{.memory = weak_memory_of(tensor), .call = audited});
  }
}

void OperatorAuditor::note_writes(const OperatorCall& call) {
  const std::scoped_lock lock(mutex_);
  for (size_t index = 0; !unfilled_.empty() && index < call.arguments().size(); ++index) {
    const c10::AliasInfo* alias = call.op().schema().arguments()[index].alias_info();
    if (alias == nullptr || !alias->isWrite()) continue;
    for (const at::Tensor& tensor : tensors_among(call.arguments().subspan(index, 1))) {
      if (tensor.has_storage()) unfilled_.erase(identity_of_memory(tensor));
    }
  }
}

std::vector<AuditedCall> OperatorAuditor::take_calls() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [memory, unfilled] : std::exchange(unfilled_, {})) calls_.push_back(unfilled.call);
  return std::exchange(calls_, {});
}

}  // namespace ampguard::internal
