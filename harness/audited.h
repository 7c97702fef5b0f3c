// An audit is a case that holds each operator of a model's forward and backward pass to fp64. It reproduces no bug, and
// is red on a LibTorch, cuDNN or GPU that has one. docs/suite/audits.md explains it.
//
//   AMPGUARD_CASE(failure) {
//     add_audit(failure, "our_net", [](Auditor& audit) {
//       Net model;
//       audit(model, [&](const Batch& batch) { return torch::mse_loss(model->forward(batch[0]), batch[1]); },
//             {torch::randn({64, 512}), torch::randn({64, 10})});
//     });
//   }
#pragma once

#include "ampguard/core/loss.h"
#include "ampguard/diagnose/audit.h"
#include "harness/check.h"
#include "harness/judge.h"

namespace ampguard::harness {

struct AuditorOptions {
  double scale = 0;  // This is the loss scale. By default it is 1024 in fp16, and otherwise 1.
  double tolerance = AuditOptions().tolerance;
  // The model's weights are cast to the check's type first, as by cast_weights(). Otherwise only autocast narrows.
  bool narrow_weights = false;
  // These tensors of the batch stay on the CPU, as the lengths of packed sequences have to.
  std::vector<size_t> on_the_cpu = {};
};

class Auditor {
 public:
  Auditor(at::Device device, at::ScalarType precision, bool is_on_a_gpu)
      : device_(device), precision_(precision), is_on_a_gpu_(is_on_a_gpu) {}

  at::Device device() const { return device_; }
  at::ScalarType precision() const { return precision_; }
  // Only `cuda` is a GPU. Every other back end computes on the CPU, where a GPU's sizes would take too long.
  bool is_on_a_gpu() const { return is_on_a_gpu_; }
  int64_t size(int64_t on_a_gpu, int64_t elsewhere) const { return is_on_a_gpu_ ? on_a_gpu : elsewhere; }

  // Moves the model and the batch to the back end's device, and audits them under autocast in the check's type. A check
  // may call this several times.
  void operator()(ModuleRef model, const LossFunction& loss, const Batch& batch, const AuditorOptions& options = {});

  const std::vector<Audit>& audits() const { return audits_; }

 private:
  at::Device device_;
  at::ScalarType precision_;
  bool is_on_a_gpu_;
  std::vector<Audit> audits_;
};

struct AuditPlan {
  std::vector<at::ScalarType> precisions = {at::kHalf, at::kBFloat16};
  // The audit takes the shapes of the bugs that are reported at these addresses.
  std::vector<std::string> shapes_of = {};
};

struct AuditedRun {
  at::ScalarType precision = at::kFloat;
  std::vector<std::string> shapes_of;
  std::function<void(Auditor&)> name_the_model;
};

// This function adds a check for each precision, called <name>_fp16, <name>_bf16 or <name>_fp32.
void add_audit(Case& failure, const std::string& name, const AuditPlan& plan,
               const std::function<void(Auditor&)>& name_the_model, Where where = Where::current());
inline void add_audit(Case& failure, const std::string& name, const std::function<void(Auditor&)>& name_the_model,
                      Where where = Where::current()) {
  add_audit(failure, name, {}, name_the_model, where);
}

Judgement judge_audit(const Check& check, testing::BackendName backend);

}  // namespace ampguard::harness
