#include "ampguard/diagnose/internal/fp64_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <array>
#include <cfloat>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/fused_formulas.h"
#include "ampguard/diagnose/internal/operator_trace.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

constexpr double kFp16Epsilon = 0x1p-10;
constexpr double kBf16Epsilon = 0x1p-7;
// A narrow kernel adds up in fp32 and rounds once, but an fp32 kernel rounds at every addition.
constexpr double kFp32Rounding = 256 * FLT_EPSILON;

struct Rounding {
  at::ScalarType type = at::kDouble;
  double relative = 0;
  double smallest_normal = FLT_MIN;
};

Rounding rounding_in(const KernelCall& call, const Tensors& results) {
  Tensors tensors = call.tensors_read();
  tensors.insert(tensors.end(), results.begin(), results.end());
  // On a GPU these may use TF32, which cuDNN does by default and which has as many digits as fp16.
  const bool may_use_tf32 = results[0].is_cuda() && call.has_in_its_name({"mm", "convolution", "rnn", "attention"});
  Rounding rounding;
  for (const at::Tensor& tensor : tensors) {
    const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
    if (!has_kernel(type)) continue;
    const bool has_ten_bits = type == at::kHalf || may_use_tf32;
    const double relative = type == at::kBFloat16 ? kBf16Epsilon : (has_ten_bits ? kFp16Epsilon : kFp32Rounding);
    if (type == at::kHalf) rounding.smallest_normal = 0x1p-14;
    if (relative < rounding.relative || (relative == rounding.relative && type == at::kFloat)) continue;
    rounding.type = type;
    rounding.relative = relative;
  }
  return rounding;
}

OperatorCall::Values run_in_fp64(const KernelCall& call, const KernelCall::Change& change) {
  if (is_fused_attention(call)) return attention_formula(call.in_fp64(std::nullopt, change));
  if (is_fused_rnn(call)) return rnn_formula(call.in_fp64(at::kCPU, change));
  // On a GPU, a convolution in fp64 would be left to the same cuDNN that is in question.
  const auto device = call.has_in_its_name({"convolution"}) ? std::optional<at::Device>(at::kCPU) : std::nullopt;
  const KernelCall wide = call.in_fp64(device, change);
  OperatorCall::Values stack = wide.arguments();
  call.op().callBoxed(stack);
  // CTC's second result is a table for backward, whose unused part is never written.
  if (call.name().ends_with("ctc_loss")) stack.resize(1);
  for (const size_t index : call.hidden_results()) stack.push_back(wide.arguments()[index]);
  return stack;
}

// Each input is moved by as much as rounding can move it. A seed and a `direction` of 1 and -1 try both sides.
KernelCall::Change rounding_once_more(const Rounding& rounding, double direction) {
  return [=, signs = at::make_generator<at::CPUGeneratorImpl>(/*seed=*/1)](const std::string& argument,
                                                                           const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided && !tensor.is_sparse()) return;
    // A kernel adds a mask in fp32, and a narrow rounding of its huge values would excuse any result.
    const bool is_a_mask = argument == "attn_mask" || argument == "attn_bias";
    const double step = direction * (is_a_mask ? FLT_EPSILON : rounding.relative) / 2;
    const at::Tensor values = tensor.is_sparse() ? unmerged_values(tensor) : tensor;
    const at::Tensor coins = at::empty(values.sizes(), at::kByte).bernoulli_(0.5, signs);
    values.mul_(coins.to(values.device(), at::kDouble) * (2 * step) + (1 - step));
  };
}

struct Pair {
  size_t result = 0;
  at::Tensor given;  // The kernel has returned this. It differs from `actual` only if it holds indices.
  at::Tensor actual;
  at::Tensor exact;
};

// Of equal elements a kernel may choose any, so indices are judged by the values that they pick. The result is
// undefined if the integers are no indices into the first argument.
at::Tensor picked_by(const at::Tensor& indices, const KernelCall& call) {
  const at::Tensor input = call.tensor({"self"});
  const bool is_a_pool = call.has_in_its_name({"max_pool2d", "max_pool3d"});
  const std::vector<c10::Argument>& returns = call.op().schema().returns();
  const bool is_along_an_axis = returns.size() == 2 && returns[1].name() == "indices" && call.argument({"dim"}).isInt();
  if (!(is_a_pool || is_along_an_axis) || indices.scalar_type() != at::kLong || !input.defined() || input.dim() == 0)
    return {};
  const int64_t plane = call.has_in_its_name({"3d"}) ? -3 : -2;
  const int64_t axis = is_a_pool ? -1 : call.argument({"dim"}).toInt();
  const at::Tensor values = is_a_pool ? input.flatten(plane) : input;
  at::Tensor places = is_a_pool ? indices.flatten(plane) : indices;
  if (places.dim() < values.dim()) places = places.unsqueeze(axis);
  const at::Tensor in_range = places.clamp(0, values.size(axis) - 1);
  return values.gather(axis, in_range).where(in_range == places, NAN).reshape(indices.sizes());
}

std::vector<Pair> pairs_of(const KernelCall& call, const OperatorCall::Values& actual,
                           const OperatorCall::Values& exact) {
  const c10::IValue wanted = call.argument({"output_mask", "grad_input_mask"});
  std::vector<Pair> pairs;
  for (size_t result = 0; result < std::min(actual.size(), exact.size()); ++result) {
    if (wanted.isList() && result < wanted.toListRef().size() && !wanted.toListRef()[result].toBool()) continue;
    const Tensors ours = tensors_among({&actual[result], 1});
    const Tensors theirs = tensors_among({&exact[result], 1});
    for (size_t index = 0; index < std::min(ours.size(), theirs.size()); ++index) {
      // What one kernel saves for backward, another may leave empty.
      if (ours[index].numel() == 0 || ours[index].numel() != theirs[index].numel()) continue;
      Pair pair{.result = result, .given = ours[index], .actual = ours[index], .exact = theirs[index]};
      if (!can_have_gradient(pair.given)) {
        pair.actual = picked_by(ours[index], call);
        pair.exact = picked_by(theirs[index], call);
      }
      if (pair.actual.defined()) pairs.push_back(pair);
    }
  }
  return pairs;
}

at::Tensor as_real_numbers(const at::Tensor& tensor, at::Device device) {
  const at::Tensor dense = tensor.detach().to_dense();
  return (dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense).to(device, at::kDouble).reshape(-1);
}

// The L2 norm shows an error that is spread over a result, and the largest element one that is in a small part of it.
struct Deviation {
  std::array<double, 2> shares = {};
  bool has_left_some_out = false;
};

// An element that `type` cannot hold is left out, because its overflow is no fault of the kernel's.
Deviation deviation_of(const at::Tensor& tensor, const at::Tensor& reference, at::ScalarType type,
                       const Rounding& rounding) {
  const double limit = (type == at::kHalf ? 65504 : FLT_MAX) * (1 - (4 * rounding.relative));
  const at::Tensor exact = as_real_numbers(reference, reference.device());
  const at::Tensor error = as_real_numbers(tensor, reference.device()) - exact;
  const auto norms = [](const at::Tensor& off, const at::Tensor& of) {
    const at::Tensor all = at::stack({off.norm(), of.norm(), off.abs().max(), of.abs().max()}).cpu();
    const double* values = all.const_data_ptr<double>();
    return std::array{values[0], values[1], values[2], values[3]};
  };
  std::array found = norms(error, exact);
  const bool all_fit = !is_nan(found[3]) && found[3] <= limit;
  if (!all_fit) {
    const at::Tensor fits = exact.abs() <= limit;
    found = norms(error.where(fits, 0), exact.where(fits, 0));
  }
  const double floor = rounding.smallest_normal;
  const auto share = [](double off, double of) { return is_nan(off) ? INFINITY : off / of; };
  return {.shares = {share(found[0], found[1] + (floor * std::sqrt(static_cast<double>(exact.numel())))),
                     share(found[2], found[3] + floor)},
          .has_left_some_out = !all_fit};
}

// A sum whose terms cancel has a large error for its size, in any kernel. The result says, for each pair and norm, how
// far the exact result itself moves when the inputs are rounded once more.
std::vector<std::array<double, 2>> sensitivities(const KernelCall& call, const OperatorCall::Values& results,
                                                 const std::vector<Pair>& pairs, const Rounding& rounding) {
  std::vector<std::array<double, 2>> largest(pairs.size());
  for (const double direction : {1, -1}) {
    std::vector<Pair> moved;
    // The inputs may leave the operator's domain, as a probability of 1 does, and that excuses nothing.
    error_of([&] { moved = pairs_of(call, results, run_in_fp64(call, rounding_once_more(rounding, direction))); });
    for (size_t index = 0; moved.size() == pairs.size() && index < pairs.size(); ++index) {
      const Pair& pair = pairs[index];
      const at::Tensor values = moved[index].exact.to_dense();
      const at::Tensor finite = values.where(values.isfinite(), pair.exact.to_dense());
      const Deviation deviation = deviation_of(finite, pair.exact, pair.actual.scalar_type(), rounding);
      for (const size_t norm : {0, 1}) largest[index][norm] = std::max(largest[index][norm], deviation.shares[norm]);
    }
  }
  return largest;
}

// A mask's -inf is an ordinary input.
bool was_given_inf_or_nan(const KernelCall& call) {
  return std::ranges::any_of(call.tensors_read(), [](const at::Tensor& tensor) {
    const Extremes extremes = Extremes::of(tensor);
    return extremes.has_nan || extremes.has_plus_inf;
  });
}

std::string type_and_shape(const at::Tensor& tensor) {
  return c10::str(short_name_of(tensor.scalar_type()), tensor.sizes());
}

std::string arguments_of(const KernelCall& call) {
  std::vector<std::string> texts;
  for (size_t index = 0; index < call.arguments().size(); ++index) {
    const Tensors tensors = tensors_among({&call.arguments()[index], 1});
    if (tensors.empty()) continue;
    texts.push_back(c10::str(call.op().schema().arguments()[index].name(), " ", type_and_shape(tensors[0]),
                             tensors.size() > 1 ? c10::str(" and ", tensors.size() - 1, " more") : ""));
  }
  return c10::Join(", ", texts);
}

std::string result_of(const KernelCall& call, const Pair& pair) {
  const std::vector<c10::Argument>& returns = call.op().schema().returns();
  const std::string name =
      pair.result < returns.size()
          ? returns[pair.result].name()
          : call.op().schema().arguments()[call.hidden_results()[pair.result - returns.size()]].name();
  const std::string unnamed =
      returns.size() > 1 ? c10::str("result ", pair.result + 1, " of ", returns.size()) : "result";
  return (name.empty() ? unnamed : name) + " (" + type_and_shape(pair.given) + ")";
}

CallCheck judge_results(const KernelCall& call, const OperatorCall::Values& results, const Rounding& rounding,
                        double tolerance) {
  const std::vector<Pair> pairs = pairs_of(call, results, run_in_fp64(call, nullptr));
  TORCH_CHECK(!pairs.empty(), "in fp64 its results have other shapes");
  std::vector<Deviation> deviations;
  bool is_suspect = false;
  bool has_left_some_out = false;
  for (const Pair& pair : pairs) {
    const Deviation& found =
        deviations.emplace_back(deviation_of(pair.actual, pair.exact, pair.actual.scalar_type(), rounding));
    is_suspect = is_suspect || std::ranges::max(found.shares) > tolerance * rounding.relative;
    has_left_some_out = has_left_some_out || found.has_left_some_out;
  }
  if ((is_suspect || has_left_some_out) && was_given_inf_or_nan(call)) return {.unchecked = Unchecked::kNotFinite};

  const auto moves =
      is_suspect ? sensitivities(call, results, pairs, rounding) : std::vector<std::array<double, 2>>(pairs.size());
  CallCheck check;
  WrongOperator& worst = check.worst;
  worst.type = rounding.type;
  worst.allowed = tolerance * rounding.relative;
  for (size_t index = 0; index < pairs.size(); ++index) {
    for (const size_t norm : {0, 1}) {
      const double error = deviations[index].shares[norm];
      const double allowed = tolerance * std::max(rounding.relative, moves[index][norm]);
      if (error / allowed <= worst.error / worst.allowed) continue;
      worst.error = error;
      worst.allowed = allowed;
      if (error > allowed) worst.result = result_of(call, pairs[index]);
    }
  }
  if (check.is_wrong()) worst.arguments = arguments_of(call);
  return check;
}

bool draws_random_numbers(const KernelCall& call) {
  const c10::IValue dropout = call.argument({"dropout_p", "dropout"});
  if (!dropout.isDouble()) return may_draw(call.op());
  const bool is_an_rnn_without_any =
      is_fused_rnn(call) && (!call.argument({"train"}).toBool() || call.argument({"num_layers"}).toInt() == 1);
  return dropout.toDouble() > 0 && !is_an_rnn_without_any;
}

}  // namespace

std::string short_name_of(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return "fp16";
    case at::kBFloat16:
      return "bf16";
    case at::kFloat:
      return "fp32";
    case at::kLong:
      return "int64";
    default:
      return c10::toString(type);
  }
}

std::optional<CallCheck> check_against_fp64(const KernelCall& call, const OperatorCall::Values& results,
                                            double tolerance) {
  Tensors numbers = tensors_among(results);
  std::erase_if(numbers, [](const at::Tensor& each) { return !can_have_gradient(each) || each.numel() == 0; });
  if (numbers.empty()) return std::nullopt;
  const Rounding rounding = rounding_in(call, numbers);
  if (rounding.relative == 0) return std::nullopt;
  if (draws_random_numbers(call)) return CallCheck{.unchecked = Unchecked::kRandom};
  try {
    return judge_results(call, results, rounding, tolerance);
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return CallCheck{.unchecked = Unchecked::kNoFp64, .detail = message.substr(0, message.find('\n'))};
  }
}

}  // namespace ampguard::internal
