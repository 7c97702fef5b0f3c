#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

namespace ampguard::bench {

struct Workload {
  std::string name;
  std::vector<int64_t> sizes;
  c10::ScalarType type = c10::kFloat;  // The weights and the gradients have this type.
  bool ema = false;
  bool compact = false;  // Our optimizer has compact state, and the peers have fp32 masters as before.
  bool with_peers = true;
  bool sgd = false;  // This selects SGD with momentum and weight decay, in place of AdamW.

  bool by_backward = false;  // This also times the backward pass that makes the gradients.

  int64_t parameters() const;
  // Gradients are read twice; weights, masters, moments and the average are read and written once, except that
  // narrow weights only have to be written. Compact state is four arrays of 2 bytes, which are all read and written.
  int64_t bytes_to_move() const {
    return parameters() * ((compact ? 20 : type == c10::kFloat ? 32 : 30) + (ema ? 8 : 0) - (sgd ? 8 : 0));
  }
};

// `name` is fp32, fp16, bf16, compact, sgd, small, backward, ema or large. Throws on another name.
Workload workload_named(const std::string& name);

}  // namespace ampguard::bench
