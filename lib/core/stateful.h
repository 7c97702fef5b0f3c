// State of your own that a checkpoint can hold.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard {

class Stateful {
 public:
  virtual ~Stateful() = default;
  virtual NamedTensors state_dict() const = 0;
  // The tensors are on the CPU. If this or another part of the load throws, it is called again with the earlier state.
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
