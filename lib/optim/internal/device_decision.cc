#include "ampguard/optim/internal/device_decision.h"

#include <c10/core/DeviceGuard.h>

#include <cstddef>
#include <utility>

#include "ampguard/core/internal/graph_capture.h"

namespace ampguard::internal {

DeviceDecision::DeviceDecision(at::Tensor bytes, SharedNames names, int64_t max_overflows_at_floor)
    : bytes_(std::move(bytes)),
      stream_(current_stream(bytes_.device())),
      names_(std::move(names)),
      max_overflows_at_floor_(max_overflows_at_floor) {}

DeviceDecision::DeviceDecision(at::Device device, SharedNames names, int64_t max_overflows_at_floor)
    : DeviceDecision(allocate_bytes(device, sizeof(kernels::Decision)), std::move(names), max_overflows_at_floor) {}

DeviceDecision::DeviceDecision(at::Device device, const kernels::Decision& known, SharedNames names,
                               int64_t max_overflows_at_floor)
    : DeviceDecision(device, std::move(names), max_overflows_at_floor) {
  refuse_capture(device, "making or loading a scaler, or an optimizer's first step,", "Do that before the capture.");
  on_host_ = known;
  upload(bytes_, &known, sizeof(known));
}

SharedDecision DeviceDecision::as_graph_output(const DeviceDecision& like) const {
  const std::shared_ptr<DeviceDecision> output(new DeviceDecision(bytes_, like.names_, like.max_overflows_at_floor_));
  output->is_graph_output_ = true;
  return output;
}

void DeviceDecision::take_next_from(const DeviceDecision& other) const {
  const auto next_in = [stream = current_stream(bytes_.device())](const at::Tensor& bytes) {
    record_stream(bytes, stream);
    // A backward pass that is still to come has saved the scale, and is to use the new one.
    return unversioned(bytes).narrow(0, 0, sizeof(kernels::ScaleState));
  };
  next_in(bytes_).copy_(next_in(other.bytes_));
}

kernels::Decision* DeviceDecision::address(c10::Stream stream) const {
  return address_for<kernels::Decision>(bytes_, stream);
}

at::Tensor DeviceDecision::next_scale() const {
  static_assert(offsetof(kernels::Decision, next) == 0 && offsetof(kernels::ScaleState, scale) == 0);
  record_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.view(at::kFloat).select(0, 0);
}

at::Tensor DeviceDecision::next_floor_streak() const {
  record_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.narrow(0, offsetof(kernels::ScaleState, floor_streak), sizeof(int64_t)).view(at::kLong);
}

kernels::Decision DeviceDecision::download_on(c10::Stream stream) const {
  refuse_capture(bytes_.device(), "reading a step's result", "Read it after a replay.");
  const c10::DeviceGuard on_device(bytes_.device());
  kernels::Decision decision;
  backend_for(bytes_.device()).download(&decision, bytes_.data_ptr(), sizeof(decision), context_for(stream));
  return decision;
}

kernels::Decision DeviceDecision::read() const {
  if (is_graph_output_) return download_on(current_stream(bytes_.device()));
  // The copy runs on the stream that wrote the decision, which need not be the reader's current stream.
  const std::scoped_lock lock(mutex_);
  if (!on_host_ && prefetched_) on_host_ = *static_cast<const kernels::Decision*>(prefetched_->wait().const_data_ptr());
  if (!on_host_) on_host_ = download_on(stream_);
  return *on_host_;
}

void DeviceDecision::prefetch() const {
  const std::scoped_lock lock(mutex_);
  if (!on_host_ && !is_graph_output_ && bytes_.is_cuda()) prefetched_.emplace(bytes_);
}

}  // namespace ampguard::internal
