#pragma once

#include "ampguard/base/internal/parameters.h"
#include "ampguard/base/internal/snapshots.h"
#include "ampguard/checkpoint/internal/state.h"

namespace ampguard::internal {

// Which parameters are frozen, and which modules are in eval mode. Only what has changed since the run began is the
// run's state: the rest is up to the program that loads it.
class Switches final : public Part {
 public:
  // `optimizer` may be null.
  Switches(torch::nn::Module& model, const torch::optim::Optimizer* optimizer) : model_(model), optimizer_(optimizer) {}

  void note_the_start() {
    if (!frozen_at_first_) std::tie(frozen_at_first_, modes_at_first_) = std::pair(frozen(), modes_of(model_));
  }
  // For an owner that has not seen the start.
  void take_all_as_changed() { frozen_at_first_.emplace(); }
  void save(const StateWriter& out) override {
    note_the_start();
    out.add("frozen", changes(frozen_at_first_.value_or(frozen()), frozen()));
    // A callback may have put the whole model in eval mode for a moment.
    if (model_.is_training()) out.add("training", changes(modes_at_first_, modes_of(model_)));
  }
  Restore check(const StateReader& in) override {
    note_the_start();
    const auto now_frozen = with_changes(frozen_at_first_.value_or(frozen()), frozen(), in, "frozen");
    const auto modes = with_changes(modes_at_first_, modes_of(model_), in, "training");
    return [this, now_frozen, modes] {
      for (size_t index = 0; const at::Tensor& parameter : parameters()) {
        const bool wanted = !now_frozen[index++];
        if (parameter.requires_grad() != wanted) parameter.set_requires_grad(wanted);
      }
      if (model_.is_training()) set_modes(model_, modes);
    };
  }

 private:
  using Flags = std::vector<bool>;
  static constexpr int8_t kUnchanged = -1;

  static at::Tensor changes(const Flags& at_first, const Flags& now) {
    std::vector<int8_t> changed(now.begin(), now.end());
    for (size_t index = 0; index < now.size() && at_first.size() == now.size(); ++index) {
      if (now[index] == at_first[index]) changed[index] = kUnchanged;
    }
    return at::tensor(changed, at::kChar);
  }
  static Flags with_changes(const Flags& at_first, Flags now, const StateReader& in, const char* key) {
    if (!in.has(key) || in.any(key).numel() != std::ssize(now)) return now;
    const auto* changed = in.required(key, {std::ssize(now)}, at::kChar).const_data_ptr<int8_t>();
    if (at_first.size() == now.size()) now = at_first;
    for (size_t index = 0; index < now.size(); ++index) {
      if (changed[index] != kUnchanged) now[index] = changed[index] != 0;
    }
    return now;
  }
  Tensors parameters() const {
    Tensors all = model_.parameters();
    if (optimizer_ == nullptr) return all;
    for (const at::Tensor& other : parameters_outside(model_, *optimizer_)) all.push_back(other);
    return all;
  }
  Flags frozen() const {
    Flags flags;
    for (const at::Tensor& parameter : parameters()) flags.push_back(!parameter.requires_grad());
    return flags;
  }

  torch::nn::Module& model_;
  const torch::optim::Optimizer* optimizer_;
  std::optional<Flags> frozen_at_first_;
  Flags modes_at_first_;
};

}  // namespace ampguard::internal
