// An Autocast guard runs the operators in its scope in mixed precision.
//
//   {
//     ampguard::Autocast fp16(device, torch::kHalf);
//     loss = torch::mse_loss(model->forward(x), y);
//   }
//
// Guards nest. Casts are never cached, so a guard may stay open across optimizer steps. On the CPU, RNNs run in the
// narrow type, and sums, softmax, norms and losses in fp32, as they do on CUDA. At any precision, results and
// gradients that sum over rows are summed in fp32, and BatchNorm keeps no statistics that are not finite. Outside a
// guard LibTorch behaves as it always does. A guard holds for its own thread, for DataParallel's, and for autograd's if
// backward is called inside it. In a thread of yours, open another.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace ampguard {

class Autocast {
 public:
  // `dtype` is kHalf, kBFloat16, or kFloat to switch autocast off inside the scope.
  [[nodiscard("an Autocast without a name ends at once")]] Autocast(c10::Device device, c10::ScalarType dtype);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_type_;
  bool was_enabled_ = false;
  bool was_caching_ = false;
  c10::ScalarType previous_dtype_ = c10::kFloat;
  std::optional<c10::DebugInfoGuard> rules_;
  std::shared_ptr<void> at_any_precision_;
  std::optional<uint64_t> cache_callback_;
};

}  // namespace ampguard
