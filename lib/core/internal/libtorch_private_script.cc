// The part of libtorch_private.h that needs TorchScript's headers.
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

namespace jit = torch::jit;

bool any_node_in(const jit::Block& block, const std::function<bool(const jit::Node&)>& holds) {
  for (const jit::Node* node : block.nodes()) {
    if (holds(*node)) return true;
    for (const jit::Block* inner : node->blocks()) {
      if (any_node_in(*inner, holds)) return true;
    }
  }
  return false;
}

std::optional<c10::IValue> constant_argument(const jit::Node& node, std::initializer_list<const char*> names) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  for (const char* name : names) {
    const std::optional<int> index = schema != nullptr ? schema->argumentIndexWithName(name) : std::nullopt;
    if (index) return jit::toIValue(node.input(*index));
  }
  return std::nullopt;
}

// The mode makes no difference to a dropout of 0, or to a BatchNorm that keeps no statistics.
std::optional<bool> constant_mode(const jit::Node& node) {
  const std::optional<c10::IValue> mode = constant_argument(node, {"train", "training"});
  const std::optional<c10::IValue> idle = constant_argument(node, {"p", "dropout", "running_mean"});
  if (!mode || !mode->isBool() || (idle && (idle->isNone() || (idle->isDouble() && idle->toDouble() == 0))))
    return std::nullopt;
  return mode->toBool();
}

bool makes_an_autocast(const jit::Node& node) {
  return node.kind() == c10::prim::CreateObject && node.output()->type()->str().ends_with(".autocast");
}

// Inlining takes each callee's optimized graph, into which LibTorch builds the autocast that is on at the time.
std::shared_ptr<jit::Graph> inlined_graph(jit::Function& function) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  jit::Inline(*graph);
  return graph;
}

using PlainCall = std::function<c10::IValue(std::vector<c10::IValue>)>;

}  // namespace

PlainMethod::PlainMethod(const jit::Module& module, const std::string& name) {
  const auto plain = [&](jit::Function* function) -> PlainCall {
    const std::shared_ptr<jit::Graph> graph = inlined_graph(*function);
    opens_autocast = opens_autocast || any_node_in(*graph->block(), makes_an_autocast);
    return [module, function, code = jit::Code(graph, "")](std::vector<c10::IValue> stack) {
      stack.insert(stack.begin(), module._ivalue());
      function->getSchema().checkAndNormalizeInputs(stack);
      jit::InterpreterState(code).run(stack);
      return stack.front();
    };
  };
  std::vector<PlainCall> before;
  std::vector<PlainCall> after;
  if (name == "forward") {
    std::ranges::transform(module.type()->getForwardPreHooks(), std::back_inserter(before), plain);
    std::ranges::transform(module.type()->getForwardHooks(), std::back_inserter(after), plain);
  }
  run = [before, method = plain(&module.get_method(name).function()), after](std::vector<c10::IValue> inputs) {
    for (const PlainCall& hook : before) {
      const c10::IValue changed = hook({c10::ivalue::Tuple::create(inputs)});
      if (!changed.isNone()) inputs = changed.isTuple() ? changed.toTupleRef().elements().vec() : std::vector{changed};
    }
    c10::IValue output = method(inputs);
    for (const PlainCall& hook : after) {
      if (c10::IValue changed = hook({c10::ivalue::Tuple::create(inputs), output}); !changed.isNone())
        output = std::move(changed);
    }
    return output;
  };
}

// A scripted module passes its mode to a function of torch.nn.functional, so only the other kinds have such a constant
// in their own code.
std::optional<bool> fixed_mode_of(const jit::Module& module) {
  std::optional<bool> mode;
  for (const jit::Method& method : module.get_methods()) {
    const auto has_one = [&](const jit::Node& node) { return (mode = constant_mode(node)).has_value(); };
    if (method.function().isGraphFunction() && any_node_in(*method.graph()->block(), has_one)) break;
  }
  return mode;
}

}  // namespace ampguard::internal
