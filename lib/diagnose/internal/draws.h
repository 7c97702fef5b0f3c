// A DrawPlayer gives a pass the random numbers of a recorded batch.
//
// Each operator draws from a private generator in the recorded state, so that other threads are not disturbed. Where
// the draws themselves were kept, they then replace the results, which makes them the same on any kind of device.
#pragma once

#include <thread>

#include "ampguard/core/internal/libtorch_private_dispatch.h"
#include "ampguard/diagnose/internal/recorded_window.h"

namespace ampguard::internal {

class DrawPlayer {
 public:
  // The recorded states mean nothing on another kind of device. With `keeps`, played() lists the draws of this pass.
  DrawPlayer(const RecordedBatch& batch, bool uses_states, bool keeps);

  // Runs the call and returns true if it has to do with random numbers.
  bool run(OperatorCall& call);
  // recompute() draws again in each backward pass.
  void begin_backward() { next_state_ = end_of_forward_ ? *end_of_forward_ : end_of_forward_.emplace(next_state_); }

  const std::vector<Draw>& played() const { return played_; }

 private:
  void run_random(OperatorCall& call);
  void run_from_state(OperatorCall& call);
  at::Tensor next_kept(const OperatorCall& call, const std::string& owner, const at::Tensor& drawn);
  bool run_with_visible_dropout(OperatorCall& call) const;

  const RecordedBatch& batch_;
  bool uses_states_;
  bool keeps_;
  std::thread::id thread_ = std::this_thread::get_id();  // Other threads draw in no fixed order, and are left alone.
  size_t next_state_ = 0;
  std::optional<size_t> end_of_forward_;
  size_t next_draw_ = 0;
  std::optional<at::Tensor> state_;  // This is set while a random operator runs.
  std::optional<at::Generator> generator_;
  std::vector<Draw> played_;
};

}  // namespace ampguard::internal
