// A Gathered guard all-gathers the parameters of wrapped modules, and keeps them in full for its scope.
//
//   for (const auto& block : *blocks) {
//     const ampguard::Gathered weights(*block);
//     x = block->as<Block>()->forward(x);
//   }
//
// Between guards each rank holds only its shard of a module in TrainerOptions::wrapped, and reading those weights
// throws. Backward gathers them again by itself. For a module that is not wrapped a guard does nothing, so the same
// model runs in one process.
//
// Inside a Trainer's loss function each rank may gather whatever its own batch needs. Anywhere else every rank has
// to open the same guard, and what they write to the weights is kept:
//
//   const ampguard::Gathered whole(*model);
//   if (ranks->rank() == 0) torch::save(model, "model.pt");
#pragma once

#include <memory>
#include <vector>

namespace torch::nn {
class Module;
}

namespace ampguard {

class Gathered {
 public:
  // The guard gathers every wrapped module that has one of `module`'s parameters.
  explicit Gathered(const torch::nn::Module& module);
  Gathered(const Gathered&) = delete;
  Gathered& operator=(const Gathered&) = delete;
  ~Gathered() = default;

 private:
  std::vector<std::shared_ptr<void>> holds_;
};

}  // namespace ampguard
