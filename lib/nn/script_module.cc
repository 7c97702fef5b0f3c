#include "ampguard/nn/script_module.h"

#include <torch/script.h>

#include <map>

#include "ampguard/core/internal/modules.h"
#include "ampguard/nn/internal/script_attributes.h"
#include "ampguard/nn/internal/script_batch_norm.h"

namespace ampguard {
namespace {

torch::jit::Module load_script(const std::filesystem::path& path) try {
  return torch::jit::load(path.string(), at::kCPU);
} catch (const c10::Error& error) {
  TORCH_CHECK_VALUE(false, "ampguard: ", path.string(),
                    " is not a file that torch.jit.save() wrote: ", error.what_without_backtrace());
}

// By what it holds, so that Python's subclasses count too. A traced one has no momentum, and cannot be refreshed.
std::shared_ptr<ScriptModule> module_for(const torch::jit::Module& script) {
  const std::optional<c10::IValue> momentum = script.type()->findConstant("momentum");
  const bool is_batch_norm = momentum && script.attr("running_var", c10::IValue()).isTensor() &&
                             script.attr("num_batches_tracked", c10::IValue()).isTensor() &&
                             !script.type()->name()->name().starts_with("InstanceNorm");
  if (!is_batch_norm) return std::make_shared<ScriptModule>(script);
  return std::make_shared<internal::ScriptBatchNorm>(
      script, momentum->isNone() ? std::nullopt : std::optional(momentum->toScalar().toDouble()));
}

}  // namespace

struct ScriptModule::Impl {
  const internal::PlainMethod& method(const std::string& name) {
    if (const auto known = methods.find(name); known != methods.end()) return known->second;
    const internal::PlainMethod made(script, name);
    TORCH_CHECK_VALUE(!made.opens_autocast, "ampguard: the script's ", name,
                      "() opens an autocast of its own, which cannot be followed; cast in it with to() instead");
    return methods.emplace(name, made).first->second;
  }

  // `self.total = self.total + x` puts a new tensor into the script, while everything else knows the old one, and the
  // graph may have saved it. So the script works on aliases, and the buffers then take over what those have become.
  void lend_buffers(const ScriptModule& owner) {
    for (const auto& buffer : owner.named_buffers(/*recurse=*/false)) script.setattr(buffer.key(), buffer->detach());
  }
  void take_in_assignments(const ScriptModule& owner) {
    for (const auto& buffer : owner.named_buffers(/*recurse=*/false)) {
      const c10::IValue now = script.attr(buffer.key());
      script.setattr(buffer.key(), *buffer);
      if (!now.isTensor()) continue;
      const at::Tensor values = now.toTensor().detach();
      const bool is_the_alias = values.has_storage() && values.is_alias_of(*buffer) &&
                                values.sizes() == buffer->sizes() && values.strides() == buffer->strides() &&
                                values.storage_offset() == buffer->storage_offset();
      if (!is_the_alias) buffer->set_data(internal::fit_for(*buffer, values).clone());
    }
  }

  torch::jit::Module script;
  std::optional<bool> fixed_mode = internal::fixed_mode_of(script);
  std::map<std::string, internal::PlainMethod> methods = {};
};

ScriptModule::ScriptModule(const std::filesystem::path& path) : ScriptModule(load_script(path)) {}

ScriptModule::ScriptModule(const torch::jit::Module& script)
    : torch::nn::Module(script.type()->name()->name()), impl_(std::make_shared<Impl>(Impl{.script = script})) {
  // Freezing takes the attribute away, and works only in eval mode.
  torch::nn::Module::train(script.hasattr("training") && script.is_training());
  for (const auto& [name, parameter] : script.named_parameters(/*recurse=*/false))
    register_parameter(name, parameter, parameter.requires_grad());
  for (const auto& [name, buffer] : script.named_buffers(/*recurse=*/false)) register_buffer(name, buffer);
  for (const auto& [name, child] : script.named_children()) register_module(name, module_for(child));
}

void ScriptModule::train(bool on) {
  torch::nn::Module::train(on);
  if (impl_->script.hasattr("training")) impl_->script.setattr("training", on);
}

c10::IValue ScriptModule::run(const std::string& method, std::vector<c10::IValue> inputs) {
  const internal::PlainMethod& plain = impl_->method(method);
  std::vector<ScriptModule*> parts;
  std::vector<internal::ScriptBatchNorm*> norms;
  std::unordered_set<const void*> seen;  // a module that has several names comes under each
  for (torch::nn::Module* module : internal::all_modules(*this)) {
    auto* part = module->as<ScriptModule>();
    if (part == nullptr) continue;
    const bool is_training = part->is_training();
    TORCH_CHECK(part->impl_->fixed_mode.value_or(is_training) == is_training, "ampguard: the script's ", part->name(),
                " was traced or frozen in ", is_training ? "eval" : "training",
                " mode, so its dropout or BatchNorm cannot follow ", is_training ? "train()" : "eval()",
                ". Save the model with torch.jit.script(), or leave that module in the mode in which it was traced.");
    parts.push_back(part);
    auto* norm = module->as<internal::ScriptBatchNorm>();
    if (norm != nullptr && seen.insert(internal::identity_of(norm->named_buffers()["running_mean"])).second)
      norms.push_back(norm);
  }

  std::vector<internal::ScriptAttributes> attributes;
  const internal::ScopeGuard even_on_error([&] {
    for (const ScriptModule* part : parts) part->impl_->take_in_assignments(*part);
    for (internal::ScriptBatchNorm* norm : norms) norm->after_call();
  });
  for (internal::ScriptBatchNorm* norm : norms) norm->before_call();
  for (const ScriptModule* part : parts) {
    attributes.emplace_back(part->impl_->script);
    part->impl_->lend_buffers(*part);
  }
  c10::IValue result = plain.run(std::move(inputs));
  std::string changed;
  for (size_t index = 0; index < parts.size(); ++index) {
    if (const auto name = attributes[index].undo_changes())
      changed = c10::str("'", *name, "' of ", parts[index]->name());
  }
  TORCH_CHECK(changed.empty(), "ampguard: the script changes ", changed,
              ", which is not a buffer, so it would be neither saved nor rolled back. Use register_buffer() for it.");
  return result;
}

}  // namespace ampguard
