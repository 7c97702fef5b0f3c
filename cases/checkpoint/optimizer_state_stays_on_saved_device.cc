#include "harness/case.h"

namespace ampguard::harness {
namespace {

using AnyOptimizer = torch::optim::Optimizer;

void through_an_archive(AnyOptimizer& from, AnyOptimizer& to, const std::string& path) {
  torch::save(from, path);
  torch::load(to, path);
}

void through_a_checkpoint(AnyOptimizer& from, AnyOptimizer& to, const std::string& path) {
  Checkpoint().add("optimizer", from).save(path);
  Checkpoint().add("optimizer", to).load(path);
}

// One step on the CPU leaves a momentum of 1, which the first step on the GPU has to find.
template <class Sgd, class Options>
Arm restart_on_a_gpu(const Options& options, decltype(&through_an_archive) save_and_load) {
  return [=](Run& run) {
    const Scripted on_cpu(Run(at::kCPU), {0, 0});
    Sgd saved(on_cpu.parameters(), options);
    plain_step(run, saved, on_cpu.loss({1, 1}));
    const Scripted on_gpu(run, {-1, -1});
    Sgd loaded(on_gpu.parameters(), options);
    save_and_load(saved, loaded, run.path("optimizer"));
    plain_step(run, loaded, on_gpu.loss({1, 1}));
    run.observe("weights", on_gpu.w);
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/NVIDIA/TorchFort/pull/23",
      .symptom = "A C++ run that is restarted on another device stops at its first step.",
      .cause = "The optimizer's state is loaded onto the device that it was saved from, not its weights'."};
  const auto stock = torch::optim::SGDOptions(1).momentum(0.5);
  const SGDOptions ours = {.lr = 1, .momentum = 0.5};

  Check& check = failure.add("state_is_loaded_beside_its_weights", Recipe::kStock);
  check.needs_cuda_tensors = true;
  check.expect = [](Expect& expect) { expect.values("weights", {-2.5, -2.5}); };
  check.reported = restart_on_a_gpu<torch::optim::SGD>(stock, through_an_archive);
  check.symptom = {.error = "Expected all tensors to be on the same device"};
  check.fixed = restart_on_a_gpu<SGD>(ours, through_an_archive);
  check.also.push_back({.name = "a Checkpoint", .arm = restart_on_a_gpu<SGD>(ours, through_a_checkpoint)});
  check.also.push_back({.name = "a Checkpoint of LibTorch's SGD",
                        .arm = restart_on_a_gpu<torch::optim::SGD>(stock, through_a_checkpoint)});
}

}  // namespace ampguard::harness
