// The options that shape a run. A checkpoint has to agree with them, and so do the ranks with each other.
#pragma once

#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class FixedOptions final : public Part {
 public:
  explicit FixedOptions(Setup& setup) : setup_(setup) {}
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  Setup& setup_;
};

// These have a line for each fact, such that "rank 1 has <line>" reads well. The second includes the first.
std::string describe_optimizer(Stepper& stepper);
std::string describe_run(const Setup& setup);

}  // namespace ampguard::internal
