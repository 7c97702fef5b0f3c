// This header stands in for LibTorch's of the same name, whose code only a CUDA build of LibTorch has.
#pragma once

#include <optional>

#include "simulator/core/capture.h"

namespace at::cuda {

class CUDAGraph {
 public:
  void capture_begin() { capture_.emplace(); }
  void capture_end() { replay_ = capture_.value().end(); }
  void replay() { replay_(); }
  void reset() {
    capture_.reset();
    replay_ = nullptr;
  }

 private:
  std::optional<ampguard::simulator::Capture> capture_;
  std::function<void()> replay_;
};

}  // namespace at::cuda
