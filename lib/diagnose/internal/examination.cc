#include "ampguard/diagnose/internal/examination.h"

#include <ATen/ops/empty.h>

#include <map>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/blame.h"
#include "ampguard/diagnose/internal/untrained.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/optim/internal/gradient_sums.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

NamedTensors copies_of_buffers(const torch::nn::Module& model) {
  NamedTensors copies = model.named_buffers();
  for (auto& item : copies) *item = item->detach().clone();
  return copies;
}

double squared_norm_of(const at::Tensor& gradient) {
  if (!gradient.defined()) return 0;
  const at::Tensor values = (gradient.is_sparse() ? gradient.coalesce().values() : gradient).abs();
  return values.to(at::kDouble).square().sum().item<double>();
}

bool have_same_bits(std::optional<double> a, std::optional<double> b) {
  return a == b || (a && b && is_nan(*a) && is_nan(*b));
}

bool is_lack_of_memory(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (...) {
    return false;
  }
}

bool has_a_finite_loss(const ReplayPass& pass) {
  const std::optional<Loss>& loss = pass.loss();
  return loss && all_finite(loss->mean);
}

RecordedWindow at_scale_1(RecordedWindow window) {
  window.scale = 1;
  return window;
}

struct BatchFinding {
  std::optional<FailureKind> failure = std::nullopt;
  bool has_overflowed = false;
  std::string error = {};
  Blame blame = {};
  // These are the batch's parts in the window's loss and norm, and what is to blame if either is a spike.
  double weighted_loss = 0;
  double weighted_norm = 0;
  Blame for_the_loss = {};
  Blame for_the_norm = {};
};

class Examiner {
 public:
  Examiner(const ReplaySubject& subject, const RecordedWindow& window, Scrutiny scrutiny)
      : subject_(subject), window_(window), scrutiny_(scrutiny), untrained_(subject.model, window.trained) {}

  Examination run() {
    found_.result.same_losses = true;
    for (RecordedBatch batch : window_.batches) {
      TORCH_CHECK(std::chrono::steady_clock::now() < subject_.deadline, "ampguard: the time for a replay is over");
      if (batch.buffers) buffers_ = batch.buffers;
      batch.buffers = buffers_;
      if (run_pass(batch, window_) || !run_pass(batch, at_scale_1(window_)) || findings_.back().failure) continue;
      findings_.back().has_overflowed = true;
      findings_.back().blame = {{.cause = Cause::kScaleTooHigh,
                                 .text = "The loss function uses the loss scale, and is finite only at a lower one."}};
    }
    take_the_mean();
    found_.mean_loss = mean_loss();
    const std::optional<size_t> blamed = judge();
    if (blamed) blame_.diagnosis.batch = static_cast<int64_t>(*blamed);
    if (scrutiny_ == Scrutiny::kExplain) finish_the_text(blamed);
    found_.diagnosis = blame_.diagnosis;
    return std::move(found_);
  }

 private:
  bool is_traced() const { return scrutiny_ >= Scrutiny::kBlame; }
  PassKind kind_of_pass() const {
    if (is_traced()) return PassKind::kTraced;
    return scrutiny_ == Scrutiny::kReplay ? PassKind::kReplay : PassKind::kAsInTraining;
  }

  // Returns false, and finds nothing, if the loss has used a scale above 1 and is not finite.
  bool run_pass(const RecordedBatch& batch, const RecordedWindow& window) {
    ReplayPass pass(subject_, window, batch, kind_of_pass());
    if (window.scale > 1 && pass.has_used_the_scale() && !has_a_finite_loss(pass)) return false;
    if (batch.was_used && window.batches.size() > 1) buffers_ = copies_of_buffers(subject_.model);
    findings_.push_back(look_at(pass, batch));
    if (scrutiny_ == Scrutiny::kExplain) untrained_.add(pass);
    RecordedBatch& played = found_.played.emplace_back(batch);
    played.draws = pass.draws();
    played.cut.reset();
    return true;
  }

  BatchFinding thrown(ReplayPass& pass, const std::exception_ptr& error, const std::optional<GraphNode>& thrower) {
    found_.is_out_of_memory = found_.is_out_of_memory || is_lack_of_memory(error);
    BatchFinding finding{.failure = FailureKind::kException, .error = text_of_error(error)};
    if (is_traced()) finding.blame = Blamer(subject_.model, pass).exception(finding.error, thrower);
    return finding;
  }

  BatchFinding look_at(ReplayPass& pass, const RecordedBatch& batch) {
    const std::optional<Loss>& loss = pass.loss();
    const std::optional<double> value = loss ? std::optional(loss->mean.item<double>()) : std::nullopt;
    found_.result.losses.push_back(value);
    found_.result.same_losses = found_.result.same_losses && have_same_bits(value, batch.loss);
    if (pass.error()) return thrown(pass, pass.error(), std::nullopt);
    if (!loss || !value) return {};
    if (!is_finite(*value) || !pass.spoiled_statistics().empty()) {
      BatchFinding finding{.failure =
                               is_finite(*value) ? FailureKind::kNonFiniteStatistics : FailureKind::kNonFiniteLoss};
      if (!is_traced()) return finding;
      const Blamer blamer(subject_.model, pass);
      finding.blame = is_finite(*value) ? blamer.non_finite_statistics() : blamer.non_finite_loss();
      return finding;
    }
    // A batch that the run has vetoed or left out stays out of the mean, unless it was the failure.
    const bool counts = batch.was_used || !batch.loss || window_.failure != FailureKind::kSpike;
    const bool is_recorded = window_.weight_before_shrinking && batch.weight > 0;
    const double weight = !counts ? 0 : (is_recorded ? batch.weight : loss->weight());
    BackwardTrace backward;
    BatchFinding finding;
    if (const std::exception_ptr error = error_of([&] { finding = run_backward(pass, batch, weight, backward); }))
      return thrown(pass, error, backward.thrower);
    finding.weighted_loss = *value * weight * batch.share;
    found_.total_weight += weight;
    return finding;
  }

  BatchFinding run_backward(ReplayPass& pass, const RecordedBatch& batch, double weight, BackwardTrace& backward) {
    const auto gradients_at = [&](double scale) {
      Tensors gradients;
      const auto run = [&] { gradients = pass.gradients(scale * batch.share); };
      backward = {};
      const at::Tensor loss = pass.loss().value_or(at::Tensor()).mean;
      is_traced() ? backward.observe(loss, pass.trained().values(), scale * batch.share, run) : run();
      return gradients;
    };
    BatchFinding finding;
    Tensors gradients = gradients_at(window_.scale);
    double factor = 1;
    if (!std::ranges::all_of(gradients, all_finite)) {
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): gradients_at() overwrites `backward`
      const BackwardTrace at_scale = backward;
      const Tensors unscaled = window_.scale > 1 ? gradients_at(1) : gradients;
      finding.has_overflowed = std::ranges::all_of(unscaled, all_finite);
      if (!finding.has_overflowed) finding.failure = FailureKind::kNonFiniteGradient;
      if (is_traced()) {
        const Blamer blamer(subject_.model, pass);
        finding.blame = finding.failure ? blamer.non_finite_gradient(backward, unscaled)
                                        : blamer.scale_too_high(at_scale, gradients, window_.scale * batch.share,
                                                                scrutiny_ == Scrutiny::kExplain);
      }
      // The run would have backed off, so the window is judged on the gradients that fit.
      if (finding.has_overflowed) std::tie(gradients, factor) = std::pair(unscaled, window_.scale);
    }
    if (scrutiny_ == Scrutiny::kRoutine) return finding;
    if (is_traced() && window_.failure == FailureKind::kSpike) {
      finding.for_the_loss = Blamer(subject_.model, pass).spike_in_loss();
      finding.for_the_norm = Blamer(subject_.model, pass).spike_in_norm(backward, gradients);
      for (const at::Tensor& gradient : gradients) finding.weighted_norm += squared_norm_of(gradient);
      finding.weighted_norm = std::sqrt(finding.weighted_norm) * weight * factor;
    }
    if (weight > 0) add_up(pass.trained(), gradients, batch, weight * factor);
    return finding;
  }

  // The arithmetic is the Trainer's, so that the bits are too: each rank sums its own batches first.
  void add_up(const NamedTensors& trained, const Tensors& gradients, const RecordedBatch& batch, double weight) {
    Tensors holders;
    for (const at::Tensor& gradient : gradients) {
      at::Tensor& holder = holders.emplace_back(at::empty({}));
      holder.mutable_grad() = gradient;
    }
    if (trained.size() > names_.size()) names_ = trained.keys();
    has_one_batch_ = window_.batches.size() == 1 && !window_.weight_before_shrinking && weight == batch.weight;
    sums_[batch.rank].take_gradients(holders, has_one_batch_ ? 1 : weight);
  }

  void take_the_mean() {
    found_.total_weight = window_.weight_before_shrinking.value_or(found_.total_weight);
    const double divisor = has_one_batch_ || found_.total_weight == 0 ? 1 : found_.total_weight;
    const auto factor = static_cast<float>(1 / (window_.scale * divisor));
    double squares = 0;
    for (size_t index = 0; index < names_.size(); ++index) {
      at::Tensor total;
      for (const auto& [rank, each] : sums_) {
        const at::Tensor sum = index < each.sums.size() ? each.sums[index] : at::Tensor();
        if (sum.defined()) total = total.defined() ? total.to_dense().add(sum) : sum;
      }
      if (total.defined()) squares += squared_norm_of(found_.result.gradients.insert(names_[index], total.mul(factor)));
    }
    found_.result.grad_norm = std::sqrt(squares);
  }

  // Returns the batch that is to blame. Of several that fail, that is the first to fail as the run has said.
  std::optional<size_t> judge() {
    const auto conclude = [&](std::optional<FailureKind> failure, auto finding, Blame BatchFinding::* blame) {
      found_.result.failure = failure;
      found_.result.error = finding->error;
      blame_ = (*finding).*blame;
      return static_cast<size_t>(finding - findings_.begin());
    };
    const auto overflow = std::ranges::find_if(findings_, &BatchFinding::has_overflowed);
    found_.has_overflowed = overflow != findings_.end();
    // A window that has no failure yet may have been skipped for its gradients.
    const std::optional<FailureKind> expected = window_.failure.value_or(FailureKind::kNonFiniteGradient);
    auto failed = std::ranges::find(findings_, expected, &BatchFinding::failure);
    if (failed == findings_.end()) {
      // A batch that was left out had no part in the step, and so is no cause of a spike or an overflow.
      if (found_.has_overflowed && !window_.failure) return conclude(std::nullopt, overflow, &BatchFinding::blame);
      if (const bool in_loss = mean_loss() > window_.loss_limit;
          in_loss || found_.result.grad_norm > window_.norm_limit) {
        const auto largest = std::ranges::max_element(
            findings_, {}, in_loss ? &BatchFinding::weighted_loss : &BatchFinding::weighted_norm);
        return conclude(FailureKind::kSpike, largest,
                        in_loss ? &BatchFinding::for_the_loss : &BatchFinding::for_the_norm);
      }
      failed = std::ranges::find_if(findings_, [](const BatchFinding& each) { return each.failure.has_value(); });
    }
    if (failed != findings_.end()) return conclude(failed->failure, failed, &BatchFinding::blame);
    if (found_.has_overflowed) {
      return conclude(window_.overflow_fails ? std::optional(FailureKind::kStall) : std::nullopt, overflow,
                      &BatchFinding::blame);
    }
    if (scrutiny_ != Scrutiny::kRoutine && found_.result.gradients.is_empty() &&
        (has_a_loss() || window_.failure == FailureKind::kStall)) {
      found_.result.failure = FailureKind::kStall;
      blame_.diagnosis.cause = Cause::kNoGradient;
    }
    return std::nullopt;
  }

  bool has_a_loss() const {
    return std::ranges::any_of(found_.result.losses, [](std::optional<double> loss) { return loss.has_value(); });
  }

  double mean_loss() const {
    double sum = 0;
    for (const BatchFinding& finding : findings_) sum += finding.weighted_loss;
    return found_.total_weight > 0 ? sum / found_.total_weight : -INFINITY;
  }

  bool passes_in_fp32(size_t blamed) const {
    RecordedWindow wide = window_;
    wide.precision = at::kFloat;
    wide.scale = 1;
    wide.failure.reset();
    wide.loss_limit = wide.norm_limit = INFINITY;
    wide.batches = {found_.played[blamed]};
    for (at::Tensor& tensor : wide.batches[0].tensors) {
      if (tensor.defined()) tensor = widened(tensor.detach()).requires_grad_(tensor.requires_grad());
    }
    const ScopeGuard narrow_again = with_wide_weights(subject_.model);
    const std::optional<FailureKind> failure = examine(subject_, wide, Scrutiny::kReplay).result.failure;
    // A model that has casts of its own may be unable to run in fp32, or may overflow in them all the same.
    return !failure || blame_.is_narrow_overflow;
  }

  void finish_the_text(std::optional<size_t> blamed) {
    Diagnosis& diagnosis = blame_.diagnosis;
    if (blame_.is_forward_accident && blamed) {
      const bool fits = passes_in_fp32(*blamed);
      if (fits) diagnosis.cause = Cause::kForwardOverflow;
      diagnosis.text += fits ? " The fault lies in the narrow type, and no loss scale can help: run that part in fp32."
                             : " The same happens in fp32, so the fault is the model's own.";
    } else if (diagnosis.cause == Cause::kScaleTooHigh) {
      diagnosis.text += window_.overflow_fails
                            ? " The run's scale cannot go lower, so give it a lower floor, or use bf16."
                            : " This is routine: the scaler skips the step and backs off.";
    } else if (diagnosis.cause == Cause::kSpike) {
      const bool in_loss = mean_loss() > window_.loss_limit;
      diagnosis.text = c10::str(in_loss ? "The loss" : "The gradient norm", " is ",
                                in_loss ? mean_loss() : found_.result.grad_norm, ", above the run's limit of ",
                                in_loss ? window_.loss_limit : window_.norm_limit, ".", diagnosis.text);
    } else if (diagnosis.cause == Cause::kNoGradient || diagnosis.cause == Cause::kNone) {
      diagnosis.text = !has_a_loss() ? "The loss function gives no loss."
                       : diagnosis.cause == Cause::kNone
                           ? "The loss and all gradients are finite."
                           : "The loss gives none of the optimizer's parameters a gradient.";
    }
    diagnosis.text += blame_.more_text;
    if (blamed && window_.batches.size() > 1) diagnosis.text += sentence_on_batch(*blamed);
    if (!found_.result.failure && window_.failure) diagnosis.text += sentence_on_not_recurring();
    diagnosis.untrained = untrained_.found();
    diagnosis.text += sentences_on(diagnosis.untrained);
  }

  std::string sentence_on_batch(size_t blamed) const {
    const int64_t rank = window_.batches[blamed].rank;
    const auto first = std::ranges::find(window_.batches, rank, &RecordedBatch::rank) - window_.batches.begin();
    return c10::str(" This is in micro-batch ", blamed - first, " of the window",
                    window_.batches.back().rank > 0 ? c10::str(", on rank ", rank, ".") : ".");
  }

  std::string sentence_on_not_recurring() const {
    const std::string lead =
        " So the run's failure, " + to_string(window_.failure.value_or(FailureKind::kStall)) + ", does not recur";
    if (!window_.is_whole) return lead + ", but not all of the window's batches could be kept as they were.";
    if (found_.result.same_losses || window_.weight_before_shrinking)
      return lead + ". Unless the model has been mended, it came from outside these passes, or was transient.";
    return lead +
           ", and the losses differ from the run's. Unless the model has been mended, it depends on the device, on a "
           "fused operator's dropout, or on state that is neither a parameter nor a buffer.";
  }

  const ReplaySubject& subject_;
  const RecordedWindow& window_;
  Scrutiny scrutiny_;
  UntrainedSearch untrained_;
  std::optional<NamedTensors> buffers_;  // The next batch starts from these, unless it has its own.
  std::vector<BatchFinding> findings_;
  std::vector<std::string> names_;
  std::map<int64_t, GradientSums> sums_;  // Each rank has its own sums.
  bool has_one_batch_ = false;
  Blame blame_;
  Examination found_;
};

}  // namespace

Examination examine(const ReplaySubject& subject, const RecordedWindow& window, Scrutiny scrutiny) {
  return Examiner(subject, window, scrutiny).run();
}

OverflowFinding look_into_overflow(const ReplaySubject& subject, RecordedWindow window) {
  // An overflow that was close may not recur at the same scale, because a GPU adds in no fixed order.
  window.scale *= 2;
  window.failure = FailureKind::kNonFiniteGradient;
  const bool is_whole = window.is_whole;
  std::optional<NamedTensors> buffers;
  std::vector<RecordedBatch> used;
  for (RecordedBatch& batch : window.batches) {
    if (batch.buffers) buffers = batch.buffers;
    if (!batch.was_used) continue;
    used.push_back(batch);
    used.back().buffers = std::exchange(buffers, std::nullopt);
  }
  window.batches = used;
  const Examination found = examine(subject, window, Scrutiny::kRoutine);
  return {.fails_at_scale_1 = found.result.failure == FailureKind::kNonFiniteGradient,
          .overflows_again = found.has_overflowed,
          .is_exact = is_whole && found.result.same_losses && !found.result.failure};
}

bool is_spoiled_by_the_scale(const ReplaySubject& subject, const RecordedWindow& window, size_t batch) {
  const ReplayPass pass(subject, at_scale_1(window), window.batches.at(batch), PassKind::kAsInTraining);
  return pass.has_used_the_scale() && has_a_finite_loss(pass);
}

// If the passes are exactly those of the run and still nothing overflows, the scale was not the cause either.
bool is_routine(const std::vector<OverflowFinding>& findings) {
  return std::ranges::none_of(findings, &OverflowFinding::fails_at_scale_1) &&
         (std::ranges::any_of(findings, &OverflowFinding::overflows_again) ||
          !std::ranges::all_of(findings, &OverflowFinding::is_exact));
}

}  // namespace ampguard::internal
