// This file finds a place for an optimizer's adapter, because LibTorch's class has no member for one.
#include <torch/optim.h>

#include "ampguard/optim/internal/fused_optimizer.h"
#include "ampguard/optim/internal/stock_combination.h"

namespace ampguard::internal {
namespace {

struct AdapterSlot {
  std::shared_ptr<StockAdapter> adapter = nullptr;
};

// The slot hides in the optimizer's defaults, which it owns and never replaces. A clone of them is a plain `Options`.
template <class Options>
struct DefaultsWithSlot final : Options, AdapterSlot {
  explicit DefaultsWithSlot(std::unique_ptr<torch::optim::OptimizerOptions> given)
      : Options(dynamic_cast<const Options&>(*given)), replaced(std::move(given)) {}

  std::unique_ptr<torch::optim::OptimizerOptions> replaced;  // The program may still hold a reference to these.
};

template <class... Known>
AdapterSlot* slot_in_defaults(torch::optim::Optimizer& optimizer) {
  std::unique_ptr<torch::optim::OptimizerOptions>& defaults = defaults_of(optimizer);
  const auto give_slot = [&]<class Options>(const torch::optim::OptimizerOptions* now) {
    if (now != nullptr && typeid(*now) == typeid(Options))
      defaults = std::make_unique<DefaultsWithSlot<Options>>(std::move(defaults));
  };
  (give_slot.template operator()<Known>(defaults.get()), ...);
  return dynamic_cast<AdapterSlot*>(defaults.get());
}

// A program's own class of options cannot be derived from here, so such an optimizer's first parameter holds the slot.
AdapterSlot& slot_in_first_parameter(const at::Tensor& parameter, torch::optim::Optimizer& optimizer) {
  using Slots = std::map<std::pair<const void*, const void*>, AdapterSlot>;
  std::shared_ptr<void>& slots = GradientState::of(parameter)->adapter;
  if (!slots) slots = std::make_shared<Slots>();
  return (*std::static_pointer_cast<Slots>(slots))[{&optimizer, defaults_of(optimizer).get()}];
}

// The result is null for an optimizer that has neither LibTorch's options nor a parameter.
AdapterSlot* slot_of(torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  AdapterSlot* slot = slot_in_defaults<optim::SGDOptions, optim::AdamOptions, optim::AdamWOptions,
                                       optim::AdagradOptions, optim::RMSpropOptions, optim::LBFGSOptions>(optimizer);
  if (slot != nullptr) return slot;
  const Tensors parameters = parameters_of(optimizer);
  return parameters.empty() ? nullptr : &slot_in_first_parameter(parameters.front(), optimizer);
}

}  // namespace

std::shared_ptr<StockAdapter> take_adapter_of(torch::optim::Optimizer& optimizer) {
  AdapterSlot* slot = slot_of(optimizer);
  return slot != nullptr && slot->adapter ? std::move(slot->adapter) : std::make_shared<StockAdapter>(optimizer);
}

std::shared_ptr<OptimizerAdapter> adapter_of(torch::optim::Optimizer& optimizer) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer))
    return {std::shared_ptr<void>(), &FusedOptimizer::behind(*ours)};
  if (auto* combined = dynamic_cast<CombinedStockOptimizer*>(&optimizer)) return CombinedAdapter::behind(*combined);
  AdapterSlot temporary;
  AdapterSlot* slot = slot_of(optimizer);
  if (slot == nullptr) slot = &temporary;
  if (!slot->adapter) slot->adapter = std::make_shared<StockAdapter>(optimizer);
  slot->adapter->follow(optimizer);
  return slot->adapter;
}

std::shared_ptr<OptimizerAdapter> steppable_adapter_of(torch::optim::Optimizer& optimizer) {
  TORCH_CHECK_VALUE(dynamic_cast<torch::optim::LBFGS*>(&optimizer) == nullptr,
                    "ampguard: LBFGS steps with a closure, which neither a GradScaler nor a Trainer takes");
  return adapter_of(optimizer);
}

}  // namespace ampguard::internal
