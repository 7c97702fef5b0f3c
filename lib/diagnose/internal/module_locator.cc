#include "ampguard/diagnose/internal/module_locator.h"

#include <torch/nn/modules/container/moduledict.h>
#include <torch/nn/modules/container/modulelist.h>

namespace ampguard::internal {
namespace {

std::string parent_of(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

bool contains_module(const std::string& outer, const std::string& inner) {
  return outer.empty() || inner == outer || inner.starts_with(outer + '.');
}

std::string common_module(std::string one, const std::string& other) {
  while (!contains_module(one, other)) one = parent_of(one);
  return one;
}

// A Sequential calls each layer through a holder, into which the layer's own forward() may have been inlined.
bool is_method_of(const std::string& function, const std::string& type) {
  return function.starts_with(type + "::") || function.starts_with("at::Tensor " + type + "::") ||
         function.starts_with("torch::nn::AnyModuleHolder<" + type + ",");
}

class ModuleLocator {
 public:
  ModuleLocator(const torch::nn::Module& model, const OperatorTrace& trace, size_t op)
      : model_(model), modules_(model.named_modules("", /*include_self=*/false)), trace_(trace), op_(op) {
    for (size_t index = 0; index < trace.operators().size(); ++index) {
      if (index == op) place_ = in_thread_.size();
      if (trace.operators()[index].thread == trace.operators()[op].thread) in_thread_.push_back(index);
    }
  }

  // Each clue gives a module that the operator is in, so the innermost is the answer.
  std::string locate() const {
    std::string found = by_call_stack();
    for (const std::optional<std::string>& clue : {by_neighbours(), owner_of_weights(place_)}) {
      if (clue && contains_module(found, *clue)) found = *clue;
    }
    return found;
  }

 private:
  using Places = std::pair<size_t, size_t>;  // This is a half-open range of `in_thread_`.

  const TracedOperator& at(size_t place) const { return trace_.operators()[in_thread_[place]]; }

  std::optional<std::string> owner_of_weights(size_t place) const {
    std::optional<std::string> owner;
    for (const size_t weight : at(place).weights) {
      const std::string own = parent_of(trace_.weights()[weight].key());
      owner = common_module(owner.value_or(own), own);
    }
    return owner;
  }

  // An operator between the weights of two different modules is inside whatever holds both.
  std::optional<std::string> by_neighbours() const {
    std::optional<std::string> before;
    std::optional<std::string> after;
    for (size_t place = place_; place > 0 && !before;) before = owner_of_weights(--place);
    for (size_t place = place_ + 1; place < in_thread_.size() && !after; ++place) after = owner_of_weights(place);
    if (!before || !after || *before == *after) return std::nullopt;
    std::string both = common_module(*before, *after);
    const auto is_a_list = [](const torch::nn::Module& module) {
      return module.as<torch::nn::ModuleList>() != nullptr || module.as<torch::nn::ModuleDict>() != nullptr;
    };
    while (!both.empty() && is_a_list(*modules_[both])) both = parent_of(both);
    return both;
  }

  // Returns the operators that have run in the same call of the function at `depth`. A loop over layers makes calls
  // that look alike, so a new one begins wherever the first operator comes again.
  Places call_at(size_t depth) const {
    const CallStack& own = at(place_).stack;
    const auto is_inside = [&](size_t place) {
      const CallStack& other = at(place).stack;
      return other.size() > depth && other[depth].function == own[depth].function &&
             std::ranges::equal(std::span(own).first(depth), std::span(other).first(depth));
    };
    size_t first = place_;
    while (first > 0 && is_inside(first - 1)) --first;
    Places call = {place_, place_ + 1};
    while (at(call.first).stack != at(first).stack) --call.first;
    while (call.second < in_thread_.size() && is_inside(call.second) && at(call.second).stack != at(first).stack)
      ++call.second;
    return call;
  }

  // Of several modules of one type, it is the one whose weights this call reads. Modules with no weights are taken to
  // run in the order in which they were registered.
  std::string choose(const std::vector<std::string>& candidates, size_t depth, const Places& outer) const {
    const Places call = call_at(depth);
    for (size_t place = call.first; place < call.second; ++place) {
      const std::optional<std::string> owner = owner_of_weights(place);
      for (const std::string& candidate : candidates) {
        if (owner && contains_module(candidate, *owner)) return candidate;
      }
    }
    const std::span<const StackFrame> inside = std::span(at(call.first).stack).subspan(depth);
    size_t earlier_calls = 0;
    for (size_t place = outer.first; place < call.first; ++place) {
      const std::span<const StackFrame> other = at(place).stack;
      earlier_calls += other.size() >= inside.size() && std::ranges::equal(other.last(inside.size()), inside) ? 1 : 0;
    }
    return candidates[earlier_calls % candidates.size()];
  }

  std::string by_call_stack() const {
    const auto type_of = [](const torch::nn::Module& module) { return c10::demangle(typeid(module).name()); };
    std::vector<std::string> types;
    for (const auto& item : modules_) types.push_back(type_of(**item));
    std::string found;
    Places outer = {0, in_thread_.size()};
    const CallStack& stack = trace_.operators()[op_].stack;
    for (size_t depth = 0; depth < stack.size(); ++depth) {
      const std::string function = name_of_function(stack[depth].function);
      if (is_method_of(function, type_of(found.empty() ? model_ : *modules_[found]))) continue;
      std::vector<std::string> candidates;
      for (size_t index = 0; index < types.size(); ++index) {
        const std::string& name = modules_[index].key();
        if (contains_module(found, name) && is_method_of(function, types[index])) candidates.push_back(name);
      }
      if (candidates.empty()) continue;
      found = choose(candidates, depth, outer);
      outer = call_at(depth);
    }
    return found;
  }

  const torch::nn::Module& model_;
  torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>> modules_;
  const OperatorTrace& trace_;
  size_t op_;
  std::vector<size_t> in_thread_;  // These are the operators of the same thread, among which this one has `place_`.
  size_t place_ = 0;
};

}  // namespace

std::string module_of(const torch::nn::Module& model, const OperatorTrace& trace, size_t op) {
  return ModuleLocator(model, trace, op).locate();
}

}  // namespace ampguard::internal
