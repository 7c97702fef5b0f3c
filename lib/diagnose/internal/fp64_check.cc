#include "ampguard/diagnose/internal/fp64_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/fp64_rerun.h"
#include "ampguard/diagnose/internal/fused_formulas.h"
#include "ampguard/diagnose/internal/operator_trace.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {
namespace {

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

// A sum whose terms cancel has a large error for its size, in any kernel. The result says, for each element of each
// pair, how far the exact value itself moves when the inputs are rounded once more.
Tensors sensitivities(const KernelCall& call, const OperatorCall::Values& results, const std::vector<Pair>& pairs,
                      const Rounding& rounding) {
  Tensors largest;
  for (const Pair& pair : pairs) largest.push_back(at::zeros_like(as_real_numbers(pair.exact, pair.exact.device())));
  for (const double direction : {1, -1}) {
    std::vector<Pair> moved;
    // The inputs may leave the operator's domain, as a probability of 1 does, and that excuses nothing.
    error_of([&] { moved = pairs_of(call, results, results_after_rounding(call, rounding, direction)); });
    for (size_t index = 0; moved.size() == pairs.size() && index < pairs.size(); ++index) {
      const at::Device device = largest[index].device();
      const at::Tensor move = as_real_numbers(moved[index].exact, device) - as_real_numbers(pairs[index].exact, device);
      largest[index] = largest[index].maximum(move.abs().nan_to_num(/*nan=*/0, /*posinf=*/0));
    }
  }
  return largest;
}

struct Measure {
  double ratio() const { return error / allowed; }

  double error = 0;
  double allowed = 0;
};

// `sensitivity` is undefined if no result of the call is further off than its type's rounding allows.
Measure measure_of(const Pair& pair, const Deviation& found, const at::Tensor& sensitivity, const Rounding& rounding,
                   double tolerance) {
  const double by_rounding = tolerance * rounding.relative;
  if (!sensitivity.defined()) return {.error = std::ranges::max(found.shares), .allowed = by_rounding};
  const at::Tensor exact = as_real_numbers(pair.exact, sensitivity.device());
  const auto shares_of = [&](const at::Tensor& values) {
    return deviation_of(values, exact, pair.actual.scalar_type(), rounding).shares;
  };
  const std::array moves = shares_of(exact + sensitivity);
  const auto by_norm = [&](size_t norm) {
    return Measure{.error = found.shares.at(norm), .allowed = std::max(by_rounding, tolerance * moves.at(norm))};
  };
  const Measure whole = std::ranges::max(by_norm(0), by_norm(1), {}, &Measure::ratio);
  if (whole.ratio() > 1) return whole;
  // One sensitive part, such as a row that a mask hides, must not excuse an error in another.
  const at::Tensor rest = less_its_slack(as_real_numbers(pair.actual, exact.device()), exact, sensitivity * tolerance);
  const Measure elsewhere{.error = std::ranges::max(shares_of(rest)), .allowed = by_rounding};
  return std::ranges::max(whole, elsewhere, {}, &Measure::ratio);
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
  const std::vector<Pair> pairs = pairs_of(call, results, exact_results(call));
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

  const Tensors moves = is_suspect ? sensitivities(call, results, pairs, rounding) : Tensors(pairs.size());
  CallCheck check;
  WrongOperator& worst = check.worst;
  worst.type = rounding.type;
  worst.allowed = tolerance * rounding.relative;
  for (size_t index = 0; index < pairs.size(); ++index) {
    const Measure measure = measure_of(pairs[index], deviations[index], moves[index], rounding, tolerance);
    if (measure.ratio() <= worst.error / worst.allowed) continue;
    worst.error = measure.error;
    worst.allowed = measure.allowed;
    if (check.is_wrong()) worst.result = result_of(call, pairs[index]);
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
