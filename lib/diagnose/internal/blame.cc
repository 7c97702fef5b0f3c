#include "ampguard/diagnose/internal/blame.h"

#include <iomanip>
#include <numeric>
#include <sstream>

#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/module_locator.h"
#include "ampguard/diagnose/internal/wording.h"

namespace ampguard::internal {
namespace {

constexpr const char* kSumOfGradients = "the sum of a parameter's gradients";

std::string short_type_name(at::ScalarType type) {
  if (type == at::kHalf) return "fp16";
  if (type == at::kBFloat16) return "bf16";
  return type == at::kFloat ? "fp32" : c10::toString(type);
}

std::string place_of(const Diagnosis& diagnosis) { return diagnosis.operation + in_module(diagnosis.module); }

// A mask's infinity explains no gradient, because healthy passes have it too.
bool is_a_fault(const Origin& origin) {
  return origin.kind != Origin::Kind::kAskedFor && !(origin.is_outside() && origin.is_like_a_mask);
}

}  // namespace

Diagnosis Blamer::at_operator(Cause cause, std::optional<size_t> op) const {
  if (!op) return {.cause = cause};
  return {.cause = cause, .operation = trace_.operators()[*op].name, .module = module_of(model_, trace_, *op)};
}

Diagnosis Blamer::at_node(Cause cause, const std::optional<GraphNode>& node) const {
  Diagnosis diagnosis = at_operator(cause, node ? trace_.operator_of(*node) : std::nullopt);
  diagnosis.operation = node ? node->name() : kSumOfGradients;
  diagnosis.in_backward = true;
  return diagnosis;
}

std::vector<std::string> Blamer::spoiled(const Tensors& gradients) const {
  std::vector<std::string> names;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (!all_finite(gradients[index])) names.push_back(pass_.trained()[index].key());
  }
  return names;
}

Blame Blamer::exception(const std::string& message, const std::optional<GraphNode>& thrower) const {
  if (thrower) {
    Diagnosis diagnosis = at_node(Cause::kException, thrower);
    diagnosis.text = "In the backward pass, " + place_of(diagnosis) + " throws: " + message;
    return {diagnosis};
  }
  // The program may have caught an earlier exception, and gone on.
  const std::vector<TracedOperator>& all = trace_.operators();
  const std::optional<size_t> last = all.empty() ? std::nullopt : std::optional(all.size() - 1);
  if (!last || !all.back().has_thrown) {
    const std::string after = last ? " after " + place_of(at_operator(Cause::kException, last)) : "";
    return {{.cause = Cause::kException, .text = "The loss function throws" + after + ": " + message}};
  }
  Diagnosis diagnosis = at_operator(Cause::kException, last);
  for (const size_t weight : all.back().weights) diagnosis.parameters.push_back(trace_.weights()[weight].key());
  diagnosis.text = "In the forward pass, " + place_of(diagnosis) + " throws: " + message;
  return {diagnosis};
}

Blame Blamer::from_origin(const Origin& origin, const std::string& victim) const {
  Blame blame{at_operator(Cause::kModelFault, origin.op)};
  Diagnosis& diagnosis = blame.diagnosis;
  const std::string first_use = origin.op ? " The first to compute with them is " + place_of(diagnosis) + "." : "";
  switch (origin.kind) {
    case Origin::Kind::kBatch:
      diagnosis.cause = Cause::kBadInput;
      diagnosis.text = c10::str("Tensor ", origin.index, " of the batch holds inf or NaN values, which reach ", victim,
                                ". The fault is in the data; bad_rows() says where.", first_use);
      break;
    case Origin::Kind::kWeight:
      diagnosis.parameters = {trace_.weights()[origin.index].key()};
      for (const auto& item : model_.named_parameters()) {
        if (item.key() != diagnosis.parameters.front() && !all_finite(*item))
          diagnosis.parameters.push_back(item.key());
      }
      diagnosis.text = "A weight or a buffer holds inf or NaN values from before this pass, which reach " + victim +
                       "." + sentence_listing("Such weights:", diagnosis.parameters) + first_use;
      break;
    case Origin::Kind::kConstant:
      diagnosis.text = "A tensor that is neither the batch's nor the model's holds inf or NaN values, which reach " +
                       victim + "." + first_use;
      break;
    case Origin::Kind::kAskedFor:
      diagnosis.text = "In the forward pass, " + place_of(diagnosis) + " is given an infinity, which reaches " +
                       victim + " without being masked away.";
      break;
    case Origin::Kind::kUninitialized:
      diagnosis.text = "In the forward pass, memory from " + place_of(diagnosis) + " reaches " + victim +
                       " without having been written.";
      break;
    case Origin::Kind::kAccident:
      diagnosis.parameters = parameters_behind(origin.inputs, model_.named_parameters());
      diagnosis.text = "In the forward pass, " + place_of(diagnosis) + " makes non-finite values, which reach " +
                       victim +
                       (origin.has_an_empty_row ? ". One of its rows is -inf throughout, as when all of it is masked."
                        : origin.has_met_a_mask ? ". It was given no NaN, but an infinity such as a mask has."
                                                : ". Its inputs are finite.");
      blame.is_forward_accident = true;
      blame.is_narrow_overflow = origin.is_narrow_overflow;
      blame.more_text = sentence_listing("It is computed from", diagnosis.parameters);
      break;
  }
  return blame;
}

Blame Blamer::non_finite_loss() const {
  return from_origin(trace_.origin_of(pass_.loss().value_or(at::Tensor()).mean), "the loss");
}

Blame Blamer::non_finite_statistics() const {
  const std::string& name = pass_.spoiled_statistics().front();
  const std::vector<TracedOperator>& all = trace_.operators();
  const auto reader = std::ranges::find_if(all, [&](const TracedOperator& op) {
    return std::ranges::any_of(op.weights, [&](size_t weight) { return trace_.weights()[weight].key() == name; });
  });
  if (reader != all.end() && reader->origin && is_a_fault(*reader->origin))
    return from_origin(*reader->origin, "the statistic " + name);
  Diagnosis diagnosis =
      at_operator(Cause::kModelFault, reader != all.end() ? std::optional<size_t>(reader - all.begin()) : std::nullopt);
  diagnosis.parameters = {name};
  diagnosis.text = "In the forward pass, " + place_of(diagnosis) + " overflows the statistic " + name +
                   ", although its input and the loss are finite.";
  return {.diagnosis = diagnosis, .is_forward_accident = true};
}

Blame Blamer::non_finite_gradient(const BackwardTrace& backward, const Tensors& gradients) const {
  const std::optional<GraphNode> node = backward.origin ? std::optional(backward.origin->source) : std::nullopt;
  const std::vector<TracedOperator>& all = trace_.operators();
  const size_t op = node ? trace_.operator_of(*node).value_or(all.size()) : all.size();
  std::optional<Origin> origin = op < all.size() ? all[op].origin : std::nullopt;
  if (origin && !is_a_fault(*origin)) origin.reset();
  const std::string spoils = sentence_listing("It spoils the gradients of", spoiled(gradients));
  const std::string hidden = " The loss does not show them, but backward multiplies them by 0, which gives NaN.";
  if (origin && (origin->is_outside() || origin->op != op)) {
    Blame blame = from_origin(*origin, "a gradient through " + node->name());
    blame.diagnosis.text += hidden;
    return blame;
  }
  Blame blame{.diagnosis = at_node(Cause::kModelFault, node), .more_text = spoils};
  if (backward.origin) blame.diagnosis.operation = backward.origin->operation;
  blame.diagnosis.parameters = spoiled(gradients);
  blame.diagnosis.text = "In the backward pass, " + place_of(blame.diagnosis) +
                         " gives a non-finite gradient even at scale 1, so no loss scale can help.";
  if (origin) {
    blame.diagnosis.text += " Its forward operator, " + all[op].name + ", has made non-finite values." + hidden;
    blame.is_forward_accident = true;
    blame.is_narrow_overflow = origin->is_narrow_overflow;
  }
  return blame;
}

Blame Blamer::scale_too_high(const BackwardTrace& backward, const Tensors& gradients, double scale,
                             bool finds_scale) const {
  const std::optional<BackwardOrigin>& origin = backward.origin;
  Diagnosis diagnosis = at_node(Cause::kScaleTooHigh, origin ? std::optional(origin->source) : std::nullopt);
  if (origin) diagnosis.operation = origin->operation;
  diagnosis.parameters = spoiled(gradients);
  if (!finds_scale) return {diagnosis};

  double fitting = std::max(scale / 2, std::min(scale, 1.0));
  while (fitting > 1 && !std::ranges::all_of(pass_.gradients(fitting), all_finite))
    fitting = std::max(fitting / 2, 1.0);
  diagnosis.fitting_scale = fitting;
  std::ostringstream text;
  text << (origin && origin->next_to_loss ? "The loss gradient" : "A gradient");
  if (origin) {
    const at::Tensor loss = pass_.loss().value_or(at::Tensor()).mean;
    const double value = origin->value
                             ? *origin->value
                             : value_at_origin(loss, *origin, [&] { pass_.gradients(fitting); }) * scale / fitting;
    diagnosis.value = value;
    text << " of " << std::setprecision(6) << value << " (" << std::setprecision(4) << value / scale << " x "
         << std::setprecision(9) << scale << ")";
  }
  text << std::setprecision(9) << " from " << place_of(diagnosis) << " does not fit "
       << (origin ? short_type_name(origin->type) : "its type") << ". Everything fits at scale " << fitting << ".";
  diagnosis.text = text.str();
  return {.diagnosis = diagnosis, .more_text = sentence_listing("It spoils the gradients of", diagnosis.parameters)};
}

Blame Blamer::spike_in_loss() const {
  const std::vector<TracedOperator>& all = trace_.operators();
  if (all.empty()) return {{.cause = Cause::kSpike}};
  const auto steepest = std::ranges::max_element(all, {}, &TracedOperator::growth);
  Diagnosis diagnosis = at_operator(Cause::kSpike, steepest - all.begin());
  diagnosis.text = c10::str(" In the forward pass, ", place_of(diagnosis), " enlarges its input most, ",
                            steepest->growth, " times.");
  return {diagnosis};
}

Blame Blamer::spike_in_norm(const BackwardTrace& backward, const Tensors& gradients) const {
  Diagnosis diagnosis = at_node(Cause::kSpike, backward.steepest);
  std::vector<std::pair<double, std::string>> sizes;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (gradients[index].defined())
      sizes.emplace_back(Extremes::of(gradients[index]).largest, pass_.trained()[index].key());
  }
  std::ranges::sort(sizes, std::greater());
  for (const auto& [largest, name] : sizes) {
    if (largest >= sizes.front().first / 10) diagnosis.parameters.push_back(name);
  }
  diagnosis.text =
      c10::str(" In the backward pass, ", place_of(diagnosis), " enlarges its gradient most, ", backward.growth,
               " times.", sentence_listing("The largest gradients are those of", diagnosis.parameters));
  return {diagnosis};
}

}  // namespace ampguard::internal
