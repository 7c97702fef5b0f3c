#include "ampguard/amp/internal/gradient_ledger.h"

#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/capture.h"
#include "ampguard/base/internal/look_ahead.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/base/internal/precision.h"

namespace ampguard::internal {
namespace {

// A narrow gradient is replaced by an fp32 one, which keeps what scaling saved.
void multiply(at::Tensor& gradient, Bulk& by) {
  const at::NoGradGuard no_grad;
  if (gradient.is_sparse()) {
    refuse_capture(gradient.device(), "a sparse gradient", "Its number of rows changes from step to step.");
    // Repeated rows are summed here, so that an overflow in their sum is there to be found.
    gradient = widened(gradient).coalesce().clone();
    by.multiply(unmerged_values(gradient));
  } else if (is_narrow(gradient.scalar_type()) || !gradient.is_non_overlapping_and_dense()) {
    gradient = by.product(gradient);
  } else {
    by.multiply(gradient);
  }
}

// Each replay would convert it again.
void refuse_old_scale_in_capture(at::Device device) {
  refuse_capture(device, "the use of a gradient that was left over from an earlier loss scale",
                 "Step on it or clear it before the first capture.");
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
      if (earlier->iteration_has_ended) refuse_old_scale_in_capture(leaf.device());
      const at::Tensor ratio =
          earlier->scale ? scale->next_scale() / earlier->scale->next_scale() : scale->next_scale();
      Bulk by_ratio(ratio.to(leaf.device()));
      multiply(leaf.mutable_grad(), by_ratio);
      by_ratio.launch();
    }
    entries_.insert_or_assign(identity_of(leaf), Entry{.parameter = WeakTensor(leaf), .scale = scale});
  }
}

GradientLedger::Survey GradientLedger::survey(const torch::optim::Optimizer& optimizer, const SharedVerdict& scale) {
  const std::scoped_lock lock(autograd_threads_);
  Survey found;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      look_ahead(parameter, group.params());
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
    if (entry != nullptr && entry->iteration_has_ended) refuse_old_scale_in_capture(scaling.device);
    TORCH_CHECK(entry == nullptr || entry->scale || entry->divisor == scaling.divisor,
                "ampguard: a gradient has already been unscaled with a count of ", entry->divisor,
                ", and now the count is ", scaling.divisor);
  }
  std::unordered_map<SharedVerdict, Bulk> by_scale;
  // After an error too, for the gradients that are by then recorded as unscaled.
  const OnExit launch([&] {
    for (auto& [scale, bulk] : by_scale) bulk.launch();
  });
  for (const at::Tensor& parameter : parameters) {
    const Entry* entry = entry_of(parameter);
    if (const SharedVerdict scale = entry != nullptr ? entry->scale : scaling.scale) {
      if (!by_scale.contains(scale)) {
        at::Tensor factor = (scale->next_scale().to(at::kDouble) * scaling.divisor).reciprocal().to(at::kFloat);
        if (scaling.only_if_finite.defined()) factor = factor.where(scaling.only_if_finite.isfinite(), 1);
        by_scale.emplace(scale, Bulk(factor));
      }
      const at::Tensor before = parameter.grad();
      multiply(parameter.mutable_grad(), by_scale.at(scale));
      if (scale->is_of_graphs() && !parameter.grad().is_same(before)) replaced_.emplace_back(parameter, before);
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
      look_ahead(parameter, group.params());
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
    const bool is_new = !std::exchange(entry.iteration_has_ended, true);
    // A step has just seen the parameter, and noted its gradient.
    if (is_new && entry.version_when_stepped) {
      ++each;
      continue;
    }
    const at::Tensor parameter = entry.parameter.lock();
    if (parameter.defined() && !entry.gradient) entry.gradient.emplace(parameter.grad());
    if (is_new && parameter.defined() && parameter.grad().defined())
      entry.version_when_left = version_of(parameter.grad());
    each = parameter.defined() ? std::next(each) : entries_.erase(each);
  }
}

void GradientLedger::hold_for_graphs(const SharedVerdict& before, const SharedVerdict& held) {
  const std::scoped_lock lock(autograd_threads_);
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = item.second;
    const at::Tensor parameter = entry.parameter.lock();
    if (!parameter.defined() || entry_of(parameter) == nullptr || entry.version_when_stepped) return true;
    return entry.version_when_left && entry.version_when_left != version_of(parameter.grad());
  });
  for (auto& [identity, entry] : entries_) {
    if (entry.scale == before) entry = {.parameter = entry.parameter, .scale = held, .gradient = entry.gradient};
  }
}

void GradientLedger::carry_over(const SharedVerdict& held, const SharedVerdict& next) {
  const std::scoped_lock lock(autograd_threads_);
  const at::NoGradGuard no_grad;
  for (auto& [identity, entry] : entries_) {
    // One from before the first capture keeps a scale of its own.
    if (entry.version_when_stepped || entry.iteration_has_ended) continue;
    const at::Tensor parameter = entry.parameter.lock();
    if (!parameter.defined() || entry_of(parameter) == nullptr) continue;
    const at::Tensor ratio = entry.scale ? next->next_scale() / held->next_scale() : next->next_scale() * entry.divisor;
    const at::Tensor& gradient = parameter.grad();
    (gradient.is_sparse() ? unmerged_values(gradient) : gradient).mul_(ratio.to(gradient.device()));
    if (capture_on(gradient.device()) != 0) carried_in_graphs_.push_back(gradient);
    entry = {.parameter = entry.parameter, .scale = held};
  }
}

void GradientLedger::end_iteration_with_graphs() {
  const std::scoped_lock lock(autograd_threads_);
  const at::NoGradGuard no_grad;
  for (const auto& [parameter, before] : std::exchange(replaced_, {})) {
    const Entry* entry = entry_of(parameter);
    if (entry == nullptr || before.is_sparse()) continue;
    // It awaits its step, or has been cleared since.
    if (entry->version_when_stepped != version_of(parameter.grad())) before.copy_(parameter.grad());
    parameter.mutable_grad() = before;
  }
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = item.second;
    const at::Tensor parameter = entry.parameter.lock();
    const bool was_abandoned = !entry.scale && !entry.iteration_has_ended;
    return !parameter.defined() || entry_of(parameter) == nullptr || entry.version_when_stepped || was_abandoned;
  });
}

void GradientLedger::clear() {
  const std::scoped_lock lock(autograd_threads_);
  entries_.clear();
}

}  // namespace ampguard::internal
