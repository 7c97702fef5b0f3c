// Keeps a Trainer's ranks equal. It gives all of them rank 0's weights, and throws RankError on each if their options
// or weights come to differ. All ranks call each method together, and in one process the methods do next to nothing.
#pragma once

#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

class RankConsistency {
 public:
  // The constructor checks the options for several ranks, and broadcasts rank 0's weights.
  explicit RankConsistency(const TrainerContext& context);

  // In an iteration, each rank runs one micro-batch, or none if its data has ended.
  struct Iteration {
    bool any_has_a_batch = false;
    bool any_has_written_counters = false;
    bool ranks_share_a_seed = false;
  };
  Iteration begin_iteration(bool has_a_batch, bool has_written_counters);
  bool ranks_share_a_seed();

  void compare_weights();
  // A comparison is due at each step for a small model, and for a large one so rarely that it reads about a million
  // elements a step on average.
  void compare_weights_if_due();

 private:
  void check_options() const;
  void compare_options() const;
  void broadcast_new_tensors();

  const TrainerContext& context_;
  Ranks* ranks_ = context_.options.ranks.get();
  Tensors known_;  // These tensors have been broadcast. Holding them keeps their addresses from being reused.
  size_t known_parameters_ = 0;
  int64_t steps_until_comparison_ = 0;
};

}  // namespace ampguard::internal
