// ScriptModule turns a model that was written in Python and saved with torch.jit.script into a torch::nn::Module.
//
//   ampguard::ScriptModule model("model.pt");
//   model.to(device);
//   model.train();  // it comes in the mode in which it was saved
//   torch::Tensor output = model.forward({x}).toTensor();
//
// A ScriptModule has the script's submodules, and the very same parameters and buffers under Python's names. So modes,
// BatchNorm, rollbacks and checkpoints work as they do for a model in C++. Call the script only through this class.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>

#include <filesystem>
#include <memory>

namespace torch::jit {
struct Module;
}

namespace ampguard {

class ScriptModule : public torch::nn::Module {
 public:
  // Loads the file onto the CPU. A TorchScript file is a program, so load only those that you trust.
  explicit ScriptModule(const std::filesystem::path& path);
  explicit ScriptModule(const torch::jit::Module& script);

  c10::IValue forward(std::vector<c10::IValue> inputs) { return run("forward", std::move(inputs)); }
  // Runs any method that the script has exported.
  c10::IValue run(const std::string& method, std::vector<c10::IValue> inputs);

  void train(bool on = true) override;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace ampguard
