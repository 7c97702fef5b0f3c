#include "ampguard/nn/internal/replica_set.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <sstream>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {
namespace {

void check_same_structure(const char* kind, const NamedTensors& model, const NamedTensors& replica) {
  TORCH_CHECK_VALUE(model.keys() == replica.keys(), "ampguard: the model's ", kind, "s are [",
                    c10::Join(", ", model.keys()), "], but the factory's replica has [",
                    c10::Join(", ", replica.keys()), "]");
  for (const auto& item : model) {
    TORCH_CHECK_VALUE(item->sizes() == replica[item.key()].sizes(), "ampguard: ", kind, " '", item.key(), "' is ",
                      item->sizes(), " in the model, but ", replica[item.key()].sizes(), " in the factory's replica");
  }
}

// The version is kept, so that a graph from an earlier forward pass, which saved these same values, stays valid.
void copy_keeping_version(const at::Tensor& to, const at::Tensor& from) { unversioned(to).copy_(from.detach()); }

// CopyToReplica is a differentiable copy into `target`, or without one into fp32. LibTorch's own copy cannot pass a
// sparse gradient back.
struct CopyToReplica : torch::autograd::Function<CopyToReplica> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& source,
                            const std::optional<at::Tensor>& target) {
    context->saved_data["device"] = source.device();
    context->set_materialize_grads(false);
    if (!target) return widened(source);
    context->mark_dirty({*target});
    return target->copy_(source);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const at::Tensor& gradient = gradients.front();
    return {gradient.defined() ? gradient.to(context->saved_data["device"].toDevice()) : gradient, at::Tensor()};
  }
};

// Returns each submodule's options as it prints them. BatchNorm's are left out, as its momentum is copied for each
// pass.
std::vector<std::string> options_of(torch::nn::Module& model) {
  std::vector<std::string> options;
  for (torch::nn::Module* module : all_modules(model)) {
    std::ostringstream text;
    if (batch_norm_options(*module) == nullptr) module->pretty_print(text);
    options.push_back(text.str());
  }
  return options;
}

// A cache may have grown further on one replica, so only the part that both tensors have is compared.
bool differ_where_both_reach(at::Tensor a, at::Tensor b) {
  for (int64_t axis = 0; axis < a.dim() && a.dim() == b.dim(); ++axis) {
    const int64_t shared = std::min(a.size(axis), b.size(axis));
    a = a.narrow(axis, 0, shared);
    b = b.narrow(axis, 0, shared);
  }
  return differ(a, b);
}

bool adopt_types(const Tensors& model, const Tensors& replica) {
  bool changed = false;
  for (size_t index = 0; index < model.size(); ++index) {
    at::Tensor tensor = replica.at(index);
    if (tensor.scalar_type() == model[index].scalar_type() && tensor.sizes() == model[index].sizes()) continue;
    tensor.detach_();
    tensor.set_data(model[index].detach().to(tensor.device(), /*non_blocking=*/false, /*copy=*/true));
    changed = true;
  }
  return changed;
}

}  // namespace

void ReplicaSet::add(const std::shared_ptr<torch::nn::Module>& module, at::Device device) {
  check_same_structure("parameter", model_.named_parameters(), module->named_parameters());
  check_same_structure("buffer", model_.named_buffers(), module->named_buffers());
  TORCH_CHECK_VALUE(all_modules(model_).size() == all_modules(*module).size(),
                    "ampguard: the factory's replica does not have the model's submodules");
  std::unordered_set<const void*> in_use;
  for (const at::Tensor& parameter : model_.parameters()) in_use.insert(identity_of(parameter));
  for (const ReplicaState& state : replicas_) {
    for (const at::Tensor& parameter : state.module->parameters()) in_use.insert(identity_of(parameter));
  }
  for (const auto& item : module->named_parameters()) {
    TORCH_CHECK_VALUE(!in_use.contains(identity_of(*item)), "ampguard: the factory must build a new module ",
                      "on each call, but its '", item.key(), "' is the model's or another replica's");
  }
  module->to(device);
  replicas_.push_back({.module = module, .device = device});
  options_when_built_ = options_of(model_);
}

void ReplicaSet::check_options() const {
  const std::vector<std::string> now = options_of(model_);
  if (now == options_when_built_) return;
  TORCH_CHECK_VALUE(now.size() == options_when_built_.size(),
                    "ampguard: the model's submodules have changed since DataParallel was built; build it again");
  for (const ReplicaState& state : replicas_) {
    const std::vector<std::string> theirs = options_of(*state.module);
    for (size_t index = 0; index < now.size(); ++index) {
      TORCH_CHECK_VALUE(now[index] == options_when_built_[index] || now[index] == theirs[index],
                        "ampguard: the model now has ", now[index], ", but its replicas were built with ",
                        theirs[index], "; build DataParallel again");
    }
  }
}

void ReplicaSet::match_modes_and_types(const ReplicaState& state) const {
  const std::vector<torch::nn::Module*> originals = all_modules(model_);
  const std::vector<torch::nn::Module*> copies = all_modules(*state.module);
  for (size_t index = 0; index < originals.size(); ++index) {
    torch::nn::Module& original = *originals[index];
    torch::nn::Module& copy = *copies.at(index);
    if (copy.is_training() != original.is_training()) copy.train(original.is_training());
    const torch::nn::BatchNormOptions* options = batch_norm_options(original);
    torch::nn::BatchNormOptions* copied_options = batch_norm_options(copy);
    if (options != nullptr && copied_options != nullptr) copied_options->momentum(options->momentum());
  }
  if (adopt_types(model_.parameters(), state.module->parameters())) flatten_rnns(*state.module);
}

void ReplicaSet::refresh(size_t count) {
  check_options();
  const std::vector<BufferInfo> buffers = rules_.buffers();
  std::vector<Tensors> copies;
  for (size_t replica = 0; replica < count; ++replica) {
    ReplicaState& state = replicas_[replica];
    match_modes_and_types(state);
    copies.push_back(state.module->parameters());
    const Tensors copied_buffers = state.module->buffers();
    const bool has_its_own = replica > 0 && !state.buffers_as_given.empty();
    state.buffers_as_given.resize(copied_buffers.size());
    for (const BufferInfo& buffer : buffers) {
      if (buffer.rule == BufferRule::kLocal && has_its_own) continue;
      const at::Tensor& copy = copied_buffers.at(buffer.index);
      adopt_types({buffer.tensor}, {copy});
      overwrite_buffer(copy, buffer.tensor);
      state.buffers_as_given[buffer.index] = copy.detach();
    }
  }

  const Tensors parameters = model_.parameters();
  edges_.resize(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& parameter = parameters[index];
    GradientEdge& edge = edges_[index];
    const bool unchanged = edge.parameter.is_same(parameter) && edge.version == version_of(parameter) &&
                           edge.type == parameter.scalar_type() && edge.device == parameter.device() &&
                           edge.requires_grad == parameter.requires_grad();
    if (!unchanged) {
      edge = {.parameter = parameter,
              .version = version_of(parameter),
              .type = parameter.scalar_type(),
              .device = parameter.device(),
              .requires_grad = parameter.requires_grad()};
    }
    // Values are copied even along an unchanged edge, because a write through data() leaves no trace in the version.
    const size_t connected = at::GradMode::is_enabled() ? std::min(edge.replicas, count) : count;
    for (size_t replica = 0; replica < connected; ++replica) copy_keeping_version(copies[replica][index], parameter);
    if (connected == count) continue;
    // The copies come from one fp32 tensor, so that the replicas' gradients are summed in fp32.
    const at::Tensor source =
        is_narrow(parameter.scalar_type()) ? CopyToReplica::apply(parameter, std::optional<at::Tensor>()) : parameter;
    for (size_t replica = connected; replica < count; ++replica)
      CopyToReplica::apply(source, std::optional(copies[replica][index].detach_()));
    edge.replicas = count;
  }
}

void ReplicaSet::merge_weights(const std::vector<WriteWatch::Storages>& written) {
  const at::NoGradGuard no_grad;
  const NamedTensors originals = model_.named_parameters();
  Tensors merged(originals.size());
  for (size_t replica = 0; replica < written.size(); ++replica) {
    const Tensors copies = written[replica].empty() ? Tensors() : replicas_[replica].module->parameters();
    for (size_t index = 0; index < copies.size(); ++index) {
      if (!copies[index].has_storage() || !written[replica].contains(identity_of_memory(copies[index]))) continue;
      const at::Tensor& original = *originals[index];
      const at::Tensor theirs = copies[index].to(original.device());
      const at::Tensor changed = theirs.ne(original).logical_and(original.eq(original));
      const at::Tensor so_far = merged[index].defined() ? merged[index] : original;
      TORCH_CHECK(!changed.logical_and(so_far.ne(original)).logical_and(so_far.ne(theirs)).any().item<bool>(),
                  "ampguard: the replicas' forward passes wrote different values to '", originals[index].key(),
                  "'; make it a buffer, or write it outside DataParallel");
      merged[index] = theirs.where(changed, so_far);
    }
  }
  for (size_t index = 0; index < merged.size(); ++index) {
    if (merged[index].defined()) overwrite_buffer(*originals[index], merged[index]);
  }
}

void ReplicaSet::merge_buffers(const std::vector<double>& shares, const std::vector<WriteWatch::Storages>& written) {
  const at::NoGradGuard no_grad;
  std::vector<Tensors> all;
  all.reserve(shares.size());
  for (size_t replica = 0; replica < shares.size(); ++replica) all.push_back(replicas_[replica].module->buffers());

  std::vector<std::pair<at::Tensor, at::Tensor>> merged;
  for (const BufferInfo& buffer : rules_.buffers()) {
    const bool combines = buffer.tensor.layout() == at::kStrided && buffer.rule != BufferRule::kLocal;
    Tensors copies;
    bool any_written = false;
    for (size_t replica = 0; replica < (combines ? shares.size() : 1); ++replica) {
      const at::Tensor& own = all[replica][buffer.index];
      copies.push_back(own.to(buffer.tensor.device()));
      any_written = any_written || (combines && (written[replica].contains(identity_of_memory(own)) ||
                                                 !own.is_alias_of(replicas_[replica].buffers_as_given[buffer.index])));
    }
    if (buffer.lacks_rule && any_written && std::ranges::any_of(copies, [&](const at::Tensor& copy) {
          return differ_where_both_reach(copy, copies.front());
        })) {
      refuse_difference(buffer, "replicas");
    }
    const at::Tensor& pattern = buffer.rule == BufferRule::kSum ? buffer.tensor : copies.front();
    const bool alike =
        std::ranges::all_of(copies, [&](const at::Tensor& copy) { return copy.sizes() == pattern.sizes(); });
    TORCH_CHECK(alike || buffer.lacks_rule || buffer.rule == BufferRule::kFirst, "ampguard: buffer '", buffer.name,
                "' has changed its shape, so it cannot follow its rule");
    merged.emplace_back(buffer.tensor,
                        alike && combines ? combine(buffer.rule, copies, shares, buffer.tensor) : copies.front());
  }
  for (const auto& [buffer, values] : merged) overwrite_buffer(buffer, values);
}

}  // namespace ampguard::internal
