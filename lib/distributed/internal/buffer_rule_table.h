// BufferRuleTable finds the rule for each of a model's buffers, and combine() applies a rule.
#pragma once

#include <torch/nn/module.h>

#include "ampguard/core/types.h"
#include "ampguard/distributed/buffer_rules.h"

namespace ampguard::internal {

struct BufferInfo {
  std::string name;
  at::Tensor tensor;
  size_t index;  // This is the buffer's position in Module::buffers().
  BufferRule rule;
  bool lacks_rule;  // If so, `rule` is a placeholder that serves only while the copies agree.
};

class BufferRuleTable {
 public:
  // The constructor throws for a key that names no buffer, and for a rule that its buffer cannot follow.
  BufferRuleTable(const torch::nn::Module& model, BufferRules rules);

  // A buffer that has several names is listed once.
  std::vector<BufferInfo> buffers() const;

 private:
  const torch::nn::Module& model_;
  BufferRules rules_;
};

// refuse_difference() throws the error for a buffer whose copies cannot be merged. `copies` is "replicas" or "ranks".
[[noreturn]] void refuse_difference(const BufferInfo& buffer, const char* copies);

// `copies` have one shape and one device, and all began as `before`. `shares` add up to 1.
at::Tensor combine(BufferRule rule, const Tensors& copies, const std::vector<double>& shares, const at::Tensor& before);

// differ() takes two NaNs for equal. It waits for the device.
bool differ(const at::Tensor& a, const at::Tensor& b);

}  // namespace ampguard::internal
