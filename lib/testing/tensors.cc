#include "ampguard/testing/tensors.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <iomanip>
#include <sstream>

namespace ampguard::testing {
namespace {

at::Tensor as_doubles(const at::Tensor& tensor) { return tensor.detach().to_dense().to(at::kCPU, at::kDouble); }

// The text says by how much an element is off, what the tolerance allows it, and how that bound is made.
std::string against_the_bound(double actual, double expected, const Tolerance& tolerance) {
  const double error = std::abs(actual - expected);
  if (!std::isfinite(error)) return "";
  if (tolerance.absolute > 0 || tolerance.relative > 0) {
    return c10::str("; it is off by ", error, ", and may be off by ",
                    tolerance.absolute + (tolerance.relative * std::abs(expected)), " = .absolute ", tolerance.absolute,
                    " + .relative ", tolerance.relative, " * |", expected, "|");
  }
  const bool looks_like_rounding = tolerance.relative_l2_error == 0 && error < 0.01 * std::abs(expected);
  return looks_like_rounding ? c10::str("; it is off by ", error, ", and no Tolerance was given") : "";
}

}  // namespace

NamedTensors copies_of(const NamedTensors& tensors) {
  NamedTensors copies;
  for (const auto& item : tensors) copies.insert(item.key(), item->detach().clone());
  return copies;
}

NamedTensors state_of(const torch::nn::Module& model) {
  NamedTensors state = copies_of(model.named_parameters());
  state.update(copies_of(model.named_buffers()));
  return state;
}

NamedTensors gradients_of(const torch::nn::Module& model) {
  NamedTensors gradients;
  for (const auto& item : model.named_parameters()) {
    gradients.insert(item.key(), item->grad().defined() ? item->grad().clone() : at::zeros_like(item.value()));
  }
  return gradients;
}

void load_into(torch::nn::Module& model, const NamedTensors& values) {
  NamedTensors state = model.named_parameters();
  state.update(model.named_buffers());
  for (const auto& item : values) state[item.key()].detach().copy_(item.value());
}

std::string preview(const at::Tensor& tensor) {
  constexpr int64_t kShown = 6;
  const at::Tensor values = as_doubles(tensor).flatten();
  std::ostringstream text;
  text << std::setprecision(9);
  for (int64_t index = 0; index < std::min(values.numel(), kShown); ++index) {
    text << (index > 0 ? ", " : "") << values[index].item<double>();
  }
  return tensor.dim() == 0 ? text.str() : "[" + text.str() + (values.numel() > kShown ? ", ...]" : "]");
}

std::string difference(const at::Tensor& actual, const at::Tensor& expected, const Tolerance& tolerance) {
  if (!actual.defined()) return "expected " + preview(expected) + ", actual undefined";
  if (actual.sizes() != expected.sizes())
    return c10::str("expected shape ", expected.sizes(), ", actual ", actual.sizes());
  const at::Tensor got = as_doubles(actual);
  const at::Tensor wanted = as_doubles(expected);
  const at::Tensor close = got.isclose(wanted, tolerance.relative, tolerance.absolute, /*equal_nan=*/true);
  if (close.all().item<bool>()) return "";
  const auto error = ((got - wanted).norm() / wanted.norm()).item<double>();
  if (error <= tolerance.relative_l2_error && tolerance.relative_l2_error > 0) return "";

  std::string text = "expected " + preview(wanted) + ", actual " + preview(got);
  const auto first = close.flatten().logical_not().nonzero()[0].item<int64_t>();
  const at::Tensor got_first = got.flatten()[first];
  const at::Tensor wanted_first = wanted.flatten()[first];
  if (got.numel() > 1)
    text += c10::str("; element ", first, " is ", preview(got_first), " for ", preview(wanted_first));
  text += against_the_bound(got_first.item<double>(), wanted_first.item<double>(), tolerance);
  if (got.numel() > 1 || tolerance.relative_l2_error > 0) text += c10::str("; the relative L2 error is ", error);
  if (tolerance.relative_l2_error > 0) text += c10::str(", and .relative_l2_error is ", tolerance.relative_l2_error);
  return text;
}

std::string difference(const NamedTensors& actual, const NamedTensors& expected, const Tolerance& tolerance) {
  if (actual.size() != expected.size()) {
    return "expected [" + c10::Join(", ", expected.keys()) + "], actual [" + c10::Join(", ", actual.keys()) + "]";
  }
  for (const auto& item : expected) {
    const at::Tensor* found = actual.find(item.key());
    const std::string text = difference(found != nullptr ? *found : at::Tensor(), item.value(), tolerance);
    if (!text.empty()) return item.key() + ": " + text;
  }
  return "";
}

}  // namespace ampguard::testing
