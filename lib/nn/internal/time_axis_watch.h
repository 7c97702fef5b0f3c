// Notices an RNN or an attention layer whose time axis is as long as a replica's share of the rows. LibTorch's take
// time first by default, so a split on axis 0 would then cut each sequence into pieces.
#pragma once

#include <torch/nn/module.h>

#include <unordered_set>

namespace ampguard::internal {

class TimeAxisWatch {
 public:
  // Watches this thread's operators for as long as it lives.
  TimeAxisWatch(const torch::nn::Module& replica, int64_t rows);
  ~TimeAxisWatch();
  TimeAxisWatch(const TimeAxisWatch&) = delete;
  TimeAxisWatch& operator=(const TimeAxisWatch&) = delete;

  // Throws if it has seen such a layer.
  void refuse_a_split_along_time() const;
  void note(std::string_view op, c10::ArrayRef<const c10::IValue> inputs);

 private:
  int64_t rows_;
  std::unordered_set<const void*> attention_weights_;
  std::optional<std::vector<int64_t>> suspect_;
  TimeAxisWatch* outer_;
  uint64_t callback_;
};

}  // namespace ampguard::internal
