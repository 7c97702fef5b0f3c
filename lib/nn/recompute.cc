#include "ampguard/nn/recompute.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/random_state.h"
#include "ampguard/core/internal/replay_mode.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard {
namespace {

using Forward = std::function<Tensors(const Tensors&)>;

bool needs_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

// A BlockPass runs a block once, on a graph of its own that begins at `leaves`.
struct BlockPass {
  BlockPass(const Forward& forward, const Tensors& inputs) {
    for (const at::Tensor& input : inputs) {
      const at::Tensor& start =
          leaves.emplace_back(input.defined() ? input.detach().requires_grad_(input.requires_grad()) : input);
      // The block may change its input in place, unless that is expanded, and must find it unchanged the next time.
      const bool writable =
          start.defined() && start.layout() == at::kStrided && at::has_internal_overlap(start) != at::MemOverlap::Yes;
      given.push_back(writable ? start.clone() : start);
      versions.push_back(start.defined() ? internal::version_of(given.back()) : 0);
    }
    results = forward(given);
  }

  Tensors leaves;
  Tensors given;
  std::vector<int64_t> versions;  // These are the versions of `given` before the block ran.
  Tensors results;
};

struct RecomputedBlock : torch::CustomClassHolder {
  RecomputedBlock(torch::nn::Module& its_module, Forward function, at::Device where)
      : module(its_module),
        forward(std::move(function)),
        device(where),
        buffers(its_module),
        random(where, internal::RnnMasks::kAlways),
        modes(internal::modes_of(its_module)) {}

  // A data loader's workers may be drawing from the CPU's generator.
  void set_generators(const internal::RandomSnapshot& to) const { draws_on_cpu ? to.restore() : to.restore_on_gpus(); }

  BlockPass run_again(const Tensors& inputs) const {
    const at::ThreadLocalStateGuard as_at_first(thread_state);
    const internal::ScopeGuard cache_as_before([was_caching = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(was_caching);
    });
    at::autocast::set_autocast_cache_enabled(false);
    const internal::RandomSnapshot now(device, internal::RnnMasks::kAlways);
    const internal::ScopeGuard restore_generators([&] { set_generators(now); });
    const internal::ScopeGuard modes_as_before = internal::keep_modes(module);
    internal::set_modes(module, modes);
    buffers.restore();
    set_generators(random);
    BlockPass again(forward, inputs);
    const Tensors at_start = random.saved();
    for (size_t index = 0; const at::Tensor& state : random.states_now()) {
      TORCH_CHECK(
          (index == 0 && !draws_on_cpu) || state.equal(random_at_end[index]) || state.equal(at_start[index]),
          "ampguard: recompute() cannot draw its block's random numbers again, because another thread drew from "
          "the same generator during the first pass, or the block took another path. Give that thread a "
          "generator of its own, or draw outside the block.");
      ++index;
    }
    return again;
  }

  torch::nn::Module& module;
  Forward forward;
  at::Device device;
  internal::BufferSnapshot buffers;
  internal::RandomSnapshot random;
  bool draws_on_cpu = true;
  std::vector<bool> modes;
  at::ThreadLocalState thread_state;
  Tensors random_at_end;  // These are the generators' states after the first pass.

  std::vector<bool> has_input;         // An optional input, such as a mask, may be undefined.
  std::vector<size_t> changed_inputs;  // Each input that the block changed counts as one more result.
  std::vector<size_t> differentiable;  // These indices say which results need a gradient.
};

// Recomputation gives `values` the place in the graph that the block's results would have. `sources` are the block's
// inputs, and then its weights.
struct Recomputation : torch::autograd::Function<Recomputation> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList sources,
                         const c10::intrusive_ptr<RecomputedBlock>& block, const std::shared_ptr<Tensors>& values) {
    context->save_for_backward(sources.vec());
    context->saved_data["block"] = c10::IValue::make_capsule(block);
    // A result that the loss does not use must not pass zeros back: 0 times an infinite derivative is NaN.
    context->set_materialize_grads(false);
    return *values;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& result_gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "ampguard: recompute() has no second derivatives");
    const auto& block = dynamic_cast<const RecomputedBlock&>(*context->saved_data["block"].toCapsule());
    Tensors sources = context->get_saved_variables();
    // Each GPU's backward has a thread of its own, and a replay sets the generators of them all.
    static std::recursive_mutex replay_mutex;
    std::unique_lock lock(replay_mutex);
    const internal::ScopeGuard restore_buffers([buffers = internal::BufferSnapshot(block.module)] {
      buffers.restore([](const at::Tensor& /*any*/) { return true; });
    });
    Tensors inputs;
    for (size_t next = 0; const bool has : block.has_input) inputs.push_back(has ? sources[next++] : at::Tensor());
    BlockPass again = block.run_again(inputs);
    // The lock is released here, because the pass below may wait for another GPU's thread.
    lock.unlock();
    for (const size_t input : block.changed_inputs) again.results.push_back(again.given[input]);
    std::ranges::copy_if(again.leaves, sources.begin(), &at::Tensor::defined);

    Tensors roots;
    Tensors root_gradients;
    for (size_t index = 0; index < block.differentiable.size(); ++index) {
      if (!result_gradients.at(index).defined()) continue;
      roots.push_back(again.results.at(block.differentiable[index]));
      root_gradients.push_back(result_gradients[index]);
    }
    Tensors gradients(sources.size() + 2);  // The last two are for `block` and `values`.
    Tensors wanted = sources;
    std::erase_if(wanted, std::not_fn(needs_gradient));
    if (roots.empty() || wanted.empty()) return gradients;
    std::vector<std::shared_ptr<void>> suspended;
    for (const at::Tensor& source : wanted)
      suspended.push_back(source.is_leaf() ? internal::suspend_hooks(source) : nullptr);
    // The graph is kept for the sake of what `forward` captured, through which the outer pass may have to go too.
    const Tensors found = torch::autograd::grad(roots, wanted, root_gradients, /*retain_graph=*/true,
                                                /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t index = 0, next = 0; index < sources.size(); ++index) {
      if (needs_gradient(sources[index])) gradients[index] = found[next++];
    }
    return gradients;
  }
};

// Returns the weights that the results depend on, whoever owns them.
Tensors weights_behind(const BlockPass& pass, Tensors parameters) {
  // A replica's parameters are computed from its model's, and that is the outer graph's business.
  std::erase_if(parameters, [](const at::Tensor& parameter) { return parameter.is_leaf(); });
  Tensors weights = parameters;
  for (const at::Tensor& result : pass.results) {
    if (needs_gradient(result) && result.is_leaf()) weights.push_back(result);
  }
  Tensors roots = pass.results;
  std::erase_if(roots, std::not_fn(needs_gradient));
  for (const internal::GraphNode& node : internal::graph_behind(roots, parameters)) {
    if (const at::Tensor leaf = node.leaf(); leaf.defined()) weights.push_back(leaf);
  }
  return internal::distinct(std::move(weights), pass.leaves);
}

}  // namespace

Tensors recompute(torch::nn::Module& module, Forward forward, const Tensors& inputs) {
  const internal::ReplayMode* replay = internal::ReplayMode::current();
  if (!at::GradMode::is_enabled() || (replay != nullptr && replay->keeps_activations)) return forward(inputs);
  const internal::ScopeGuard alone = internal::GeneratorLock::draw_alone();
  // Lengths or indices may be on the CPU while the block draws its random numbers on a GPU.
  const at::Device of_inputs = internal::device_among(inputs);
  const auto block = c10::make_intrusive<RecomputedBlock>(
      module, std::move(forward), of_inputs.is_cuda() ? of_inputs : internal::device_among(module.parameters()));
  // The first pass builds a graph, because only a graph says what the results depend on. It is dropped on return.
  internal::RandomScope draws(at::kCPU);
  BlockPass first(block->forward, inputs);
  block->random_at_end = block->random.states_now();
  // A block on the CPU may also draw on threads of its own.
  block->draws_on_cpu = draws.has_drawn_on_cpu() || (block->device.is_cpu() && !draws.is_alone());

  Tensors sources = inputs;
  const size_t output_count = first.results.size();
  for (size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& given = first.given[index];
    block->has_input.push_back(given.defined());
    if (!given.defined() || internal::version_of(given) == first.versions[index]) continue;
    sources[index] = inputs[index].clone();
    block->changed_inputs.push_back(index);
    first.results.push_back(given);
  }
  std::erase_if(sources, std::not_fn(&at::Tensor::defined));
  for (const at::Tensor& weight : weights_behind(first, module.parameters())) sources.push_back(weight);

  Tensors results = first.results;
  const auto values = std::make_shared<Tensors>();
  for (size_t index = 0; index < results.size(); ++index) {
    if (!needs_gradient(results[index])) continue;
    block->differentiable.push_back(index);
    values->push_back(results[index].detach());
  }
  const Tensors placed = values->empty() ? Tensors() : Recomputation::apply(at::TensorList(sources), block, values);
  for (size_t index = 0; index < placed.size(); ++index) results[block->differentiable[index]] = placed[index];
  for (size_t index = 0; index < block->changed_inputs.size(); ++index) {
    inputs[block->changed_inputs[index]].copy_(results[output_count + index]);
  }
  results.resize(output_count);
  return results;
}

}  // namespace ampguard
