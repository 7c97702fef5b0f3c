#include "ampguard/nn/script_module.h"

#include <c10/core/GradMode.h>
#include <torch/script.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <unordered_set>

#include "ampguard/core/batch_norm_like.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard {
namespace {

// An AttributeSnapshot notices when a call changes a script's plain attributes. Those are neither parameters nor
// buffers, so they would not be saved or rolled back.
class AttributeSnapshot {
 public:
  explicit AttributeSnapshot(const torch::jit::Module& script) : script_(script) {
    const c10::ClassTypePtr type = script.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = script.attr(name);
      if (type->is_parameter(slot) || type->is_buffer(slot) || value.isModule()) continue;
      const c10::IValue copy = value.isList()          ? value.toList().copy()
                               : value.isGenericDict() ? c10::IValue(value.toGenericDict().copy())
                                                       : value;
      attributes_.push_back({.name = name, .value = copy, .contents = {}});
      flatten(value, attributes_.back().contents);
    }
  }

  // Restores each attribute that has changed since the snapshot, and names the first. A write into a tensor stays.
  std::optional<std::string> undo_changes() {
    std::optional<std::string> first;
    for (const Attribute& attribute : attributes_) {
      Contents now;
      flatten(script_.attr(attribute.name), now);
      const auto is_same = [](const auto& a, const auto& b) {
        return a.second == b.second &&
               (a.first.isSameIdentity(b.first) || ((a.first.isString() || a.first.isDevice()) && a.first == b.first));
      };
      if (std::ranges::equal(now, attribute.contents, is_same)) continue;
      script_.setattr(attribute.name, attribute.value);
      if (!first) first = attribute.name;
    }
    return first;
  }

 private:
  // Contents lists each value that is not a container, with its version if it is a tensor.
  using Contents = std::vector<std::pair<c10::IValue, int64_t>>;
  struct Attribute {
    std::string name;
    c10::IValue value;
    Contents contents;
  };

  static void flatten(const c10::IValue& value, Contents& contents) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) flatten(item, contents);
    } else if (value.isTuple()) {
      for (const c10::IValue& item : value.toTupleRef().elements()) flatten(item, contents);
    } else if (value.isGenericDict()) {
      for (const auto& item : value.toGenericDict())
        flatten(c10::ivalue::Tuple::create(item.key(), item.value()), contents);
    } else if (value.isObject() && !value.isModule()) {
      for (const c10::IValue& slot : value.toObjectRef().slots()) flatten(slot, contents);
    } else if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      contents.emplace_back(value, tensor.defined() && !tensor.is_inference() ? internal::version_of(tensor) : 0);
    } else {
      contents.emplace_back(value.isDouble() ? c10::IValue(std::bit_cast<int64_t>(value.toDouble())) : value, 0);
    }
  }

  torch::jit::Module script_;
  std::vector<Attribute> attributes_;
};

// A BatchNorm's momentum is compiled into its script, so this class imitates another momentum around each call.
class ScriptBatchNorm final : public ScriptModule, public BatchNormLike {
 public:
  ScriptBatchNorm(const torch::jit::Module& script, std::optional<double> momentum)
      : ScriptModule(script), compiled_(momentum), options_(named_buffers()["running_mean"].numel()) {
    options_.momentum(momentum);
  }

  torch::nn::BatchNormOptions& batch_norm_options() override { return options_; }

  // The statistics start from zero, so that the compiled momentum leaves a known multiple of the batch's own.
  void before_call() {
    if (options_.momentum() == compiled_ || !is_training()) return;
    before_.clear();
    for (const at::Tensor& buffer : tracked()) {
      before_.push_back(buffer.clone());
      internal::unversioned(buffer).zero_();
    }
  }
  void after_call() {
    if (before_.empty()) return;
    const at::NoGradGuard no_grad;
    const Tensors before = std::exchange(before_, {});
    const Tensors now = tracked();
    const auto calls = now.back().item<double>();
    internal::overwrite_buffer(now.back(), now.back() + before.back());
    const auto taken_at = [&](double momentum) { return 1 - std::pow(1 - momentum, calls); };
    const double taken = compiled_ ? taken_at(*compiled_) : 1;
    const double wanted = options_.momentum() ? taken_at(*options_.momentum()) : calls / now.back().item<double>();
    for (size_t index = 0; index + 1 < now.size(); ++index) {
      internal::overwrite_buffer(
          now[index], calls > 0 && taken > 0 ? before[index].lerp(now[index] / taken, wanted) : before[index]);
    }
  }

 private:
  Tensors tracked() const {
    const NamedTensors own = named_buffers(/*recurse=*/false);
    return {own["running_mean"], own["running_var"], own["num_batches_tracked"]};
  }

  std::optional<double> compiled_;
  torch::nn::BatchNormOptions options_;
  Tensors before_;
};

torch::jit::Module load_script(const std::filesystem::path& path) try {
  return torch::jit::load(path.string(), at::kCPU);
} catch (const c10::Error& error) {
  TORCH_CHECK_VALUE(false, "ampguard: ", path.string(),
                    " is not a file that torch.jit.save() wrote: ", error.what_without_backtrace());
}

// A BatchNorm is recognised by its attributes, so that Python's subclasses count too. A traced one has no momentum, and
// its statistics cannot be refreshed.
std::shared_ptr<ScriptModule> module_for(const torch::jit::Module& script) {
  const std::optional<c10::IValue> momentum = script.type()->findConstant("momentum");
  const bool is_batch_norm = momentum && script.attr("running_var", c10::IValue()).isTensor() &&
                             script.attr("num_batches_tracked", c10::IValue()).isTensor() &&
                             !script.type()->name()->name().starts_with("InstanceNorm");
  if (!is_batch_norm) return std::make_shared<ScriptModule>(script);
  return std::make_shared<ScriptBatchNorm>(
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
  void alias_buffers(const ScriptModule& owner) {
    for (const auto& buffer : owner.named_buffers(/*recurse=*/false)) script.setattr(buffer.key(), buffer->detach());
  }
  void adopt_assigned_buffers(const ScriptModule& owner) {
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
  std::vector<ScriptModule*> modules;
  std::vector<ScriptBatchNorm*> norms;
  std::unordered_set<const void*> seen;  // A module that has several names is listed under each.
  for (torch::nn::Module* module : internal::all_modules(*this)) {
    auto* each = module->as<ScriptModule>();
    if (each == nullptr) continue;
    const bool is_training = each->is_training();
    TORCH_CHECK(each->impl_->fixed_mode.value_or(is_training) == is_training, "ampguard: the script's ", each->name(),
                " was traced or frozen in ", is_training ? "eval" : "training",
                " mode, so its dropout or BatchNorm cannot follow ", is_training ? "train()" : "eval()",
                ". Save the model with torch.jit.script(), or leave that module in the mode in which it was traced.");
    modules.push_back(each);
    auto* norm = module->as<ScriptBatchNorm>();
    if (norm != nullptr && seen.insert(internal::identity_of(norm->named_buffers()["running_mean"])).second)
      norms.push_back(norm);
  }

  std::vector<AttributeSnapshot> attributes;
  const internal::ScopeGuard even_on_error([&] {
    for (const ScriptModule* each : modules) each->impl_->adopt_assigned_buffers(*each);
    for (ScriptBatchNorm* norm : norms) norm->after_call();
  });
  for (ScriptBatchNorm* norm : norms) norm->before_call();
  for (const ScriptModule* each : modules) {
    attributes.emplace_back(each->impl_->script);
    each->impl_->alias_buffers(*each);
  }
  c10::IValue result = plain.run(std::move(inputs));
  std::string changed;
  for (size_t index = 0; index < modules.size(); ++index) {
    if (const auto name = attributes[index].undo_changes())
      changed = c10::str("'", *name, "' of ", modules[index]->name());
  }
  TORCH_CHECK(changed.empty(), "ampguard: the script changes ", changed,
              ", which is not a buffer, so it would be neither saved nor rolled back. Use register_buffer() for it.");
  return result;
}

}  // namespace ampguard
