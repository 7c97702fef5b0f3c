#include "ampguard/diagnose/internal/model_checks.h"

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>
#include <unordered_set>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/nn/internal/observe_calls.h"

namespace ampguard::internal {
namespace {

[[noreturn]] void refuse_assigned(const std::string& name) {
  TORCH_CHECK(
      false, "ampguard: the model uses another tensor in place of its parameter '", name,
      "', so that tensor would be neither trained nor saved. Assigning to a layer's member does not register it. "
      "Use load_weights(), set_data() on the parameter, or replace_module() before the optimizer is built.");
}

// The members of LibTorch's own layers can be read, which finds an assigned tensor even if it needs no gradient.
template <class... Layers>
void refuse_assigned_members(const std::string& prefix, torch::nn::Module& module, const Tensors& known) {
  const auto check = [&](const char* name, const at::Tensor& member) {
    const NamedTensors registered = module.named_parameters(/*recurse=*/false);
    const at::Tensor* parameter = registered.find(name);
    const bool is_replaced =
        parameter != nullptr && parameter->requires_grad() && member.defined() && !member.is_same(*parameter);
    if (is_replaced && member.is_leaf() && !distinct({member}, known).empty()) refuse_assigned(prefix + name);
  };
  const auto check_as = [&](const auto* layer) {
    if (layer != nullptr) check("weight", layer->weight);
    if constexpr (requires { layer->bias; }) {
      if (layer != nullptr) check("bias", layer->bias);
    }
  };
  (check_as(module.as<Layers>()), ...);
}

bool holds_any(const c10::IValue& value, const std::unordered_set<const void*>& tensors) {
  if (value.isTensor()) return tensors.contains(identity_of(value.toTensor()));
  return value.isModule() && std::ranges::any_of(value.toObjectRef().slots(),
                                                 [&](const c10::IValue& slot) { return holds_any(slot, tensors); });
}

}  // namespace

void refuse_untrained_weights(torch::nn::Module& model, const Tensors& trained, const at::Tensor& loss,
                              const Batch& batch) {
  namespace nn = torch::nn;
  const Tensors reached = loss.is_leaf() ? Tensors{loss} : leaves_of(graph_behind({loss}));
  const Tensors in_model = model.parameters();
  const auto shares_any = [](const Tensors& a, const Tensors& b) { return distinct(a, b).size() < distinct(a).size(); };
  TORCH_CHECK(
      shares_any(trained, reached) || shares_any(trained, in_model) || !shares_any(in_model, reached),
      "ampguard: none of the optimizer's parameters is the model's, and the loss gives none of them a gradient. "
      "It was built for another model; build it from this one's named_parameters().");

  Tensors known = trained;
  for (const Tensors& more : {in_model, model.buffers()}) known.insert(known.end(), more.begin(), more.end());
  const auto check_layer =
      refuse_assigned_members<nn::Linear, nn::Embedding, nn::Conv1d, nn::Conv2d, nn::Conv3d, nn::LayerNorm>;
  check_layer("", model, known);
  for (const auto& item : model.named_modules("", /*include_self=*/false)) check_layer(item.key() + ".", **item, known);

  // Unknown leaves of the graph may be another network's. But if each has the shape of a parameter that the loss
  // misses, they have replaced those parameters. If the two are equal in number, only their numbers of axes have to
  // match, because a layer may have been replaced with one of another size.
  const auto names = names_in(model);
  Tensors missed = distinct(trained, reached);
  std::erase_if(missed, [&](const at::Tensor& parameter) {
    return !parameter.requires_grad() || !names.contains(identity_of(parameter));
  });
  const Tensors unknown_leaves = distinct(distinct(reached, known), batch);
  const bool are_as_many = unknown_leaves.size() == missed.size();
  std::string name;
  for (const at::Tensor& leaf : unknown_leaves) {
    const auto replaced = std::ranges::find_if(missed, [&](const at::Tensor& parameter) {
      return are_as_many ? parameter.dim() == leaf.dim() : parameter.sizes() == leaf.sizes();
    });
    if (replaced == missed.end()) return;
    name = names.at(identity_of(*replaced));
    missed.erase(replaced);
  }
  if (!unknown_leaves.empty()) refuse_assigned(name);
}

void refuse_bare_scripts(const Tensors& trained, const std::function<void()>& work) {
  std::vector<c10::IValue> called;
  const auto note_script = [&](const at::RecordFunction& call) {
    // A ScriptModule's own calls have no name.
    if (*call.name() != '\0' && !call.inputs().empty() && call.inputs().front().isObject())
      called.push_back(call.inputs().front());
  };
  observe_calls<at::RecordScope::TORCHSCRIPT_FUNCTION>(note_script, work);
  if (called.empty()) return;
  std::unordered_set<const void*> identities;
  for (const at::Tensor& parameter : trained) identities.insert(identity_of(parameter));
  TORCH_CHECK(std::ranges::none_of(called, [&](const c10::IValue& script) { return holds_any(script, identities); }),
              "ampguard: the loss function calls the TorchScript module that is being trained directly, so the Trainer "
              "cannot see its modes, buffers or BatchNorm. Put it into an ampguard::ScriptModule, and call that.");
}

}  // namespace ampguard::internal
