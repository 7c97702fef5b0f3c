#include "ampguard/diagnose/diagnoser.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/audit_summary.h"
#include "ampguard/diagnose/internal/examination.h"
#include "ampguard/diagnose/internal/untrained.h"
#include "ampguard/diagnose/internal/wording.h"

namespace ampguard {
namespace internal {
namespace {

RecordedWindow window_for(const torch::nn::Module& model, const DiagnoserOptions& options, const Batch& batch) {
  return {.precision = options.precision,
          .scale = options.scale,
          .trained = options.optimizer != nullptr ? trained_by(*options.optimizer, model) : Trained(),
          .batches = {{.tensors = batch}}};
}

bool is_same_batch(const Batch& a, const Batch& b) {
  return std::ranges::equal(a, b, [](const at::Tensor& one, const at::Tensor& other) {
    if (!one.defined() || !other.defined()) return one.defined() == other.defined();
    if (one.sizes() != other.sizes() || one.scalar_type() != other.scalar_type()) return false;
    const at::Tensor left = one.detach().cpu().to_dense();
    const at::Tensor right = other.detach().cpu().to_dense();
    return left.eq(right).logical_or(left.isnan().logical_and(right.isnan())).all().item<bool>();
  });
}

void rethrow_error_of(const ReplayPass& pass) {
  if (pass.error()) std::rethrow_exception(pass.error());
}

}  // namespace
}  // namespace internal

Diagnoser::Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options)
    : Diagnoser(model, std::move(loss), options, nullptr) {}

Diagnoser::Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options,
                     std::shared_ptr<const internal::RecordedWindow> failed)
    : model_(&model), loss_(std::move(loss)), options_(options), failed_(std::move(failed)) {
  TORCH_CHECK_VALUE(loss_, "ampguard: the Diagnoser's loss function is empty");
  internal::check_positive("scale", options.scale);
}

Diagnosis Diagnoser::explain() const {
  TORCH_CHECK(failed_ != nullptr,
              "ampguard: explain() needs a batch, unless the Diagnoser is a Trainer's whose latest window has failed");
  internal::RecordedWindow window = *failed_;
  if (options_.optimizer != nullptr) window.trained = internal::trained_by(*options_.optimizer, *model_);
  return internal::examine({.model = *model_, .loss = loss_}, window, internal::Scrutiny::kExplain).diagnosis;
}

Diagnosis Diagnoser::explain(const Batch& batch) const {
  const auto is_this_one = [&](const internal::RecordedBatch& kept) {
    return internal::is_same_batch(kept.tensors, batch);
  };
  if (failed_ != nullptr && std::ranges::any_of(failed_->batches, is_this_one)) return explain();
  const internal::RecordedWindow window = internal::window_for(*model_, options_, batch);
  return internal::examine({.model = *model_, .loss = loss_}, window, internal::Scrutiny::kExplain).diagnosis;
}

std::vector<int64_t> Diagnoser::bad_rows(const Batch& batch, std::vector<std::optional<int64_t>> axes) const {
  if (axes.empty()) axes.assign(batch.size(), 0);
  AMPGUARD_CHECK_OPTION(axes.size() == batch.size(), "the number of axes", axes.size(), batch.size());
  std::optional<int64_t> rows;
  for (size_t index = 0; index < batch.size(); ++index) {
    if (!batch[index].defined()) axes[index].reset();
    if (!axes[index]) continue;
    const int64_t size = batch[index].dim() > 0 ? batch[index].size(*axes[index]) : -1;
    TORCH_CHECK_VALUE(size >= 0 && rows.value_or(size) == size, "ampguard: tensor ", index, " of the batch is ",
                      batch[index].sizes(), ", which does not have the batch's rows on axis ", *axes[index],
                      "; give bad_rows() the axes");
    rows = size;
  }

  // Over one row BatchNorm would find no variance and blow healthy gradients up, so it uses its running statistics.
  const internal::ScopeGuard modes = internal::keep_modes(*model_);
  for (torch::nn::Module* module : internal::all_modules(*model_)) {
    if (internal::batch_norm_options(*module) != nullptr) module->eval();
  }
  internal::RecordedWindow window = internal::window_for(*model_, options_, batch);
  std::vector<int64_t> bad;
  for (int64_t row = 0; row < rows.value_or(0); ++row) {
    // The row is given twice, because a BatchNorm that keeps no statistics needs two rows.
    for (size_t index = 0; index < batch.size(); ++index) {
      if (!axes[index]) continue;
      const at::Tensor one = batch[index].narrow(*axes[index], row, 1);
      window.batches[0].tensors[index] = at::cat({one, one}, *axes[index]);
    }
    internal::ReplayPass pass({.model = *model_, .loss = loss_}, window, window.batches[0],
                              internal::PassKind::kAsInTraining);
    internal::rethrow_error_of(pass);
    const double share = options_.scale / static_cast<double>(*rows);
    const std::optional<Loss>& loss = pass.loss();
    if (!loss || !internal::all_finite(loss->mean) || !std::ranges::all_of(pass.gradients(share), internal::all_finite))
      bad.push_back(row);
  }
  return bad;
}

GradientFlow Diagnoser::gradient_flow(const Batch& batch) const {
  const internal::ReplaySubject subject{.model = *model_, .loss = loss_};
  internal::RecordedWindow window = internal::window_for(*model_, options_, batch);
  // A parameter that the optimizer lacks still has a gradient to look at.
  const internal::Trained optimizer = std::exchange(window.trained, {.outside = window.trained.outside});
  internal::UntrainedSearch search(*model_, optimizer);
  NamedTensors trained;
  const auto gradients = [&](internal::PassKind kind) {
    internal::ReplayPass pass(subject, window, window.batches[0], kind);
    internal::rethrow_error_of(pass);
    TORCH_CHECK_VALUE(pass.loss(), "ampguard: gradient_flow() needs a batch that has a loss");
    if (kind == internal::PassKind::kTraced) search.add(pass);
    trained = pass.trained();
    return pass.gradients(options_.scale);
  };
  const Tensors actual = gradients(internal::PassKind::kTraced);
  const internal::ScopeGuard narrow_again = internal::with_wide_weights(*model_);
  window.precision = at::kFloat;
  for (at::Tensor& tensor : window.batches[0].tensors) tensor = tensor.defined() ? internal::widened(tensor) : tensor;
  const Tensors in_fp32 = gradients(internal::PassKind::kReplay);

  GradientFlow flow;
  for (size_t index = 0; index < std::min(actual.size(), in_fp32.size()); ++index) {
    const std::string& name = trained[index].key();
    if (!actual[index].defined() || !in_fp32[index].defined()) {
      flow.without_gradient.push_back(name);
      continue;
    }
    const at::Tensor zero = actual[index].to_dense().eq(0);
    if (zero.all().item<bool>()) flow.only_zeros.push_back(name);
    const auto lost = zero.logical_and(in_fp32[index].to_dense().ne(0)).sum().item<double>();
    flow.underflow.insert(name, lost / static_cast<double>(std::max<int64_t>(zero.numel(), 1)));
  }
  flow.untrained = search.found();
  const std::string sentences = internal::sentences_on(flow.untrained) +
                                internal::sentence_listing("These get only zeros for a gradient:", flow.only_zeros);
  flow.text = sentences.empty() ? "Every parameter trains." : sentences.substr(1);
  return flow;
}

Audit Diagnoser::audit(const Batch& batch, const AuditOptions& options) const {
  internal::check_positive("tolerance", options.tolerance);
  internal::OperatorAuditor auditor(options.tolerance);
  const internal::RecordedWindow window = internal::window_for(*model_, options_, batch);
  internal::ReplayPass pass({.model = *model_, .loss = loss_, .auditor = &auditor}, window, window.batches[0],
                            internal::PassKind::kTraced);
  internal::rethrow_error_of(pass);
  const std::optional<Loss>& loss = pass.loss();
  TORCH_CHECK_VALUE(loss, "ampguard: audit() needs a batch that has a loss");
  std::vector<internal::AuditedCall> calls = auditor.take_calls();
  const bool has_finite_loss = internal::all_finite(loss->mean);
  const auto fits = [&](double scale, bool is_audited) {
    return std::ranges::all_of(pass.gradients(scale, is_audited), internal::all_finite) && has_finite_loss;
  };

  Audit audit;
  audit.scale = options_.scale;
  audit.is_finite = fits(audit.scale, /*is_audited=*/true);
  std::vector<internal::AuditedCall> backward = auditor.take_calls();
  // A routine overflow hides all that follows it, but a kernel that overflows too early would be hidden by a lower
  // scale.
  const auto is_wrong = [](const internal::AuditedCall& call) { return call.check.is_wrong(); };
  const bool may_be_routine = has_finite_loss && std::ranges::none_of(backward, is_wrong);
  for (double scale = audit.scale; may_be_routine && !audit.is_finite && scale > 1;) {
    scale = std::max(scale / 2, 1.0);
    if (!fits(scale, /*is_audited=*/false)) continue;
    audit.scale = scale;
    audit.is_finite = fits(scale, /*is_audited=*/true);
    backward = auditor.take_calls();
  }
  calls.insert(calls.end(), backward.begin(), backward.end());
  internal::summarize(calls, *model_, pass.trace(), audit);
  return audit;
}

}  // namespace ampguard
