// This header makes seeded problems that sit on the kernels' edges.
#pragma once

#include <cstdint>
#include <random>

#include "kernels/testing/rig.h"

namespace ampguard::testing {

class RandomProblem {
 public:
  explicit RandomProblem(uint64_t seed);

  const Problem& problem() const { return problem_; }
  // The gradients are finite, exact in each tensor's gradient type, and missing for some tensors but never for all.
  Gradients next_gradients();

 private:
  bool chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  int below(size_t limit) { return static_cast<int>(random_() % limit); }
  GroupSpec random_group();

  std::mt19937_64 random_;
  Problem problem_;
};

}  // namespace ampguard::testing
