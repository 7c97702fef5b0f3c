#include <ATen/ops/full.h>

#include "ampguard/base/internal/deferred.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/optim/internal/stock_optimizer.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {

void StockSupplies::set_master(const at::Tensor& parameter, const at::Tensor& values) {
  Master& master = masters[identity_of(parameter)];
  master.parameter = parameter;
  master.values = values;
  if (master.entry) return;
  master.entry = keep_master_of(parameter, [&master](const at::Tensor& loaded) {
    master.values = loaded.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  });
}

void StockSupplies::save_masters(const Tensors& parameters, const StateWriter& out) const {
  Tensors found;
  for (const at::Tensor& parameter : parameters) {
    const auto master = masters.find(identity_of(parameter));
    found.push_back(master != masters.end() ? master->second.values : at::Tensor());
  }
  out.add(found);
}

Part::Restore StockSupplies::check_masters(const Tensors& parameters, const StateReader& in) {
  Tensors saved;
  for (const at::Tensor& parameter : parameters) {
    const std::string key = std::to_string(saved.size());
    saved.push_back(in.has(key) ? in.unread(key, parameter.sizes(), at::kFloat) : at::Tensor());
    if (saved.back().defined()) in.loading().masters[identity_of(parameter)] = saved.back();
    // So that there is a place for what the weight loses if it has become narrow.
    if (!saved.back().defined() && in.allowed().other_precision && is_narrow(parameter.scalar_type()) &&
        parameter.requires_grad())
      saved.back() = at::full({}, NAN, at::kFloat).expand(parameter.sizes());
  }
  return [this, parameters, saved] {
    for (size_t index = 0; index < parameters.size(); ++index) {
      masters.erase(identity_of(parameters[index]));
      if (saved[index].defined()) set_master(parameters[index], fetched(saved[index]));
    }
  };
}

}  // namespace ampguard::internal
