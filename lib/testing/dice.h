// The property tests draw their inputs from here, so that each trial follows from its seed alone.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

namespace ampguard::testing {

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937 random_;
};

// The count of trials is AMPGUARD_FAULT_RUNS, or 200. A test whose trials are slow takes a share of that.
inline int runs_wanted() {
  const char* wanted = std::getenv("AMPGUARD_FAULT_RUNS");
  const int runs = wanted != nullptr ? std::stoi(wanted) : 200;
  EXPECT_GT(runs, 0);
  return runs;
}

}  // namespace ampguard::testing
