// A MemoryMap finds parameters that overlap in memory, which a step cannot write one by one.
#pragma once

#include <map>
#include <string>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

class MemoryMap {
 public:
  // Throws if `weight` shares memory with a tensor that has been inserted and has not moved since.
  void check_apart(const at::Tensor& weight, const std::string& name) const {
    if (!is_one_range(weight)) return;
    const uintptr_t begin = start_of(weight);
    for (auto other = ranges_.lower_bound(begin + weight.nbytes()); other != ranges_.begin();) {
      const at::Tensor theirs = (--other)->second.first.lock();
      if (!theirs.defined() || !is_one_range(theirs) || start_of(theirs) != other->first) continue;
      TORCH_CHECK_VALUE(other->first + theirs.nbytes() <= begin || theirs.device() != weight.device(),
                        "ampguard: parameters '", other->second.second, "' and '", name,
                        "' are two tensors over the same memory; tie them by using one tensor for both");
      break;
    }
  }
  void insert(const at::Tensor& weight, const std::string& name) {
    if (is_one_range(weight)) ranges_.insert_or_assign(start_of(weight), std::pair(WeakTensor(weight), name));
  }

 private:
  static bool is_one_range(const at::Tensor& weight) {
    return weight.numel() > 0 && weight.layout() == at::kStrided && weight.is_non_overlapping_and_dense();
  }
  static uintptr_t start_of(const at::Tensor& weight) { return reinterpret_cast<uintptr_t>(weight.const_data_ptr()); }

  std::map<uintptr_t, std::pair<WeakTensor, std::string>> ranges_;
};

}  // namespace ampguard::internal
