// A ReplayPass runs one recorded micro-batch again. When it ends, weights, gradients, buffers and generators are as
// they were.
#pragma once

#include <chrono>

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/loss.h"
#include "ampguard/diagnose/internal/draws.h"
#include "ampguard/diagnose/internal/operator_auditor.h"
#include "ampguard/diagnose/internal/operator_trace.h"
#include "ampguard/diagnose/internal/weight_guard.h"

namespace ampguard::internal {

using Deadline = std::chrono::steady_clock::time_point;

struct ReplaySubject {
  torch::nn::Module& model;
  const LossFunction& loss;
  bool is_alone = false;                // ReplayMode explains this field.
  Deadline deadline = Deadline::max();  // examine() throws instead of beginning a pass after this.
  // This auditor runs the operators of a traced pass, in forward and in backward. Such a pass makes new draws.
  OperatorAuditor* auditor = nullptr;
};

enum class PassKind : uint8_t {
  kAsInTraining,  // The pass takes no more memory than training does.
  kReplay,        // The pass keeps its draws and all activations, and checks indices.
  kTraced,        // It also has a trace.
};

// Narrow weights and buffers are fp32 for as long as the result lives.
[[nodiscard]] ScopeGuard with_wide_weights(torch::nn::Module& model);

class ReplayPass {
 public:
  // The constructor runs forward, and keeps what that throws. `batch` has to outlive the pass.
  ReplayPass(const ReplaySubject& subject, const RecordedWindow& window, const RecordedBatch& batch, PassKind kind);

  const std::exception_ptr& error() const { return error_; }
  const Batch& batch() const { return placed_; }
  // The mean is fp32 or wider.
  const std::optional<Loss>& loss() const { return loss_; }
  // The loss function has called a GradScaler, as a gradient penalty does, and has got the window's scale from it.
  bool has_used_the_scale() const { return mode_->has_used_the_scale; }
  // These running variances were finite before the pass, and are not now.
  const std::vector<std::string>& spoiled_statistics() const { return spoiled_statistics_; }
  const OperatorTrace& trace() const { return *trace_; }
  const std::vector<Draw>& draws() const { return draws_.played(); }

  // The leaves are the tensors that the loss depends on and that require a gradient. They include the model's that
  // the optimizer has, and then "outside.<number>" for each other tensor of the optimizer.
  const Tensors& leaves() const { return leaves_; }
  const NamedTensors& trained() const { return trained_; }
  // Returns a gradient, times `scale`, for each of trained(). It is undefined where there is none. The graph is kept.
  Tensors gradients(double scale, bool is_audited = false);

 private:
  void set_state(const RecordedWindow& window, const RecordedBatch& batch);
  void run_forward(const ReplaySubject& subject, at::ScalarType precision);
  void find_trained(const Trained& optimizer);
  [[nodiscard]] std::shared_ptr<void> intercepting(bool is_forward);

  torch::nn::Module& model_;
  at::Device device_;
  PassKind kind_;
  OperatorAuditor* auditor_;
  double recorded_scale_;
  ScopeGuard put_gradients_back_;
  ScopeGuard put_modes_back_ = keep_modes(model_);
  WeightGuard weights_{model_.parameters()};
  BufferSnapshot buffers_{model_};
  RandomScope random_{device_, RnnMasks::kAlways};
  BatchTracker tracker_{model_};
  std::unordered_set<const void*> data_buffers_;
  ScopeGuard put_state_back_;

  std::shared_ptr<ReplayMode> mode_ = std::make_shared<ReplayMode>();
  DrawPlayer draws_;
  Batch placed_;
  std::unique_ptr<OperatorTrace> trace_;
  std::exception_ptr error_;
  std::optional<Loss> loss_;
  std::vector<std::string> spoiled_statistics_;
  Tensors leaves_;
  NamedTensors trained_;
};

}  // namespace ampguard::internal
