#include "ampguard/distributed/internal/wrapped_modules.h"

#include <ATen/ops/zeros.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <set>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/distributed/gathered.h"
#include "ampguard/distributed/internal/gradient_reducer.h"

namespace ampguard {
namespace internal {
namespace {

// A guard is given only a module, so that a model need not know whether or by whom it was wrapped.
struct WrappedRegistry {
  std::mutex mutex;
  std::vector<std::weak_ptr<WrappedModules>> all;

  static WrappedRegistry& get() {
    static WrappedRegistry registry;
    return registry;
  }
};

std::unordered_map<const void*, int> uses_of_memory(const Tensors& tensors) {
  std::unordered_map<const void*, int> uses;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage()) ++uses[identity_of_memory(tensor)];
  }
  return uses;
}

int64_t versions_of(const Tensors& parameters) {
  int64_t sum = 0;
  for (const at::Tensor& parameter : parameters) sum += version_of(parameter);
  return sum;
}

}  // namespace

std::shared_ptr<WrappedModules> WrappedModules::wrap(std::shared_ptr<Shards> shards, torch::nn::Module& model,
                                                     const std::vector<torch::nn::Module*>& modules) {
  std::shared_ptr<WrappedModules> wrapped(new WrappedModules(std::move(shards)));
  Tensors everything = model.parameters();
  for (const at::Tensor& buffer : model.buffers()) everything.push_back(buffer);
  const auto in_model = uses_of_memory(everything);
  for (const torch::nn::Module* module : modules) {
    const auto in_module = uses_of_memory(module->parameters());
    Unit unit;
    for (const at::Tensor& parameter : module->parameters()) {
      const void* memory = identity_of_memory(parameter);
      if (parameter.numel() == 0 || in_module.at(memory) != in_model.at(memory)) continue;
      if (!wrapped->unit_of_.try_emplace(identity_of(parameter), wrapped->units_.size()).second) continue;
      wrapped->shards_->shard_of(parameter);
      unit.parameters.push_back(parameter);
    }
    wrapped->shards_->reshard(unit.parameters);
    wrapped->units_.push_back(std::move(unit));
  }
  const std::scoped_lock lock(WrappedRegistry::get().mutex);
  WrappedRegistry::get().all.push_back(wrapped);
  return wrapped;
}

std::vector<std::shared_ptr<void>> WrappedModules::hold_all_of(const torch::nn::Module& module) {
  std::unique_lock registry_lock(WrappedRegistry::get().mutex);
  std::erase_if(WrappedRegistry::get().all, [](const auto& wrapped) { return wrapped.expired(); });
  const std::vector<std::weak_ptr<WrappedModules>> all = WrappedRegistry::get().all;
  registry_lock.unlock();

  std::vector<std::shared_ptr<void>> holds;
  for (const auto& weak : all) {
    const std::shared_ptr<WrappedModules> wrapped = weak.lock();
    if (!wrapped) continue;
    std::set<size_t> needed;
    for (const at::Tensor& parameter : module.parameters()) {
      if (wrapped->owns(parameter)) needed.insert(wrapped->unit_of_.at(identity_of(parameter)));
    }
    const std::scoped_lock lock(wrapped->mutex_);
    for (const size_t unit : needed) {
      wrapped->unshard(unit);
      ++wrapped->units_[unit].holds;
      holds.emplace_back(nullptr, [wrapped, unit, first_node = next_node_number()](void* /*nothing*/) {
        or_warn([&] { wrapped->release(unit, first_node); });
      });
    }
  }
  return holds;
}

void WrappedModules::request(Operation operation, size_t unit) {
  shards_->ranks().coordinator().request_unit(operation, static_cast<int64_t>(unit),
                                              std::bind_front(&WrappedModules::serve, this));
}

void WrappedModules::serve(const Coordinator::Request& asked, bool is_mine) {
  if (asked.operation == Operation::kReduceUnit) {
    reduce(asked.subject, /*contribute=*/is_mine);
  } else {
    shards_->all_gather(units_.at(asked.subject).parameters);
  }
}

void WrappedModules::unshard(size_t unit) {
  if (units_[unit].is_unsharded || units_[unit].parameters.empty()) return;
  try {
    shards_->allocate_unsharded(units_[unit].parameters);
    request(Operation::kGatherUnit, unit);
  } catch (...) {
    shards_->reshard(units_[unit].parameters);
    throw;
  }
  units_[unit].is_unsharded = true;
  units_[unit].versions = versions_of(units_[unit].parameters);
}

void WrappedModules::reduce(size_t unit, bool contribute) {
  const Tensors& parameters = units_.at(unit).parameters;
  GradientReducer reducer(shards_->ranks(), /*scatter=*/true, shards_->bucket_bytes());
  reducer.begin(parameters, {});
  reducer.send_the_rest(contribute ? count_ : 0);
  const Tensors sums = reducer.collect();
  MultiTensorApply multi_apply;
  for (size_t index = 0; index < sums.size(); ++index) {
    if (contribute && parameters[index].grad().defined()) given_.insert(identity_of(parameters[index]));
    if (!sums[index].defined()) continue;
    const auto [entry, first] = reduced_.try_emplace(identity_of(parameters[index]), sums[index]);
    if (!first) multi_apply.add(entry->second, sums[index]);
  }
  multi_apply.launch();
  if (contribute) clear_gradients(parameters);
}

void WrappedModules::reshard_unless_held(size_t unit) {
  if (!units_[unit].is_unsharded || units_[unit].holds > 0) return;
  shards_->reshard(units_[unit].parameters);
  units_[unit].is_unsharded = false;
}

void WrappedModules::release(size_t unit, uint64_t first_node) {
  const std::scoped_lock lock(mutex_);
  --units_[unit].holds;
  if (!in_pass_) shards_->shards_of(units_[unit].parameters);
  // A guard inside backward is recompute()'s, whose gradients are still to come. The next node tidies up.
  if (backward_) return;
  if (in_pass_) {
    uses_.push_back({.unit = unit, .first_node = first_node, .end_node = next_node_number()});
    // A write through data() shows only in the values, and on a GPU a look at those would be a wait for each guard.
    const auto has_changed = [&](const at::Tensor& parameter) {
      return parameter.is_cpu() && !shards_->shard_agrees_with(parameter);
    };
    const Tensors& parameters = units_[unit].parameters;
    was_written_ = was_written_ || versions_of(parameters) != units_[unit].versions ||
                   std::ranges::any_of(parameters, has_changed);
  }
  reshard_unless_held(unit);
}

void WrappedModules::begin_pass() {
  // A unit that a guard outside the pass holds may have been written to.
  for (Unit& unit : units_) {
    shards_->shards_of(unit.parameters);
    unit.versions = versions_of(unit.parameters);
    clear_gradients(unit.parameters);
  }
  in_pass_ = true;
  was_written_ = false;
}

void WrappedModules::refuse_writes() {
  TORCH_CHECK(
      !std::exchange(was_written_, false),
      "ampguard: the forward pass wrote to a parameter of a wrapped module, as an embedding with max_norm does. "
      "The next gather would undo that, so leave this module out of `wrapped`.");
}

void WrappedModules::enter_node(uint64_t node) {
  const std::scoped_lock lock(mutex_);
  std::vector<bool> needed(units_.size());
  for (const Use& use : uses_) needed[use.unit] = needed[use.unit] || use.covers(node);
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    // The CPU's nodes and a GPU's run at the same time.
    if (!needed[unit] && running_nodes_ == 0) reshard_unless_held(unit);
  }
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    if (needed[unit]) unshard(unit);
  }
  ++running_nodes_;
}

void WrappedModules::before_backward(const at::Tensor& loss, double count, bool reduce_early) {
  count_ = count;
  backward_ = std::make_shared<int>();
  const std::weak_ptr<void> this_backward = backward_;
  // The hooks go on every node, not on a module's outputs, because an auxiliary loss may leave a module in any way.
  for (const GraphNode& node : graph_behind({loss})) {
    if (node.leaf().defined()) continue;
    // Resharding hands memory back on this stream, while another might still be reading it.
    const bool gathered = std::ranges::any_of(uses_, [&](const Use& use) { return use.covers(node.number()); });
    const std::optional<c10::Stream> stream = gathered ? node.stream() : std::nullopt;
    TORCH_CHECK(!stream || *stream == current_stream(stream->device()), "ampguard: under a Gathered guard, ",
                node.name(), " ran on a stream of its own. Wrapped modules have to run on the Trainer's stream.");
    node.before([this, this_backward, number = node.number()] {
      if (!this_backward.expired()) enter_node(number);
    });
    node.after([this, this_backward](const auto&... /*tensors*/) {
      if (this_backward.expired()) return;
      const std::scoped_lock lock(mutex_);
      --running_nodes_;
    });
  }
  for (size_t unit = 0; unit < units_.size() && reduce_early; ++unit) {
    units_[unit].awaited_gradients = 0;
    for (const at::Tensor& parameter : units_[unit].parameters) {
      std::shared_ptr<void> hook = when_gradient_arrives(parameter, [this, unit] {
        const std::scoped_lock lock(mutex_);
        if (--units_[unit].awaited_gradients == 0) request(Operation::kReduceUnit, unit);
      });
      if (!hook) continue;
      ++units_[unit].awaited_gradients;
      gradient_hooks_.push_back(std::move(hook));
    }
  }
}

void WrappedModules::end_backward() {
  backward_.reset();
  gradient_hooks_.clear();
  uses_.clear();
  running_nodes_ = 0;
  for (size_t unit = 0; unit < units_.size(); ++unit) reshard_unless_held(unit);
}

void WrappedModules::reduce_gradients() {
  end_backward();
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const auto has_gradient = [](const at::Tensor& parameter) { return parameter.grad().defined(); };
    if (std::ranges::any_of(units_[unit].parameters, has_gradient)) request(Operation::kReduceUnit, unit);
  }
}

Tensors WrappedModules::sums_for(const Tensors& parameters) const {
  const at::Tensor totals = at::zeros({std::ssize(parameters)}, at::kLong);
  auto* const givers = totals.data_ptr<int64_t>();
  for (size_t index = 0; index < parameters.size(); ++index)
    givers[index] = given_.contains(identity_of(parameters[index])) ? 1 : 0;
  shards_->control_plane().host().all_reduce(totals).wait();
  Tensors sums(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (givers[index] > 0) sums[index] = reduced_.at(identity_of(parameters[index]));
  }
  return sums;
}

void WrappedModules::forget_sums() {
  reduced_.clear();
  given_.clear();
}

}  // namespace internal

Gathered::Gathered(const torch::nn::Module& module) : holds_(internal::WrappedModules::hold_all_of(module)) {}

}  // namespace ampguard
