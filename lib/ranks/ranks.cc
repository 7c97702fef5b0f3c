#include "ampguard/ranks/ranks.h"

#include <ATen/Context.h>

#include <array>
#include <random>

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/ranks/internal/requests.h"

namespace ampguard {

Ranks::Ranks(std::unique_ptr<Collectives> host, std::unique_ptr<Collectives> data, at::Device device)
    : data_(std::move(data)), device_(internal::resolve_device(device)) {
  TORCH_CHECK_VALUE(host && data_ && host->rank() == data_->rank() && host->size() == data_->size(),
                    "ampguard: Ranks needs two engines that agree on the rank and the size");
  meetings_ = std::make_unique<internal::Meetings>(std::move(host));
  requests_ = std::make_unique<internal::Requests>(*meetings_);
}

Ranks::~Ranks() = default;

void Ranks::barrier() { meetings_->meet(internal::Call::kBarrier); }

void Ranks::seed_each_rank(uint64_t seed) const {
  // Mixed rather than added, or rank 1 would have rank 0's stream of the next seed. The CPU's generator takes 32 bits.
  std::array<uint32_t, 1> mixed = {};
  std::seed_seq({seed, seed >> 32}).generate(mixed.begin(), mixed.end());
  at::manual_seed(uint64_t{mixed[0]} + rank());
}

void Ranks::set_timeout(Seconds timeout) {
  AMPGUARD_CHECK_OPTION(timeout.count() > 0, "timeout", timeout.count(), "above 0 seconds");
  meetings_->host().set_timeout(timeout);
  data_->set_timeout(timeout);
}

}  // namespace ampguard
