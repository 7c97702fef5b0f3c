#include <algorithm>
#include <iomanip>
#include <sstream>

#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/diagnose/internal/probe.h"
#include "ampguard/diagnose/internal/watch.h"

namespace ampguard {
namespace {

using internal::all_finite;

std::string usual_name(at::ScalarType type) {
  if (type == at::kHalf) return "fp16";
  if (type == at::kBFloat16) return "bf16";
  return type == at::kFloat ? "fp32" : c10::toString(type);
}

std::string sentence_listing(const char* lead, std::vector<std::string> names) {
  constexpr size_t kListed = 4;
  if (names.empty()) return "";
  const size_t more = names.size() - std::min(names.size(), kListed);
  names.resize(names.size() - more);
  return c10::str(" ", lead, " ", c10::Join(", ", names), more > 0 ? c10::str(" and ", more, " more.") : ".");
}

std::optional<Diagnosis> blame_input(const Batch& batch) {
  const auto bad = std::ranges::find_if_not(batch, all_finite);
  if (bad == batch.end()) return std::nullopt;
  return Diagnosis{.cause = Cause::kBadInput,
                   .text = c10::str("Tensor ", bad - batch.begin(), " of the batch holds ",
                                    bad->to_dense().isfinite().logical_not().sum().item<int64_t>(),
                                    " inf or NaN values. The fault is in the data; bad_rows() says where.")};
}

Diagnosis explain_forward(const internal::Probe& probe, const Batch& batch,
                          const std::optional<internal::ForwardCulprit>& culprit) {
  Diagnosis diagnosis{.cause = Cause::kModelFault};
  for (const auto& item : probe.trainable()) {
    if (!all_finite(item.value())) diagnosis.parameters.push_back(item.key());
  }
  if (!diagnosis.parameters.empty() || !culprit) {
    diagnosis.text = "The loss is not finite because of a weight, a buffer or a constant that was not finite already." +
                     sentence_listing("Such weights:", diagnosis.parameters);
    return diagnosis;
  }
  diagnosis.operation = culprit->operation;
  diagnosis.parameters = internal::parameters_behind(culprit->inputs, probe.trainable());

  bool narrow_only = false;
  try {
    probe.with_fp32_loss(batch, [&](const at::Tensor& loss) { narrow_only = loss.defined() && all_finite(loss); });
  } catch (const c10::Error&) {
    // The model has casts of its own, and cannot run in fp32.
    narrow_only = internal::is_narrow(culprit->output.scalar_type()) && culprit->output.isinf().any().item<bool>();
  }
  if (narrow_only) diagnosis.cause = Cause::kForwardOverflow;
  diagnosis.text = "In the forward pass, " + diagnosis.operation + " makes non-finite values of finite ones. " +
                   (narrow_only ? "In fp32 it does not, and no loss scale can help: run that part in fp32 or bf16."
                                : "It does so in fp32 too, so the fault is the model's own.") +
                   sentence_listing("It is computed from", diagnosis.parameters);
  return diagnosis;
}

Diagnosis explain_backward(const internal::Probe& probe, const at::Tensor& loss, double scale) {
  Diagnosis diagnosis{.cause = Cause::kModelFault, .in_backward = true};
  const auto watched_at = [&](double watched_scale) {
    Tensors gradients;
    auto culprit = internal::watch_backward(loss, [&] { gradients = probe.gradients(loss, watched_scale); });
    diagnosis.operation = culprit ? culprit->operation : "the sum of a parameter's gradients";
    diagnosis.parameters.clear();
    for (size_t index = 0; index < gradients.size(); ++index) {
      if (!all_finite(gradients[index])) diagnosis.parameters.push_back(probe.trainable()[index].key());
    }
    return culprit;
  };
  for (double lower = scale; lower > 1 && !diagnosis.fitting_scale;) {
    lower = std::max(lower / 2, 1.0);
    if (std::ranges::all_of(probe.gradients(loss, lower), all_finite)) diagnosis.fitting_scale = lower;
  }
  if (!diagnosis.fitting_scale) {
    watched_at(std::min(scale, 1.0));
    diagnosis.text = "In the backward pass, " + diagnosis.operation +
                     " gives a non-finite gradient even at scale 1, so the fault is the model's own." +
                     sentence_listing("It spoils the gradients of", diagnosis.parameters);
    return diagnosis;
  }

  const double fitting = *diagnosis.fitting_scale;
  const std::optional<internal::BackwardCulprit> culprit = watched_at(scale);
  diagnosis.cause = Cause::kScaleTooHigh;
  std::ostringstream text;
  text << std::setprecision(9) << (culprit && culprit->next_to_loss ? "The loss gradient" : "A gradient");
  if (culprit) {
    diagnosis.value = culprit->value;
    if (!diagnosis.value)
      diagnosis.value = internal::value_in(loss, *culprit, [&] { probe.gradients(loss, fitting); }) * scale / fitting;
    text << " of " << std::setprecision(6) << *diagnosis.value << " (" << std::setprecision(4)
         << *diagnosis.value / scale << " x " << std::setprecision(9) << scale << ")";
  }
  text << " from " << diagnosis.operation << " does not fit " << (culprit ? usual_name(culprit->type) : "its type")
       << ". Everything fits at scale " << fitting << ". This is routine: the scaler skips the step and backs off."
       << sentence_listing("It spoils the gradients of", diagnosis.parameters);
  diagnosis.text = text.str();
  return diagnosis;
}

}  // namespace

Diagnosis Diagnoser::explain(const Batch& batch) const {
  const internal::Probe probe(*model_, loss_);
  at::Tensor loss;
  const auto culprit = internal::watch_forward([&] { loss = probe.loss(batch, options_.precision); });
  const bool finite_loss = loss.defined() && all_finite(loss);
  if (finite_loss && std::ranges::all_of(probe.gradients(loss, options_.scale), all_finite)) {
    return {.text = "The loss and all gradients are finite."};
  }
  if (finite_loss) {
    // An input may hold infinities on purpose, so it is blamed only if a lower scale does not help.
    const Diagnosis diagnosis = explain_backward(probe, loss, options_.scale);
    return diagnosis.cause == Cause::kScaleTooHigh ? diagnosis : blame_input(batch).value_or(diagnosis);
  }
  if (const std::optional<Diagnosis> input = blame_input(batch)) return *input;
  if (!loss.defined() && !culprit) return {.text = "The batch has no loss, and no operator gave a non-finite value."};
  return explain_forward(probe, batch, culprit);
}

}  // namespace ampguard
