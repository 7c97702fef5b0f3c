// SwappedWeights puts other weights into a model for the length of a scope, for example to validate on an average.
//
//   {
//     const ampguard::SwappedWeights averaged(*model, optimizer.ema_weights(*model));
//     output = model->forward(x);
//   }
//
// The fp32 masters are left alone, and the model's own weights come back bit for bit. Meanwhile those weights wait in
// host memory, and a step, a save or a load of the model is refused. If modules are wrapped, every rank has to swap.
#pragma once

#include <memory>

#include "ampguard/core/module_ref.h"
#include "ampguard/core/types.h"

namespace ampguard {

class SwappedWeights {
 public:
  // `weights` are some of the model's parameters or buffers, by name.
  [[nodiscard("a SwappedWeights without a name ends at once")]] SwappedWeights(ModuleRef model,
                                                                               const NamedTensors& weights);
  ~SwappedWeights() noexcept(false);
  SwappedWeights(const SwappedWeights&) = delete;
  SwappedWeights& operator=(const SwappedWeights&) = delete;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
