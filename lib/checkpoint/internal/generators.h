// LibTorch's default generators on each rank, and the seeds that the program gave them before the run began.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class Generators {
 public:
  Generators() { note_seed(); }

  // From now on a new seed is the run's own doing, and no longer a setting of the program.
  void begin_run();
  // Building a data loader draws random numbers, and that may happen between load() and fit(). A new seed stays.
  void go_back_to_the_load();
  // Only an owner that calls the two above needs the load to be remembered.
  void remember_loads() { remembers_loads_ = true; }

  void save(const StateWriter& out, at::Device device);
  Part::Restore check(const StateReader& in);

 private:
  void note_seed();
  bool is_new(uint64_t seed, const RandomSnapshot& saved) const;

  std::vector<int64_t> seeds_;
  bool has_begun_ = false;
  bool remembers_loads_ = false;
  std::optional<RandomSnapshot> loaded_;  // from a load until the next batch
};

}  // namespace ampguard::internal
