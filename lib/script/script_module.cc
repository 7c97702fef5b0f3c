#include "ampguard/script/script_module.h"

#include <torch/script.h>

#include <map>

#include "ampguard/base/internal/modules.h"
#include "ampguard/script/internal/script_batch_norm.h"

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
  // Enough to notice that the script has assigned an attribute, or written to it.
  struct Attribute {
    Attribute(std::string its_name, const c10::IValue& now)
        : name(std::move(its_name)), value(now), changes(changes_of(now)) {}
    static int64_t changes_of(const c10::IValue& value) {
      if (value.isList()) return std::ssize(value.toListRef());
      return value.isTensor() && !value.toTensor().is_inference() ? internal::version_of(value.toTensor()) : 0;
    }
    bool is_still(const c10::IValue& now) const { return value.isSameIdentity(now) && changes == changes_of(now); }

    std::string name;
    c10::IValue value;
    int64_t changes;
  };

  const internal::PlainMethod& method(const std::string& name) {
    if (const auto known = methods.find(name); known != methods.end()) return known->second;
    const internal::PlainMethod made(script, name);
    TORCH_CHECK_VALUE(!made.opens_autocast, "ampguard: the script's ", name,
                      "() opens an autocast of its own, which cannot be followed; cast in it with to() instead");
    if (made.has_fixed_mode) {
      TORCH_WARN("ampguard: the script's ", name,
                 "() was traced or frozen, so its dropout and BatchNorm ignore train() and eval(). Save it with "
                 "torch.jit.script().");
    }
    return methods.emplace(name, made).first->second;
  }

  void note_attributes() {
    attributes.clear();
    const c10::ClassTypePtr type = script.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = script.attr(name);
      const bool can_change = value.isTensor() || value.isScalar() || value.isList() || value.isNone();
      if (can_change && !type->is_parameter(slot) && !type->is_buffer(slot)) attributes.emplace_back(name, value);
    }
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
    for (const Attribute& attribute : std::exchange(attributes, {})) {
      if (attribute.is_still(script.attr(attribute.name)) || std::exchange(has_warned, true)) continue;
      TORCH_WARN("ampguard: the script changes '", attribute.name, "' of ", owner.name(),
                 ", which is not a buffer, so it is neither saved nor rolled back. Use register_buffer() for it.");
    }
  }

  torch::jit::Module script;
  std::map<std::string, internal::PlainMethod> methods = {};
  std::vector<Attribute> attributes = {};
  bool has_warned = false;
};

ScriptModule::ScriptModule(const std::filesystem::path& path) : ScriptModule(load_script(path)) {}

ScriptModule::ScriptModule(const torch::jit::Module& script)
    : torch::nn::Module(script.type()->name()->name()), impl_(std::make_shared<Impl>(Impl{.script = script})) {
  torch::nn::Module::train(script.is_training());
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
  const std::vector<torch::nn::Module*> all = internal::all_modules(*this);
  const internal::OnExit even_on_error([&] {
    for (torch::nn::Module* module : all) {
      if (auto* part = module->as<ScriptModule>()) part->impl_->take_in_assignments(*part);
      if (auto* norm = module->as<internal::ScriptBatchNorm>()) norm->after_call();
    }
  });
  for (torch::nn::Module* module : all) {
    if (auto* norm = module->as<internal::ScriptBatchNorm>()) norm->before_call();
    if (auto* part = module->as<ScriptModule>()) {
      part->impl_->note_attributes();
      part->impl_->lend_buffers(*part);
    }
  }
  return plain.run(std::move(inputs));
}

}  // namespace ampguard
