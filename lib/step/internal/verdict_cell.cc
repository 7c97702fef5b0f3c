#include "ampguard/step/internal/verdict_cell.h"

#include <c10/core/DeviceGuard.h>

#include <cstddef>
#include <utility>

#include "ampguard/base/internal/capture.h"
#include "ampguard/base/internal/device.h"

namespace ampguard::internal {

VerdictCell::VerdictCell(at::Tensor bytes, Names names, int64_t max_overflows_at_floor)
    : bytes_(std::move(bytes)),
      stream_(current_stream(bytes_.device())),
      names_(std::move(names)),
      max_overflows_at_floor_(max_overflows_at_floor) {}

VerdictCell::VerdictCell(at::Device device, Names names, int64_t max_overflows_at_floor)
    : VerdictCell(allocate_bytes(device, sizeof(kernels::Verdict)), std::move(names), max_overflows_at_floor) {}

VerdictCell::VerdictCell(at::Device device, const kernels::Verdict& known, Names names, int64_t max_overflows_at_floor)
    : VerdictCell(device, std::move(names), max_overflows_at_floor) {
  refuse_capture(device, "making or loading a scaler, or an optimizer's first step,", "Do that before the capture.");
  on_host_ = known;
  upload(bytes_, &known, sizeof(known));
}

SharedVerdict VerdictCell::for_graphs(const VerdictCell& like) const {
  const std::shared_ptr<VerdictCell> cell(new VerdictCell(bytes_, like.names_, like.max_overflows_at_floor_));
  cell->is_of_graphs_ = true;
  return cell;
}

void VerdictCell::take_next_from(const VerdictCell& other) const {
  const auto next_in = [stream = current_stream(bytes_.device())](const at::Tensor& bytes) {
    keep_for_stream(bytes, stream);
    // A backward pass that is still to come has saved the scale, and is to use the new one.
    return unversioned(bytes).narrow(0, 0, sizeof(kernels::ScaleState));
  };
  next_in(bytes_).copy_(next_in(other.bytes_));
}

kernels::Verdict* VerdictCell::address(c10::Stream stream) const {
  return address_for<kernels::Verdict>(bytes_, stream);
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

kernels::Verdict VerdictCell::download_on(c10::Stream stream) const {
  refuse_capture(bytes_.device(), "reading a step's result", "Read it after a replay.");
  const c10::DeviceGuard on_device(bytes_.device());
  kernels::Verdict verdict;
  backend_for(bytes_.device()).download(&verdict, bytes_.data_ptr(), sizeof(verdict), context_for(stream));
  return verdict;
}

kernels::Verdict VerdictCell::read() const {
  if (is_of_graphs_) return download_on(current_stream(bytes_.device()));
  // On the stream that wrote it, which the reader's current stream need not be.
  const std::scoped_lock lock(readers_);
  if (!on_host_) on_host_ = download_on(stream_);
  return *on_host_;
}

}  // namespace ampguard::internal
