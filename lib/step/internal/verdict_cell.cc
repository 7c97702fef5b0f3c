#include "ampguard/step/internal/verdict_cell.h"

#include <c10/core/DeviceGuard.h>

#include <cstddef>
#include <utility>

#include "ampguard/base/internal/device.h"

namespace ampguard::internal {

VerdictCell::VerdictCell(at::Device device, Names names, int64_t max_overflows_at_floor)
    : bytes_(allocate_bytes(device, sizeof(kernels::Verdict))),
      stream_(current_stream(device)),
      names_(std::move(names)),
      max_overflows_at_floor_(max_overflows_at_floor) {}

VerdictCell::VerdictCell(at::Device device, const kernels::Verdict& known, Names names)
    : VerdictCell(device, std::move(names), /*max_overflows_at_floor=*/INT64_MAX) {
  std::call_once(downloaded_, [&] { on_host_ = known; });
  upload(bytes_, &on_host_, sizeof(on_host_));
}

kernels::Verdict* VerdictCell::address(c10::Stream stream) const {
  keep_for_stream(bytes_, stream);
  return static_cast<kernels::Verdict*>(bytes_.data_ptr());
}

at::Tensor VerdictCell::next_scale() const {
  static_assert(offsetof(kernels::Verdict, next) == 0 && offsetof(kernels::ScaleState, scale) == 0);
  keep_for_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.view(at::kFloat).select(0, 0);
}

at::Tensor VerdictCell::next_floor_streak() const {
  keep_for_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.narrow(0, offsetof(kernels::ScaleState, floor_streak), sizeof(int64_t)).view(at::kLong);
}

const kernels::Verdict& VerdictCell::read() const {
  std::call_once(downloaded_, [&] {
    // On the stream that wrote it, which the reader's current stream need not be.
    const c10::DeviceGuard on_device(bytes_.device());
    backend_for(bytes_.device()).download(&on_host_, bytes_.data_ptr(), sizeof(on_host_), context_for(stream_));
  });
  return on_host_;
}

}  // namespace ampguard::internal
