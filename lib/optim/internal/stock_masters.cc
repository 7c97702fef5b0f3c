#include "ampguard/optim/internal/stock_masters.h"

#include <ATen/ops/full.h>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {

StockMasters::Master& StockMasters::enter(const at::Tensor& parameter) {
  Master& master = masters_[identity_of(parameter)];
  if (master.entry) return master;
  const auto set = [&master, weak = WeakTensor(parameter)](const at::Tensor& loaded) {
    const at::Tensor weight = weak.lock();
    const bool needs_one = is_narrow(weight.scalar_type()) && (master.values.defined() || weight.requires_grad());
    master.values = needs_one ? loaded.detach().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true) : at::Tensor();
  };
  const auto before_a_cast = [this, weak = WeakTensor(parameter)] {
    const at::Tensor weight = weak.lock();
    const at::Tensor values = of(weight);
    return values.defined() && is_narrow(weight.scalar_type()) ? reconciled(values.to(weight.device()), weight)
                                                               : at::Tensor();
  };
  master.entry = register_master_hooks(parameter, {.set = set, .before_a_cast = before_a_cast});
  return master;
}

void StockMasters::follow(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) enter(parameter);
  if (masters_.size() == parameters.size()) return;
  std::unordered_set<const void*> listed;
  for (const at::Tensor& parameter : parameters) listed.insert(identity_of(parameter));
  std::erase_if(masters_, [&](const auto& master) { return !listed.contains(master.first); });
}

at::Tensor StockMasters::of(const at::Tensor& parameter) const {
  const auto master = masters_.find(identity_of(parameter));
  const at::Tensor values = master != masters_.end() ? master->second.values : at::Tensor();
  return values.defined() && values.sizes() == parameter.sizes() ? values : at::Tensor();
}

void StockMasters::set(const at::Tensor& parameter, const at::Tensor& values) { enter(parameter).values = values; }

void StockMasters::save(const Tensors& parameters, const StateWriter& out) const {
  Tensors found;
  for (const at::Tensor& parameter : parameters) found.push_back(of(parameter));
  out.add(found);
}

Part::Restore StockMasters::check(const Tensors& parameters, const StateReader& in) {
  Tensors saved;
  for (const at::Tensor& parameter : parameters) {
    const std::string key = std::to_string(saved.size());
    saved.push_back(in.has(key) ? in.deferred_tensor(key, parameter.sizes(), at::kFloat) : at::Tensor());
    if (saved.back().defined()) in.context().masters[identity_of(parameter)] = saved.back();
    // So that there is a place for what the weight loses if it has become narrow.
    if (!saved.back().defined() && in.allowed().other_precision && is_narrow(parameter.scalar_type()) &&
        parameter.requires_grad())
      saved.back() = at::full({}, NAN, at::kFloat).expand(parameter.sizes());
  }
  return [this, parameters, saved] {
    for (size_t index = 0; index < parameters.size(); ++index) {
      set(parameters[index], {});  // so that the old one and the new are never both held
      if (saved[index].defined()) set(parameters[index], fetched(saved[index]));
    }
  };
}

}  // namespace ampguard::internal
