#include "harness/audited.h"

#include <ATen/Context.h>
#include <torch/nn/module.h>

#include "ampguard/amp/cast_weights.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/diagnose/internal/fp64_check.h"
#include "harness/arm.h"

namespace ampguard::harness {
namespace {

// The first line names no module and no shape, so that the gate takes one wrong kernel for one cause in any model.
std::string failure_in(const Audit& audit) {
  if (!audit.passed()) {
    const WrongOperator& first = audit.wrong.front();
    return c10::str(first.operation, " is wrong in ", internal::short_name_of(first.type), "\n", audit.text);
  }
  if (!audit.is_finite) return "the pass is not finite, so part of it could not be audited\n" + audit.text;
  return audit.checked.empty() ? "no operator could be audited\n" + audit.text : "";
}

// The other checks have to repeat, but a training run gets these settings, under which a GPU takes other kernels. The
// back end's scope sets them anew for the next check.
void use_libtorchs_defaults() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(false, /*warn_only=*/false);
  context.setDeterministicCuDNN(false);
  context.setAllowTF32CuDNN(true);
  context.setAllowFP16ReductionCuBLAS(true);
  context.setAllowBF16ReductionCuBLAS(true);
}

}  // namespace

void Auditor::operator()(ModuleRef model, const LossFunction& loss, const Batch& batch, const AuditorOptions& options) {
  model->to(device_);
  if (options.narrow_weights) cast_weights(*model, precision_);
  Batch placed = batch;
  for (size_t index = 0; index < batch.size(); ++index) {
    if (batch[index].defined() && std::ranges::count(options.on_the_cpu, index) == 0)
      placed[index] = batch[index].to(device_);
  }
  const double usual_scale = precision_ == at::kHalf ? 1024 : 1;
  const Diagnoser diagnoser(*model, loss,
                            {.precision = precision_, .scale = options.scale == 0 ? usual_scale : options.scale});
  audits_.push_back(diagnoser.audit(placed, {.tolerance = options.tolerance}));
}

void add_audit(Case& failure, const std::string& name, const AuditPlan& plan,
               const std::function<void(Auditor&)>& name_the_model, Where where) {
  TORCH_CHECK_VALUE(!plan.precisions.empty(), "the audit '", name, "' names no precision");
  for (const at::ScalarType precision : plan.precisions) {
    Check& check = failure.add(name + "_" + internal::short_name_of(precision), Recipe::kStock, where);
    check.audited = std::make_shared<AuditedRun>(
        AuditedRun{.precision = precision, .shapes_of = plan.shapes_of, .name_the_model = name_the_model});
  }
}

Judgement judge_audit(const Check& check, testing::BackendName backend) {
  std::vector<Audit> audits;
  const auto arm = [&](Run& run) {
    use_libtorchs_defaults();
    Auditor auditor(run.device(), check.audited->precision, backend == testing::BackendName::kCuda);
    check.audited->name_the_model(auditor);
    audits = auditor.audits();
  };
  const ArmOutcome ran = run_arm(arm, backend, /*ranks=*/0, /*expected_to_hang=*/false);
  Judgement judgement{.status = Status::kRegressed,
                      .reason = ran.error.value_or(ran.trouble),
                      .fixed = {.steps = {}, .launches = ran.launches, .error = ran.error, .violations = {}},
                      .where = check.where,
                      .exception = ran.exception.value_or("")};
  if (judgement.reason.empty() && audits.empty()) judgement.reason = "the case does not call audit(model, loss, batch)";
  std::vector<std::string> failures;
  std::vector<std::string> texts;
  for (const Audit& audit : audits) {
    if (const std::string failure = failure_in(audit); !failure.empty()) failures.push_back(failure);
    texts.push_back(audit.text);
  }
  if (judgement.reason.empty()) judgement.reason = c10::Join("\n", failures);
  if (!judgement.reason.empty()) return judgement;
  judgement.status = Status::kVerified;
  judgement.reason = c10::Join("\n", texts);
  return judgement;
}

}  // namespace ampguard::harness
