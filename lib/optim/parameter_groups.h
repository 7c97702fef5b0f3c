// These functions sort a model's parameters into an optimizer's groups by their names and shapes.
//
//   ampguard::AdamW optimizer(ampguard::group_parameters(model->named_parameters()), {.weight_decay = 0.1});
//
// A pattern matches a whole name or the module in front of it, and `*` stands for any text. So "head" and "head.*" both
// match "head.weight". `|` separates alternatives. A pattern or an alternative that matches nothing is refused. A tied
// parameter matches by any of its names.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "ampguard/optim/optimizers.h"

namespace ampguard {

struct GroupingOptions {
  // Parameters that have fewer than 2 axes, as a norm's do, or are named "bias" get no weight decay unless this is set.
  bool decay_vectors = false;
  std::vector<std::string> no_decay = {};  // The parameters that match get no weight decay either.
  // A parameter gets the options of the first pattern here that it matches, but the two options above have the last
  // word on its weight decay.
  std::vector<std::pair<std::string, GroupOptions>> by_name = {};
  // `layers` lists a pattern for each layer, from the input on. In "blocks.#", the `#` stands for a number, and each
  // number is a layer. Parameters in no layer keep their rate, the last layer gets it times `layer_decay`, the one
  // before that times its square, and so on.
  std::vector<std::string> layers = {};
  double layer_decay = 1;
};

// Parameters share a group if they have the same layer and the same entry of `by_name`, and all or none of them decay.
// The groups go from the output to the input. Their order depends neither on the options' values nor on what is frozen.
ParameterGroups group_parameters(const NamedTensors& parameters, const GroupingOptions& options = {});

struct MuonSplit {
  NamedTensors matrices;
  NamedTensors rest;
};

// `matrices` gets the parameters that Muon takes, except for the tables of embeddings, whatever is tied to those, and
// the matches of `excluded`, such as a head that is not tied. Norms and biases are in `rest` whatever their shape.
MuonSplit split_for_muon(ModuleRef model, const std::vector<std::string>& excluded = {});

}  // namespace ampguard
