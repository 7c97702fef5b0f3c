#include "ampguard/amp/internal/gradient_ledger.h"

#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "ampguard/base/internal/precision.h"

namespace ampguard::internal {
namespace {

// A narrow gradient is replaced by an fp32 one, which keeps what scaling saved.
void multiply(at::Tensor& gradient, const at::Tensor& factor) {
  const at::NoGradGuard no_grad;
  if (gradient.is_sparse()) {
    // Repeated rows are summed here, so that an overflow in their sum is there to be found.
    gradient = widened(gradient).coalesce().clone();
    unmerged_values(gradient).mul_(factor);
  } else if (is_narrow(gradient.scalar_type()) || !gradient.is_non_overlapping_and_dense()) {
    gradient = widened(gradient) * factor;
  } else {
    gradient.mul_(factor);
  }
}

}  // namespace

GradientLedger::Entry* GradientLedger::entry_of(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  const auto found = gradient.defined() ? entries_.find(identity_of(parameter)) : entries_.end();
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  // One that was stepped on and has since been written, as by zero_grad(false), is a new one.
  const bool rewritten =
      entry.iteration_has_ended && entry.version_when_stepped.value_or(version_of(gradient)) != version_of(gradient);
  return rewritten || (entry.gradient && !entry.gradient->is(gradient)) ? nullptr : &entry;
}

void GradientLedger::before_backward(const Tensors& leaves, const SharedVerdict& scale) {
  const std::scoped_lock lock(autograd_threads_);
  for (const at::Tensor& leaf : leaves) {
    if (const Entry* earlier = entry_of(leaf); earlier != nullptr && earlier->scale != scale) {
      const at::Tensor ratio =
          earlier->scale ? scale->next_scale() / earlier->scale->next_scale() : scale->next_scale();
      multiply(leaf.mutable_grad(), ratio.to(leaf.device()));
    }
    entries_.insert_or_assign(identity_of(leaf), Entry{.parameter = WeakTensor(leaf), .scale = scale});
  }
}

GradientLedger::Survey GradientLedger::survey(const torch::optim::Optimizer& optimizer, const SharedVerdict& scale) {
  const std::scoped_lock lock(autograd_threads_);
  Survey found;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      found.any_gradient = found.any_gradient || parameter.grad().defined();
      if (found.any_gradient && entries_.empty()) return found;
      const Entry* entry = entry_of(parameter);
      if (entry == nullptr) continue;
      found.any_known = true;
      if (entry->scale != scale) found.all_carry_the_scale = false;
      if (!entry->iteration_has_ended || !entry->version_when_stepped) found.all_are_spent = false;
    }
  }
  return found;
}

void GradientLedger::unscale(const torch::optim::Optimizer& optimizer, const Scaling& scaling) {
  const std::scoped_lock lock(autograd_threads_);
  Tensors parameters = parameters_of(optimizer);
  std::erase_if(parameters, [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
  for (const at::Tensor& parameter : parameters) {
    TORCH_CHECK(parameter.grad().device() == scaling.device, "ampguard: the scaler is on ", scaling.device,
                ", but a gradient is on ", parameter.grad().device());
    const Entry* entry = entry_of(parameter);
    TORCH_CHECK(entry == nullptr || entry->scale || entry->divisor == scaling.divisor,
                "ampguard: a gradient has already been unscaled with a count of ", entry->divisor,
                ", and now the count is ", scaling.divisor);
  }
  std::unordered_map<SharedVerdict, at::Tensor> factors;
  for (const at::Tensor& parameter : parameters) {
    const Entry* entry = entry_of(parameter);
    if (const SharedVerdict scale = entry != nullptr ? entry->scale : scaling.scale) {
      at::Tensor& factor = factors[scale];
      if (!factor.defined())
        factor = (scale->next_scale().to(at::kDouble) * scaling.divisor).reciprocal().to(at::kFloat);
      multiply(parameter.mutable_grad(), factor);
    }
    entries_.insert_or_assign(identity_of(parameter),
                              Entry{.parameter = WeakTensor(parameter), .scale = nullptr, .divisor = scaling.divisor});
  }
}

void GradientLedger::after_step(const torch::optim::Optimizer& optimizer) {
  const std::scoped_lock lock(autograd_threads_);
  if (entries_.empty()) return;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      Entry* entry = entry_of(parameter);
      if (entry == nullptr) continue;
      entry->gradient.emplace(parameter.grad());
      entry->version_when_stepped = version_of(parameter.grad());
    }
  }
}

void GradientLedger::end_iteration() {
  const std::scoped_lock lock(autograd_threads_);
  for (auto each = entries_.begin(); each != entries_.end();) {
    Entry& entry = each->second;
    const at::Tensor parameter = entry.parameter.lock();
    if (parameter.defined() && !entry.gradient) entry.gradient.emplace(parameter.grad());
    entry.iteration_has_ended = true;
    each = parameter.defined() ? std::next(each) : entries_.erase(each);
  }
}

void GradientLedger::clear() {
  const std::scoped_lock lock(autograd_threads_);
  entries_.clear();
}

}  // namespace ampguard::internal
