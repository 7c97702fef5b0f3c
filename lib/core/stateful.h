// An object of your own that derives from Stateful can be saved in a checkpoint.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard {

class Stateful {
 public:
  virtual ~Stateful() = default;
  virtual NamedTensors state_dict() const = 0;
  // The tensors are on the CPU. If any part of the load throws, this method is called again with the earlier state.
  virtual void load_state_dict(const NamedTensors& state) = 0;
};

namespace internal {
// A state_dict() may hand out the very tensors that its object goes on to change.
inline NamedTensors copy_of_state(const Stateful& object) {
  NamedTensors state = object.state_dict();
  for (auto& item : state) *item = item->detach().cpu().clone();
  return state;
}
}  // namespace internal

}  // namespace ampguard
