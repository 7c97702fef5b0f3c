// Keeps a Trainer's ranks equal: it gives all of them rank 0's weights, and throws RankError on each if their options
// or weights come to differ. Every method is collective, and does next to nothing in one process.
#pragma once

#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class Consensus {
 public:
  explicit Consensus(Setup& setup) : setup_(setup), ranks_(setup.options.ranks.get()) {}

  void start();

  struct Turn {
    bool any_has_a_batch = false;
    bool any_has_written_counters = false;
    bool ranks_share_a_seed = false;
  };
  Turn begin_turn(bool has_a_batch, bool has_written_counters);
  bool ranks_share_a_seed();

  void compare_weights();
  // That is at each step for a small model, and for a large one so rarely that it costs a step about a million
  // elements.
  void compare_weights_if_due();

 private:
  void check_options() const;
  void copy_newcomers();

  Setup& setup_;
  Ranks* ranks_;
  Tensors known_;  // They are held, so that their addresses are not reused.
  size_t known_parameters_ = 0;
  int64_t steps_until_comparison_ = 0;
};

}  // namespace ampguard::internal
