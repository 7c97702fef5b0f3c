#include "ampguard/diagnose/internal/operator_trace.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/record_function.h>

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

thread_local std::optional<size_t> observed_operator;

bool has_any_part(const std::string& name, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return name.find(part) != std::string::npos; });
}

bool is_any_of(const std::string& name, std::initializer_list<const char*> names) {
  return std::ranges::find(names, name) != names.end();
}

// These operators are meant to be given a mask's -inf.
bool takes_a_mask(const std::string& name) {
  return has_any_part(name, {"softmax", "attention", "logsumexp"}) || is_any_of(name, {"aten::add", "aten::add_"});
}

bool only_moves_values(const std::string& name) {
  return is_any_of(name,
                   {"aten::to", "aten::type_as", "aten::clone", "aten::contiguous", "aten::reshape", "aten::flatten",
                    "aten::copy_", "aten::cat", "aten::stack", "aten::index_select", "aten::index", kPackSequence});
}

// The argument that such an operator overwrites may hold anything.
Tensors tensors_read_by(const OperatorCall& call) {
  const bool overwrites = is_any_of(call.name(), {"aten::copy_", "aten::fill_", "aten::zero_"}) ||
                          (may_draw(call.op()) && call.name().ends_with('_'));
  Tensors tensors;
  for (size_t index = overwrites ? 1 : 0; index < call.arguments().size(); ++index) {
    if (call.op().schema().arguments()[index].is_out()) continue;
    std::ranges::copy(tensors_among(call.arguments().subspan(index, 1)), std::back_inserter(tensors));
  }
  return tensors;
}

bool may_be_a_view(const OperatorCall& call) {
  const auto& results = call.op().schema().returns();
  return !results.empty() && results[0].alias_info() != nullptr && !call.op().schema().is_mutable();
}

at::Tensor memory_holder(const at::Tensor& tensor) { return tensor.is_sparse() ? unmerged_values(tensor) : tensor; }

bool holds_only_zero_and_minus_inf(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_complex() &&
         tensor.eq(0).logical_or(tensor.isneginf()).all().item<bool>();
}

}  // namespace

Extremes Extremes::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !can_have_gradient(tensor) || tensor.is_meta() || tensor.is_nested()) return {};
  at::Tensor values = memory_holder(tensor.detach());
  if (values.layout() != at::kStrided) values = values.to_dense();
  if (values.numel() == 0) return {};
  if (values.is_complex()) values = at::view_as_real(values.resolve_conj());
  const auto [least, most] = at::aminmax(values.element_size() == 1 ? values.to(at::kFloat) : values);
  const at::Tensor both = at::stack({least, most}).cpu();
  const auto low = both[0].item<double>();
  const auto high = both[1].item<double>();
  return {.has_nan = is_nan(low) || is_nan(high),
          .has_plus_inf = high == INFINITY,
          .has_minus_inf = low == -INFINITY,
          .largest = std::max(-low, high)};
}

void Extremes::add(const Extremes& other) {
  has_nan = has_nan || other.has_nan;
  has_plus_inf = has_plus_inf || other.has_plus_inf;
  has_minus_inf = has_minus_inf || other.has_minus_inf;
  if (other.is_finite()) largest = std::max(largest, other.largest);
}

struct OperatorTrace::Inputs {
  struct NonFinite {
    at::Tensor tensor;
    Origin origin;
    // A -inf, or an infinity that was asked for, may be a mask that does no harm.
    bool may_be_harmless = false;
  };

  Tensors tensors;
  Extremes numbers = {};  // These are the arguments that are no tensors.
  Extremes all = {};
  std::vector<NonFinite> non_finite = {};  // The likeliest fault comes first.
};

OperatorTrace::OperatorTrace(NamedTensors weights, const Tensors& batch) : weights_(std::move(weights)) {
  for (size_t index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = *weights_[index];
    if (weight.defined() && weight_numbers_.emplace(identity_of(weight), index).second &&
        memory_holder(weight).has_storage())
      known(weight).weight = index;
  }
  for (size_t index = 0; index < batch.size(); ++index) {
    if (batch[index].defined() && memory_holder(batch[index]).has_storage()) known(batch[index]).in_batch = index;
  }
}

OperatorTrace::Known& OperatorTrace::known(const at::Tensor& tensor) {
  const at::Tensor holder = memory_holder(tensor);
  return known_.try_emplace(identity_of_memory(holder), Known{.memory = weak_memory_of(holder)}).first->second;
}

const OperatorTrace::Known* OperatorTrace::find(const at::Tensor& tensor) const {
  const at::Tensor holder = memory_holder(tensor);
  const auto found = holder.has_storage() ? known_.find(identity_of_memory(holder)) : known_.end();
  return found != known_.end() ? &found->second : nullptr;
}

// cuDNN's layout gives all of an RNN's weights one piece of memory, so the tensor itself is looked up first.
std::optional<size_t> OperatorTrace::weight_behind(const at::Tensor& tensor) const {
  if (const auto own = weight_numbers_.find(identity_of(tensor)); own != weight_numbers_.end()) return own->second;
  const Known* entry = find(tensor);
  return entry != nullptr ? entry->weight : std::nullopt;
}

Origin OperatorTrace::origin_of(const at::Tensor& tensor) const {
  const Known* entry = find(tensor);
  if (entry != nullptr && entry->origin) return *entry->origin;
  Origin origin{.kind = Origin::Kind::kConstant, .is_like_a_mask = holds_only_zero_and_minus_inf(tensor.detach())};
  if (const std::optional<size_t> weight = weight_behind(tensor)) {
    origin.kind = Origin::Kind::kWeight;
    origin.index = *weight;
  } else if (entry != nullptr && entry->in_batch) {
    origin.kind = Origin::Kind::kBatch;
    origin.index = *entry->in_batch;
  } else if (const auto op = tensor.grad_fn() ? operator_of(node_of(tensor)) : std::nullopt) {
    // A kernel of the program's own has written these values, through no operator.
    origin = {.kind = Origin::Kind::kAccident, .op = op};
  }
  return origin;
}

std::optional<size_t> OperatorTrace::first_reader_of(const at::Tensor& leaf) const {
  const Known* entry = find(leaf);
  return entry != nullptr && !entry->was_made_here ? entry->first_reader : std::nullopt;
}

std::optional<size_t> OperatorTrace::operator_of(const GraphNode& node) const {
  const auto found = std::ranges::find_if(
      operators_, [&](const TracedOperator& op) { return op.thread == node.thread() && op.end_node > node.number(); });
  return found != operators_.end() ? std::optional<size_t>(found - operators_.begin()) : std::nullopt;
}

std::optional<size_t> OperatorTrace::running_operator() {
  const std::optional<GraphNode> node = ThisPass::node();
  const std::scoped_lock lock(mutex_);
  return node ? operator_of(*node) : observed_operator;
}

void OperatorTrace::scan(Inputs& inputs) const {
  for (const at::Tensor& tensor : inputs.tensors) {
    Extremes extremes = Extremes::of(tensor);
    if (!extremes.is_finite()) {
      const Origin origin = origin_of(tensor);
      inputs.non_finite.push_back(
          {.tensor = tensor,
           .origin = origin,
           .may_be_harmless = !extremes.has_nan && (!extremes.has_plus_inf || origin.kind == Origin::Kind::kAskedFor)});
    }
    // A large weight is a cause of growth, and so is not part of what the operator was given.
    if (weight_behind(tensor)) extremes.largest = 0;
    inputs.all.add(extremes);
  }
  std::ranges::stable_sort(inputs.non_finite, {}, [](const Inputs::NonFinite& input) {
    return std::tuple(input.may_be_harmless, input.origin.kind == Origin::Kind::kUninitialized,
                      input.may_be_harmless && input.origin.is_like_a_mask, input.origin.op.value_or(SIZE_MAX));
  });
}

Origin OperatorTrace::origin_of_result(const Inputs& inputs, size_t op, const at::Tensor& result,
                                       const Extremes& made) const {
  const std::string& name = operators_[op].name;
  if (has_any_part(name, {"empty", "resize"})) return {.kind = Origin::Kind::kUninitialized, .op = op};
  const bool is_worse = (made.has_nan && !inputs.numbers.has_nan) ||
                        (made.has_plus_inf && !inputs.all.has_plus_inf && !inputs.numbers.has_plus_inf);
  if (!inputs.non_finite.empty()) {
    const Inputs::NonFinite& first = inputs.non_finite.front();
    Origin origin = first.origin;
    // The logarithm of a 0 in the data is a fault, unless its -inf goes where a mask would.
    const bool is_a_mask = origin.kind == Origin::Kind::kAskedFor || (origin.is_outside() && origin.is_like_a_mask) ||
                           (takes_a_mask(name) && (origin.is_outside() || origin.is_like_a_mask));
    if (!first.may_be_harmless || !is_worse || !is_a_mask) {
      if (!origin.op && !only_moves_values(name)) origin.op = op;
      return origin;
    }
  } else if (!inputs.numbers.is_finite() && !is_worse) {
    return {.kind = made.has_nan ? Origin::Kind::kAccident : Origin::Kind::kAskedFor, .op = op, .is_like_a_mask = true};
  }
  const auto has_an_empty_row = [](const Inputs::NonFinite& input) {
    const at::Tensor& values = input.tensor;
    return values.layout() == at::kStrided && !values.is_complex() && values.isneginf().all(-1).any().item<bool>();
  };
  return {.kind = Origin::Kind::kAccident,
          .op = op,
          .is_like_a_mask = !result.requires_grad(),
          .has_met_a_mask = !inputs.non_finite.empty() || !inputs.numbers.is_finite(),
          .has_an_empty_row = std::ranges::any_of(inputs.non_finite, has_an_empty_row),
          .is_narrow_overflow = is_narrow(result.scalar_type()) && !made.has_nan,
          .inputs = inputs.tensors};
}

void OperatorTrace::note_results(const Inputs& inputs, size_t op, const Tensors& results) {
  TracedOperator& traced = operators_[op];
  if (!inputs.non_finite.empty()) {
    Origin& origin = traced.origin.emplace(inputs.non_finite.front().origin);
    origin.op = origin.op.value_or(op);
  }
  for (const at::Tensor& input : inputs.tensors) {
    if (!input.requires_grad() || !memory_holder(input).has_storage()) continue;
    if (Known& entry = known(input); !entry.was_made_here && !entry.first_reader) entry.first_reader = op;
  }
  const bool copies_a_weight =
      inputs.tensors.size() == 1 && traced.weights.size() == 1 && only_moves_values(traced.name);
  for (const at::Tensor& result : results) {
    if (!memory_holder(result).has_storage()) continue;
    known(result).was_made_here = !known(result).first_reader;
    if (copies_a_weight && !weight_behind(result)) known(result).weight = traced.weights.front();
    const Extremes made = Extremes::of(result);
    if (!made.is_finite()) {
      traced.origin = known(result).origin = origin_of_result(inputs, op, result, made);
    } else if (inputs.all.largest > 0) {
      traced.growth = std::max(traced.growth, made.largest / std::max(inputs.all.largest, 1.0));
    }
  }
}

void OperatorTrace::observe(OperatorCall& call, const std::function<void()>& run) {
  Inputs inputs{.tensors = tensors_read_by(call)};
  for (const c10::IValue& argument : call.arguments()) {
    const double number = argument.isDouble() ? argument.toDouble() : 0;
    inputs.numbers.add(
        {.has_nan = is_nan(number), .has_plus_inf = number == INFINITY, .has_minus_inf = number == -INFINITY});
  }
  const bool is_a_view = may_be_a_view(call);
  std::unique_lock lock(mutex_);
  const size_t op = operators_.size();
  operators_.push_back(
      {.name = call.name(), .stack = current_call_stack(), .thread = at::RecordFunction::currentThreadId()});
  for (const at::Tensor& tensor : inputs.tensors) {
    if (const std::optional<size_t> weight = weight_behind(tensor)) operators_[op].weights.push_back(*weight);
  }
  if (!is_a_view) scan(inputs);
  lock.unlock();

  ScopeGuard on_error([&] {
    const std::scoped_lock again(mutex_);
    operators_[op].has_thrown = true;
  });
  {
    const ScopeGuard back([outer = std::exchange(observed_operator, op)] { observed_operator = outer; });
    run();
  }
  on_error.release();

  lock.lock();
  operators_[op].end_node = next_node_number();
  const Tensors results = tensors_among(call.results());
  if (is_a_view) {
    if (results.empty() || inputs.tensors.empty() || !results[0].has_storage() ||
        results[0].is_alias_of(inputs.tensors[0]))
      return;
    inputs.tensors.resize(1);
    scan(inputs);
  }
  note_results(inputs, op, results);
}

}  // namespace ampguard::internal
