// A Diagnoser finds where an inf, a NaN or a wrong number came from, by running batches again and observing each
// operator.
//
//   const std::optional<ampguard::StepResult> step = trainer.train_batch(batch).step;  // none inside a window
//   if (step && !step->applied()) std::cerr << trainer.diagnoser().explain().text << '\n';
//
// A Diagnoser costs nothing until one of its methods is called. Each method leaves weights, gradients, buffers and
// random state as they were.
#pragma once

#include <memory>

#include "ampguard/core/loss.h"
#include "ampguard/diagnose/audit.h"
#include "ampguard/diagnose/diagnosis.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace ampguard {

namespace internal {
struct RecordedWindow;
}

struct DiagnoserOptions {
  at::ScalarType precision = at::kFloat;
  double scale = 1;
  // With the optimizer, a diagnosis also names the parameters that it lacks, or has at a rate of 0.
  torch::optim::Optimizer* optimizer = nullptr;
};

class Diagnoser {
 public:
  // `model` must outlive the Diagnoser.
  Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options = {});
  // A Trainer adds its latest window, if that has failed or overflowed.
  Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options,
            std::shared_ptr<const internal::RecordedWindow> failed);

  // Explains the Trainer's failed window, on that window's own batches, buffers and random draws.
  Diagnosis explain() const;
  // This is the same if `batch` is one of that window's. Any other batch runs alone, with new draws.
  Diagnosis explain(const Batch& batch) const;

  // Returns the rows that on their own give no loss, a non-finite one, or gradients that overflow at their share of the
  // scale. `axes` has each tensor's batch axis, or none for a tensor that has no rows; by default all have axis 0. The
  // search takes a forward and a backward pass for each row.
  std::vector<int64_t> bad_rows(const Batch& batch, std::vector<std::optional<int64_t>> axes = {}) const;

  GradientFlow gradient_flow(const Batch& batch) const;

  // Runs forward and backward, and each of their operators again in fp64 on the same inputs.
  Audit audit(const Batch& batch, const AuditOptions& options = {}) const;

 private:
  torch::nn::Module* model_;
  LossFunction loss_;
  DiagnoserOptions options_;
  std::shared_ptr<const internal::RecordedWindow> failed_;
};

}  // namespace ampguard
