// Keeps a Trainer's ranks equal: it gives all of them rank 0's weights, and throws RankError on each if their options
// or weights come to differ. Every method is collective, and does next to nothing in one process.
#pragma once

#include "ampguard/train/internal/parallel_plan.h"

namespace ampguard::internal {

// The ranks compare each option to this many digits.
inline constexpr int kDigitsCompared = 15;
// It gives a line for each of the optimizer's options.
std::string describe_optimizer(OptimizerAdapter& adapter);

class Consensus {
 public:
  // `describe_run` gives a line for each fact on which the ranks have to agree, such that "rank 1 has <line>" reads
  // well.
  Consensus(const ParallelPlan& plan, std::function<std::string()> describe_run)
      : plan_(plan), ranks_(plan.ranks.get()), describe_run_(std::move(describe_run)) {}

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

  const ParallelPlan& plan_;
  Ranks* ranks_;
  std::function<std::string()> describe_run_;
  Tensors known_;  // They are held, so that their addresses are not reused.
  size_t known_parameters_ = 0;
  int64_t steps_until_comparison_ = 0;
};

}  // namespace ampguard::internal
