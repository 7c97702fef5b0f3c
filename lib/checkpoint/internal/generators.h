// Saves and loads LibTorch's default generators on each rank. The seeds that the program set before training began are
// saved too, so that a load can see when the program has chosen a new seed, and leave that one in force.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class Generators {
 public:
  Generators() { note_seed(); }

  // After this call, a new seed counts as something that training did, and not as a setting of the program.
  void begin_training();
  // Sets the generators to what the last load gave them, unless the program has set a new seed since. fit() needs this
  // because building a data loader draws random numbers, and that may happen between load() and fit().
  void restore_loaded_state();
  // Only an owner that calls begin_training() and restore_loaded_state() needs loads to be remembered.
  void remember_loads() { remembers_loads_ = true; }

  void save(const StateWriter& out, at::Device device);
  Part::Restore check(const StateReader& in);

 private:
  void note_seed();
  bool is_new_seed(uint64_t seed, const RandomSnapshot& saved) const;

  std::vector<int64_t> seeds_;
  bool has_begun_ = false;
  bool remembers_loads_ = false;
  std::optional<RandomSnapshot> loaded_;  // This is set from a load until the next batch.
};

}  // namespace ampguard::internal
