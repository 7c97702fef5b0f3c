#include "ampguard/ranks/ranks.h"

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard {

Ranks::Ranks(std::unique_ptr<Collectives> host, std::unique_ptr<Collectives> data, at::Device device)
    : data_(std::move(data)), device_(internal::resolve_device(device)) {
  TORCH_CHECK_VALUE(host && data_ && host->rank() == data_->rank() && host->size() == data_->size(),
                    "ampguard: Ranks needs two engines that agree on the rank and the size");
  meetings_ = std::make_unique<internal::Meetings>(std::move(host));
}

Ranks::~Ranks() = default;

void Ranks::barrier() { meetings_->meet(internal::Call::kBarrier); }

void Ranks::set_timeout(Seconds timeout) {
  AMPGUARD_CHECK_OPTION(timeout.count() > 0, "timeout", timeout.count(), "above 0 seconds");
  meetings_->host().set_timeout(timeout);
  data_->set_timeout(timeout);
}

}  // namespace ampguard
