// The gradients that a backward pass adds to and that are not the Trainer's to clear, as they are before that pass.
#pragma once

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/parameters.h"
#include "ampguard/base/internal/snapshots.h"

namespace ampguard::internal {

class OutsideGradients {
 public:
  OutsideGradients(const at::Tensor& loss, const Tensors& parameters) {
    Bulk bulk;
    for (const at::Tensor& leaf :
         distinct(loss.is_leaf() ? Tensors{loss} : leaves_of(graph_behind({loss})), parameters)) {
      const at::Tensor& gradient = leaf.grad();
      entries_.push_back({leaf, gradient, gradient.defined() ? bulk.clone(gradient) : at::Tensor()});
    }
    bulk.launch();
  }

  void restore() const {
    Bulk bulk;
    for (const auto& [leaf, gradient, values] : entries_) {
      if (gradient.defined() && !bulk.try_to_copy(gradient, values)) overwrite_buffer(gradient, values);
      leaf.mutable_grad() = gradient;
    }
    bulk.launch();
  }

 private:
  struct Entry {
    at::Tensor leaf;
    at::Tensor gradient;
    at::Tensor values;
  };

  std::vector<Entry> entries_;
};

}  // namespace ampguard::internal
