#include "ampguard/amp/recompute.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>

#include "ampguard/base/internal/on_exit.h"
#include "ampguard/base/internal/parameters.h"
#include "ampguard/base/internal/snapshots.h"

namespace ampguard {
namespace {

struct FirstPass : torch::CustomClassHolder {
  FirstPass(torch::nn::Module& block, std::function<Tensors(const Tensors&)> function, int64_t inputs, at::Device where)
      : module(block), forward(std::move(function)), input_count(inputs), device(where), traces(block, where) {}

  torch::nn::Module& module;
  std::function<Tensors(const Tensors&)> forward;
  int64_t input_count;
  at::Device device;
  internal::Traces traces;
  at::ThreadLocalState thread_state;
};

Tensors run_again(const FirstPass& first, const Tensors& inputs) {
  const at::ThreadLocalStateGuard as_at_first(first.thread_state);
  const bool was_caching = at::autocast::is_autocast_cache_enabled();
  const internal::OnExit cache_as_before([&] { at::autocast::set_autocast_cache_enabled(was_caching); });
  at::autocast::set_autocast_cache_enabled(false);
  const internal::OnExit give_back([now = internal::RandomSnapshot(first.device)] { now.restore(); });
  first.traces.restore();
  return first.forward(inputs);
}

// `sources` are the inputs and then the parameters.
struct Recomputation : torch::autograd::Function<Recomputation> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList sources,
                         const c10::intrusive_ptr<FirstPass>& first) {
    context->save_for_backward(sources.vec());
    context->saved_data["first"] = c10::IValue::make_capsule(first);
    return first->forward(sources.slice(0, first->input_count).vec());
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& output_gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "ampguard: recompute() has no second derivatives");
    const auto& first = dynamic_cast<const FirstPass&>(*context->saved_data["first"].toCapsule());
    Tensors sources = context->get_saved_variables();
    for (int64_t index = 0; index < first.input_count; ++index) {
      sources[index] = sources[index].detach().requires_grad_(sources[index].requires_grad());
    }
    // Each GPU's backward has a thread of its own, and a replay sets the generators of them all.
    static std::recursive_mutex one_replay_at_a_time;
    std::unique_lock lock(one_replay_at_a_time);
    const internal::BufferSnapshot buffers(first.module);
    const internal::OnExit restore_buffers([&] { buffers.restore(); });
    const Tensors outputs = run_again(first, {sources.begin(), sources.begin() + first.input_count});
    // Not held any longer: the pass below may wait for another GPU's thread.
    lock.unlock();

    Tensors roots;
    Tensors root_gradients;
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (!outputs[index].requires_grad()) continue;
      roots.push_back(outputs[index]);
      root_gradients.push_back(output_gradients.at(index));
    }
    Tensors gradients(sources.size() + 1);  // the last is for `first`
    if (roots.empty()) return gradients;
    Tensors wanted = sources;
    std::erase_if(wanted, [](const at::Tensor& source) { return !source.requires_grad(); });
    const Tensors found = torch::autograd::grad(roots, wanted, root_gradients, /*retain_graph=*/false,
                                                /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t index = 0, next = 0; index < sources.size(); ++index) {
      if (sources[index].requires_grad()) gradients[index] = found[next++];
    }
    return gradients;
  }
};

}  // namespace

Tensors recompute(torch::nn::Module& module, std::function<Tensors(const Tensors&)> forward, const Tensors& inputs) {
  TORCH_CHECK_VALUE(!inputs.empty() && std::ranges::all_of(inputs, &at::Tensor::defined),
                    "ampguard: recompute() needs at least one input, and all of them defined");
  if (!at::GradMode::is_enabled()) return forward(inputs);
  Tensors sources = inputs;
  for (const at::Tensor& parameter : internal::distinct(module.parameters())) sources.push_back(parameter);
  // Lengths or indices may be on the CPU while the block draws its random numbers on a GPU.
  const auto on_gpu = std::ranges::find_if(sources, &at::Tensor::is_cuda);
  const at::Device device = on_gpu != sources.end() ? on_gpu->device() : at::Device(at::kCPU);
  return Recomputation::apply(at::TensorList(sources),
                              c10::make_intrusive<FirstPass>(module, std::move(forward), std::ssize(inputs), device));
}

}  // namespace ampguard
