#include "ampguard/io/swapped_weights.h"

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/io/internal/matching.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard {

struct SwappedWeights::Impl {
  void swap() {
    internal::for_each_whole(model, [&](const at::Tensor& tensor) {
      const auto found = waiting.find(internal::identity_of(tensor));
      if (found == waiting.end()) return;
      const at::Tensor was = tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
      internal::overwrite_buffer(tensor, std::exchange(found->second, was));
    });
  }

  torch::nn::Module& model;
  std::unordered_map<const void*, at::Tensor> waiting = {};
  std::vector<std::shared_ptr<void>> marks = {};
  int exceptions_at_start = std::uncaught_exceptions();
};

SwappedWeights::SwappedWeights(ModuleRef model, const NamedTensors& weights)
    : impl_(std::make_unique<Impl>(Impl{.model = *model})) {
  for (const internal::Match& match : internal::Matching::of_some(*model, weights)) {
    impl_->waiting[internal::identity_of(match.target)] = match.values;
    impl_->marks.push_back(internal::mark_as_swapped(match.target));
  }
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
