// This optimizer follows PyTorch's documented update rules in plain doubles, and shares no code with the kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/testing/rig.h"

namespace ampguard::testing {

class Fp64Optimizer {
 public:
  struct Tensor {
    std::vector<double> weights;
    std::vector<double> first;
    std::vector<double> second;
    std::vector<double> largest_second;
    std::vector<double> average;
    int64_t steps = 0;
  };

  explicit Fp64Optimizer(Problem problem);

  // The result is the gradients' norm. The gradients must be finite.
  double step(const Gradients& gradients);
  const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  Problem problem_;
  std::vector<Tensor> tensors_;
};

}  // namespace ampguard::testing
