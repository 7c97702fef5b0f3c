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

// It has a line for each fact on which the ranks have to agree.
std::string describe_run(const Setup& setup);

}  // namespace ampguard::internal
