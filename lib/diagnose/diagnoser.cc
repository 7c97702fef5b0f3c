#include "ampguard/diagnose/diagnoser.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <functional>
#include <iomanip>
#include <sstream>
#include <unordered_set>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/random_state.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/loss.h"
#include "ampguard/diagnose/internal/non_finite_origin.h"

namespace ampguard {
namespace internal {
namespace {

NamedTensors trainable_parameters(const torch::nn::Module& model) {
  NamedTensors trainable;
  std::unordered_set<const void*> seen;
  for (const auto& item : model.named_parameters()) {
    if (item->requires_grad() && seen.insert(identity_of(*item)).second) trainable.insert(item.key(), item.value());
  }
  TORCH_CHECK_VALUE(!trainable.is_empty(), "ampguard: the model has no trainable parameters");
  return trainable;
}

// A Replayer runs a loss function on a model as often as needed, from the same state each time, and leaves no trace.
class Replayer {
 public:
  Replayer(torch::nn::Module& model, const LossFunction& loss)
      : model_(model), loss_(loss), trainable_(trainable_parameters(model)), device_(trainable_.front()->device()) {}

  // Returns the loss in fp32 or wider, or an undefined tensor if the batch has none.
  at::Tensor loss(const Batch& batch, at::ScalarType precision) const {
    restore_state();
    const at::AutoGradMode with_grad(true);
    const std::optional<Loss> loss = evaluate(loss_, batch, device_, precision);
    return loss ? widened(loss->mean) : at::Tensor();
  }

  // Calls `use` with the loss as it is with no autocast, and with narrow weights and inputs widened.
  void with_fp32_loss(const Batch& batch, const std::function<void(const at::Tensor&)>& use) const {
    std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
    const ScopeGuard swap_back([&] {
      for (const auto& [tensor, narrow] : swapped) tensor.set_data(narrow);
    });
    for (const Tensors& tensors : {model_.parameters(), model_.buffers()}) {
      for (const at::Tensor& tensor : tensors) {
        if (!is_narrow(tensor.scalar_type())) continue;
        swapped.emplace_back(tensor, unversioned(tensor));
        tensor.set_data(widened(tensor.detach()));
      }
    }
    Batch wide;
    for (const at::Tensor& tensor : batch) wide.push_back(tensor.defined() ? widened(tensor) : tensor);
    use(loss(wide, at::kFloat));
  }

  // Returns a scaled gradient for each of trainable(), which is undefined where there is none. The graph is kept.
  Tensors gradients(const at::Tensor& loss, double scale) const {
    if (!loss.requires_grad()) return Tensors(trainable_.size());
    const ScopeGuard quiet = suspend_nan_check();
    return torch::autograd::grad({loss}, trainable_.values(), {at::full_like(loss, scale)}, /*retain_graph=*/true,
                                 /*create_graph=*/false, /*allow_unused=*/true);
  }

  // A tied parameter is listed once.
  const NamedTensors& trainable() const { return trainable_; }

 private:
  void restore_state() const {
    buffers_.restore();
    random_.rewind();
  }

  torch::nn::Module& model_;
  const LossFunction& loss_;
  NamedTensors trainable_;
  at::Device device_;
  BufferSnapshot buffers_{model_};
  mutable RandomScope random_{device_, RnnMasks::kAlways};
  ScopeGuard restore_at_the_end_{[this] { restore_state(); }};
};

std::string short_type_name(at::ScalarType type) {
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

Diagnosis explain_forward(const Replayer& replayer, const Batch& batch, const std::optional<ForwardOrigin>& origin) {
  Diagnosis diagnosis{.cause = Cause::kModelFault};
  for (const auto& item : replayer.trainable()) {
    if (!all_finite(item.value())) diagnosis.parameters.push_back(item.key());
  }
  if (!diagnosis.parameters.empty() || !origin) {
    diagnosis.text = "The loss is not finite because of a weight, a buffer or a constant that was not finite already." +
                     sentence_listing("Such weights:", diagnosis.parameters);
    return diagnosis;
  }
  diagnosis.operation = origin->operation;
  diagnosis.parameters = parameters_behind(origin->inputs, replayer.trainable());

  bool narrow_only = false;
  try {
    replayer.with_fp32_loss(batch, [&](const at::Tensor& loss) { narrow_only = loss.defined() && all_finite(loss); });
  } catch (const c10::Error&) {
    // The model has casts of its own, and cannot run in fp32.
    narrow_only = is_narrow(origin->output.scalar_type()) && origin->output.isinf().any().item<bool>();
  }
  if (narrow_only) diagnosis.cause = Cause::kForwardOverflow;
  diagnosis.text = "In the forward pass, " + diagnosis.operation + " makes non-finite values of finite ones. " +
                   (narrow_only ? "In fp32 it does not, and no loss scale can help: run that part in fp32 or bf16."
                                : "It does so in fp32 too, so the fault is the model's own.") +
                   sentence_listing("It is computed from", diagnosis.parameters);
  return diagnosis;
}

Diagnosis explain_backward(const Replayer& replayer, const at::Tensor& loss, double scale) {
  Diagnosis diagnosis{.cause = Cause::kModelFault, .in_backward = true};
  const auto search_at = [&](double at_scale) {
    Tensors gradients;
    auto origin = find_backward_origin(loss, [&] { gradients = replayer.gradients(loss, at_scale); });
    diagnosis.operation = origin ? origin->operation : "the sum of a parameter's gradients";
    diagnosis.parameters.clear();
    for (size_t index = 0; index < gradients.size(); ++index) {
      if (!all_finite(gradients[index])) diagnosis.parameters.push_back(replayer.trainable()[index].key());
    }
    return origin;
  };
  for (double lower = scale; lower > 1 && !diagnosis.fitting_scale;) {
    lower = std::max(lower / 2, 1.0);
    if (std::ranges::all_of(replayer.gradients(loss, lower), all_finite)) diagnosis.fitting_scale = lower;
  }
  if (!diagnosis.fitting_scale) {
    search_at(std::min(scale, 1.0));
    diagnosis.text = "In the backward pass, " + diagnosis.operation +
                     " gives a non-finite gradient even at scale 1, so the fault is the model's own." +
                     sentence_listing("It spoils the gradients of", diagnosis.parameters);
    return diagnosis;
  }

  const double fitting = *diagnosis.fitting_scale;
  const std::optional<BackwardOrigin> origin = search_at(scale);
  diagnosis.cause = Cause::kScaleTooHigh;
  std::ostringstream text;
  text << std::setprecision(9) << (origin && origin->next_to_loss ? "The loss gradient" : "A gradient");
  if (origin) {
    diagnosis.value = origin->value;
    if (!diagnosis.value)
      diagnosis.value = value_at_origin(loss, *origin, [&] { replayer.gradients(loss, fitting); }) * scale / fitting;
    text << " of " << std::setprecision(6) << *diagnosis.value << " (" << std::setprecision(4)
         << *diagnosis.value / scale << " x " << std::setprecision(9) << scale << ")";
  }
  text << " from " << diagnosis.operation << " does not fit " << (origin ? short_type_name(origin->type) : "its type")
       << ". Everything fits at scale " << fitting << ". This is routine: the scaler skips the step and backs off."
       << sentence_listing("It spoils the gradients of", diagnosis.parameters);
  diagnosis.text = text.str();
  return diagnosis;
}

}  // namespace
}  // namespace internal

Diagnoser::Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options)
    : model_(&model), loss_(std::move(loss)), options_(options) {
  TORCH_CHECK_VALUE(loss_, "ampguard: the Diagnoser's loss function is empty");
  internal::check_positive("scale", options.scale);
}

Diagnosis Diagnoser::explain(const Batch& batch) const {
  const internal::Replayer replayer(*model_, loss_);
  at::Tensor loss;
  const auto origin = internal::find_forward_origin([&] { loss = replayer.loss(batch, options_.precision); });
  const bool finite_loss = loss.defined() && internal::all_finite(loss);
  if (finite_loss && std::ranges::all_of(replayer.gradients(loss, options_.scale), internal::all_finite)) {
    return {.text = "The loss and all gradients are finite."};
  }
  if (finite_loss) {
    // An input may hold infinities on purpose, so it is blamed only if a lower scale does not help.
    const Diagnosis diagnosis = internal::explain_backward(replayer, loss, options_.scale);
    return diagnosis.cause == Cause::kScaleTooHigh ? diagnosis : internal::blame_input(batch).value_or(diagnosis);
  }
  if (const std::optional<Diagnosis> input = internal::blame_input(batch)) return *input;
  if (!loss.defined() && !origin) return {.text = "The batch has no loss, and no operator gave a non-finite value."};
  return internal::explain_forward(replayer, batch, origin);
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

  const internal::Replayer replayer(*model_, loss_);
  // Over one row BatchNorm would find no variance and blow healthy gradients up, so it uses its running statistics.
  const internal::ScopeGuard modes = internal::keep_modes(*model_);
  for (torch::nn::Module* module : internal::all_modules(*model_)) {
    if (internal::batch_norm_options(*module) != nullptr) module->eval();
  }
  std::vector<int64_t> bad;
  for (int64_t row = 0; row < rows.value_or(0); ++row) {
    // The row is given twice, because a BatchNorm that keeps no statistics needs two rows.
    Batch alone = batch;
    for (size_t index = 0; index < batch.size(); ++index) {
      if (!axes[index]) continue;
      const at::Tensor one = batch[index].narrow(*axes[index], row, 1);
      alone[index] = at::cat({one, one}, *axes[index]);
    }
    const at::Tensor loss = replayer.loss(alone, options_.precision);
    const double share = options_.scale / static_cast<double>(*rows);
    if (!loss.defined() || !internal::all_finite(loss) ||
        !std::ranges::all_of(replayer.gradients(loss, share), internal::all_finite)) {
      bad.push_back(row);
    }
  }
  return bad;
}

GradientFlow Diagnoser::gradient_flow(const Batch& batch) const {
  const internal::Replayer replayer(*model_, loss_);
  const auto gradients_of = [&](const at::Tensor& loss) {
    TORCH_CHECK_VALUE(loss.defined(), "ampguard: gradient_flow() needs a batch that has a loss");
    return replayer.gradients(loss, options_.scale);
  };
  const Tensors actual = gradients_of(replayer.loss(batch, options_.precision));
  Tensors in_fp32;
  replayer.with_fp32_loss(batch, [&](const at::Tensor& loss) { in_fp32 = gradients_of(loss); });

  GradientFlow flow;
  for (size_t index = 0; index < actual.size(); ++index) {
    const std::string& name = replayer.trainable()[index].key();
    if (!actual[index].defined() || !in_fp32[index].defined()) {
      flow.without_gradient.push_back(name);
      continue;
    }
    const at::Tensor zero = actual[index].to_dense().eq(0);
    if (zero.all().item<bool>()) flow.only_zeros.push_back(name);
    const auto lost = zero.logical_and(in_fp32[index].to_dense().ne(0)).sum().item<double>();
    flow.underflow.insert(name, lost / static_cast<double>(std::max<int64_t>(zero.numel(), 1)));
  }
  return flow;
}

}  // namespace ampguard
