// What the parts of one load share, between the check of a file and the first change.
#pragma once

#include <functional>
#include <unordered_map>

#include "ampguard/core/load_options.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

struct Loading {
  using Action = std::function<void()>;

  // A restore that runs the user's code, and so may still refuse. All of these run before any other.
  struct Attempt {
    std::function<Action()> prepare_undo;
    Action run;
  };

  LoadOptions allowed = {};
  LoadReport report = {};
  int rank = 0;
  int ranks = 1;
  int ranks_that_saved = 1;
  std::vector<Attempt> attempts = {};
  std::vector<Action> undo = {};  // of what had to be changed in order to check, latest last
  std::vector<Action> last = {};  // restores that build on the others
  std::vector<bool*> torn = {};   // set while the other restores run, which only a failing machine can stop

  // How many groups an optimizer had before the load added some.
  std::unordered_map<const void*, size_t> own_groups = {};
  // What the optimizers saved of narrow weights, by identity_of(), for weights that now have another type.
  std::unordered_map<const void*, at::Tensor> masters = {};
};

}  // namespace ampguard::internal
