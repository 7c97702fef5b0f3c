// Each of a model's buffers with its rule.
#pragma once

#include <torch/nn/module.h>

#include "ampguard/core/types.h"
#include "ampguard/distributed/buffer_rules.h"

namespace ampguard::internal {

struct BufferInfo {
  std::string name;
  at::Tensor tensor;
  size_t index;  // in buffers()
  BufferRule rule;
  bool lacks_rule;  // nobody has chosen the rule, so it serves only while the copies agree
};

class BufferRuleTable {
 public:
  // Throws for a key that names no buffer, and for a rule that its buffer cannot follow.
  BufferRuleTable(const torch::nn::Module& model, BufferRules rules);

  // A buffer that has several names comes once.
  std::vector<BufferInfo> buffers() const;

 private:
  const torch::nn::Module& model_;
  BufferRules rules_;
};

// For a buffer whose copies cannot become one. `copies` is "replicas" or "ranks".
[[noreturn]] void refuse_difference(const BufferInfo& buffer, const char* copies);

// The one value of `copies`, which are of one shape and on one device and all began as `before`. `shares` add up to 1.
at::Tensor combine(BufferRule rule, const Tensors& copies, const std::vector<double>& shares, const at::Tensor& before);

// Waits for the device.
bool differ(const at::Tensor& a, const at::Tensor& b);

}  // namespace ampguard::internal
