// Some state is saved under the positions of parameters or buffers, and those change when a program reorders its
// layers. keyed_by_position() saves which tensor had each position, and a load gives the state to the tensor of that
// name.
#pragma once

#include "ampguard/checkpoint/internal/parts.h"

namespace ampguard::internal {

struct NamedPosition {
  std::string position;  // This word stands for the tensor in the part's keys.
  std::string name;      // The name is `<model>/<name>`, or empty for a tensor that is in no model.
};
using NamedPositions = std::vector<NamedPosition>;

// A parameter's position is its index in parameters_of() the optimizer. `known` holds the models' parameters.
NamedPositions numbered_parameters(const OptimizerAdapter& adapter, const NamedTensors& known);
// Lists the parameters that one of our optimizers has named after their positions, with those names as the positions.
NamedPositions unnamed_parameters(OptimizerAdapter& adapter, const NamedTensors& known);

struct PositionalKeys {
  std::vector<std::string> stems;  // A position follows one of these in a key, and reaches to the next slash.
  std::function<NamedPositions()> places;
  std::string order_key = "order";
  // The state under this key depends on the order in a way that is not known, so it is refused in another order.
  std::string opaque_key = {};
};

// The Restore of `part`, and the actions that it queues, must not refer to its reader or to the LoadContext.
SharedPart keyed_by_position(const SharedPart& part, const PositionalKeys& keys);

}  // namespace ampguard::internal
