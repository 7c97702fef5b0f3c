#include "ampguard/optim/internal/decision_cell.h"

#include <c10/core/DeviceGuard.h>

#include <cstddef>
#include <utility>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"

namespace ampguard::internal {

DecisionCell::DecisionCell(at::Tensor bytes, Names names, int64_t max_overflows_at_floor)
    : bytes_(std::move(bytes)),
      stream_(current_stream(bytes_.device())),
      names_(std::move(names)),
      max_overflows_at_floor_(max_overflows_at_floor) {}

DecisionCell::DecisionCell(at::Device device, Names names, int64_t max_overflows_at_floor)
    : DecisionCell(allocate_bytes(device, sizeof(kernels::Decision)), std::move(names), max_overflows_at_floor) {}

DecisionCell::DecisionCell(at::Device device, const kernels::Decision& known, Names names,
                           int64_t max_overflows_at_floor)
    : DecisionCell(device, std::move(names), max_overflows_at_floor) {
  refuse_capture(device, "making or loading a scaler, or an optimizer's first step,", "Do that before the capture.");
  on_host_ = known;
  upload(bytes_, &known, sizeof(known));
}

SharedDecision DecisionCell::for_graphs(const DecisionCell& like) const {
  const std::shared_ptr<DecisionCell> cell(new DecisionCell(bytes_, like.names_, like.max_overflows_at_floor_));
  cell->is_of_graphs_ = true;
  return cell;
}

void DecisionCell::take_next_from(const DecisionCell& other) const {
  const auto next_in = [stream = current_stream(bytes_.device())](const at::Tensor& bytes) {
    keep_for_stream(bytes, stream);
    // A backward pass that is still to come has saved the scale, and is to use the new one.
    return unversioned(bytes).narrow(0, 0, sizeof(kernels::ScaleState));
  };
  next_in(bytes_).copy_(next_in(other.bytes_));
}

kernels::Decision* DecisionCell::address(c10::Stream stream) const {
  return address_for<kernels::Decision>(bytes_, stream);
}

at::Tensor DecisionCell::next_scale() const {
  static_assert(offsetof(kernels::Decision, next) == 0 && offsetof(kernels::ScaleState, scale) == 0);
  keep_for_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.view(at::kFloat).select(0, 0);
}

at::Tensor DecisionCell::next_floor_streak() const {
  keep_for_stream(bytes_, current_stream(bytes_.device()));
  return bytes_.narrow(0, offsetof(kernels::ScaleState, floor_streak), sizeof(int64_t)).view(at::kLong);
}

kernels::Decision DecisionCell::download_on(c10::Stream stream) const {
  refuse_capture(bytes_.device(), "reading a step's result", "Read it after a replay.");
  const c10::DeviceGuard on_device(bytes_.device());
  kernels::Decision decision;
  backend_for(bytes_.device()).download(&decision, bytes_.data_ptr(), sizeof(decision), context_for(stream));
  return decision;
}

kernels::Decision DecisionCell::read() const {
  if (is_of_graphs_) return download_on(current_stream(bytes_.device()));
  // On the stream that wrote it, which the reader's current stream need not be.
  const std::scoped_lock lock(readers_);
  if (!on_host_) on_host_ = download_on(stream_);
  return *on_host_;
}

}  // namespace ampguard::internal
