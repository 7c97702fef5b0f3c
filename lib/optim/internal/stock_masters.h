// fp32 masters for the narrow parameters of a torch::optim optimizer. On the narrow values themselves, LibTorch's Adam
// gives NaN in fp16 and loses its updates in bf16.
#pragma once

#include <unordered_map>

#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class StockMasters {
 public:
  // From now on these are the parameters, and a load or a cast of one reaches its master.
  void follow(const Tensors& parameters);

  // Undefined if it has none.
  at::Tensor of(const at::Tensor& parameter) const;
  void set(const at::Tensor& parameter, const at::Tensor& values);

  // Of `parameters`, by position.
  void save(const Tensors& parameters, const StateWriter& out) const;
  Part::Restore check(const Tensors& parameters, const StateReader& in);

 private:
  struct Master {
    at::Tensor values;
    std::shared_ptr<void> entry;  // in the directory through which load_weights() finds it
  };

  Master& enter(const at::Tensor& parameter);

  std::unordered_map<const void*, Master> masters_;
};

}  // namespace ampguard::internal
