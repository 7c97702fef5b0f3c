// ModuleRef refers to a model that is given as a module, as a holder such as torch::nn::Linear, or by a smart pointer.
#pragma once

#include <memory>
#include <type_traits>

namespace torch::nn {
class Module;
}

namespace ampguard {

class ModuleRef {
 public:
  template <class Model>
  // NOLINTNEXTLINE(google-explicit-constructor): only ever an argument
  ModuleRef(const Model& model) {
    if constexpr (std::is_convertible_v<const Model*, const torch::nn::Module*>) {
      module_ = const_cast<Model*>(std::addressof(model));
    } else if constexpr (requires { *model; }) {
      module_ = ModuleRef(*model).module_;
    } else {
      static_assert(sizeof(Model) == 0,
                    "ampguard: a model is a torch::nn::Module or a holder of one. Put a TorchScript module into an "
                    "ampguard::ScriptModule.");
    }
  }

  torch::nn::Module& operator*() const { return *module_; }
  torch::nn::Module* operator->() const { return module_; }

 private:
  torch::nn::Module* module_ = nullptr;
};

}  // namespace ampguard
