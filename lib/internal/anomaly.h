// Anomaly detection that can tell a scale that is too high from a fault in the model.
#pragma once

#include "ampguard/types.h"

namespace ampguard::internal {

// Sets LibTorch's anomaly mode, which is one for the whole process, for its scope.
class AnomalyGuard {
 public:
  explicit AnomalyGuard(bool check_nan);
  ~AnomalyGuard();
  AnomalyGuard(const AnomalyGuard&) = delete;
  AnomalyGuard& operator=(const AnomalyGuard&) = delete;

 private:
  bool was_enabled_;
  bool was_checking_;
};

bool libtorch_checks_for_nan();

// After a backward pass that kept its graph. If that left a non-finite gradient, repeats it on the unscaled `loss`
// without touching any gradient. Says what went wrong if that is non-finite too, and is otherwise empty.
std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters);

}  // namespace ampguard::internal
