// The part of libtorch_private.h that needs TorchScript's headers.
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include "ampguard/base/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

namespace jit = torch::jit;

bool any_node_in(const jit::Block& block, bool (*holds)(const jit::Node&)) {
  for (const jit::Node* node : block.nodes()) {
    if (holds(*node)) return true;
    for (const jit::Block* inner : node->blocks()) {
      if (any_node_in(*inner, holds)) return true;
    }
  }
  return false;
}

bool takes_a_mode(const jit::Node& node) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  return schema != nullptr && (schema->argumentIndexWithName("train") || schema->argumentIndexWithName("training"));
}

bool asks_for_the_mode(const jit::Node& node) {
  return node.kind() == c10::prim::GetAttr && node.s(c10::attr::name) == "training";
}

bool makes_an_autocast(const jit::Node& node) {
  return node.kind() == c10::prim::CreateObject && node.output()->type()->str().ends_with(".autocast");
}

}  // namespace

PlainMethod::PlainMethod(const jit::Module& module, const std::string& name) {
  const jit::Method method = module.get_method(name);
  std::shared_ptr<jit::Graph> graph = method.graph()->copy();
  jit::Inline(*graph);
  has_fixed_mode = any_node_in(*graph->block(), takes_a_mode) && !any_node_in(*graph->block(), asks_for_the_mode);
  opens_autocast = any_node_in(*graph->block(), makes_an_autocast);
  run = [module, method, code = jit::Code(graph, "")](std::vector<c10::IValue> stack) {
    stack.insert(stack.begin(), module._ivalue());
    method.function().getSchema().checkAndNormalizeInputs(stack);
    jit::InterpreterState(code).run(stack);
    return stack.front();
  };
}

}  // namespace ampguard::internal
