#include "ampguard/io/swapped_weights.h"

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/io/internal/weight_matching.h"

namespace ampguard {

struct SwappedWeights::Impl {
  void swap() {
    internal::for_each_whole(model, [&](const at::Tensor& tensor) {
      const auto found = waiting.find(internal::identity_of(tensor));
      if (found == waiting.end()) return;
      const at::Tensor was = tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
      internal::overwrite_buffer(tensor, std::exchange(found->second.values, was));
    });
  }

  torch::nn::Module& model;
  internal::WeightMatches waiting;  // These values are outside the model, and go in at the next swap.
  std::vector<std::shared_ptr<void>> marks = {};
  int exceptions_at_start = std::uncaught_exceptions();
};

SwappedWeights::SwappedWeights(ModuleRef model, const NamedTensors& weights)
    : impl_(std::make_unique<Impl>(Impl{.model = *model, .waiting = internal::match_subset(*model, weights)})) {
  for (const auto& [identity, match] : impl_->waiting) impl_->marks.push_back(internal::mark_as_swapped(match.target));
  impl_->swap();
}

SwappedWeights::~SwappedWeights() noexcept(false) {
  if (std::uncaught_exceptions() > impl_->exceptions_at_start) {
    internal::or_warn([&] { impl_->swap(); });
  } else {
    impl_->swap();
  }
}

}  // namespace ampguard
