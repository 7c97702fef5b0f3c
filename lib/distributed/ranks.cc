#include "ampguard/distributed/ranks.h"

#include <ATen/Context.h>

#include <array>
#include <random>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/distributed/internal/coordinator.h"

namespace ampguard {

Ranks::Ranks(std::unique_ptr<Collectives> host, std::unique_ptr<Collectives> data, at::Device device)
    : data_(std::move(data)), device_(internal::resolve_device(device)) {
  TORCH_CHECK_VALUE(host && data_ && host->rank() == data_->rank() && host->size() == data_->size(),
                    "ampguard: Ranks needs two engines that agree on the rank and the size");
  control_plane_ = std::make_unique<internal::ControlPlane>(std::move(host));
  coordinator_ = std::make_unique<internal::Coordinator>(*control_plane_);
}

Ranks::~Ranks() = default;

void Ranks::barrier() { control_plane_->exchange(internal::SyncPoint::kBarrier); }

void Ranks::seed_each_rank(uint64_t seed) const {
  // The seed is mixed first, or rank 1 would draw what rank 0 does with the next seed. The CPU generator takes 32 bits.
  std::array<uint32_t, 1> mixed = {};
  std::seed_seq({seed, seed >> 32}).generate(mixed.begin(), mixed.end());
  at::manual_seed(uint64_t{mixed[0]} + rank());
}

void Ranks::set_timeout(Seconds timeout) {
  AMPGUARD_CHECK_OPTION(timeout.count() > 0, "timeout", timeout.count(), "above 0 seconds");
  control_plane_->host().set_timeout(timeout);
  data_->set_timeout(timeout);
}

}  // namespace ampguard
