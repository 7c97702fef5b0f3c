// There are four ways into the library: the Trainer or a hand-written loop, each with our optimizers or torch::optim's.
// This header runs one fixed arm through all of them.
//
//   fix_by_every_way(check, [](Run& run, const WayIn& way) {
//     Scripted model(run, {0});
//     const auto optimizer = way.sgd(model, {.lr = 1});
//     Loop(run, way, model, *optimizer, model.loss_function()).train_batch(gradient({3}));
//     run.observe("w", model.w);
//   });
#pragma once

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ampguard/amp/autocast.h"
#include "ampguard/optim/optimizers.h"
#include "harness/check.h"
#include "harness/loops.h"

namespace ampguard::harness {

struct WayIn {
  bool by_hand = false;  // A hand-written loop calls the scaler, in place of the Trainer.
  bool stock = false;    // The optimizer is torch::optim's, in place of ours.

  std::string name() const {
    return c10::str(by_hand ? "a hand-written loop" : "the Trainer", " and ", stock ? "torch::optim" : "our optimizer");
  }

  // A stock optimizer gets only the rate, the momentum and the weight decay from `options`.
  std::unique_ptr<torch::optim::Optimizer> sgd(const torch::nn::Module& model, const SGDOptions& options) const {
    if (!stock) return std::make_unique<SGD>(model.named_parameters(), options);
    return std::make_unique<torch::optim::SGD>(
        model.parameters(),
        torch::optim::SGDOptions(options.lr).momentum(options.momentum).weight_decay(options.weight_decay));
  }

  std::unique_ptr<torch::optim::Optimizer> adam(const torch::nn::Module& model, double rate) const {
    if (!stock) return std::make_unique<Adam>(model.named_parameters(), AdamOptions{.lr = rate});
    return std::make_unique<torch::optim::Adam>(model.parameters(), rate);
  }
};

// These are all the ways except the Trainer with our optimizer.
inline const std::vector<WayIn> kOtherWays = {{.stock = true}, {.by_hand = true}, {.by_hand = true, .stock = true}};

using WayArm = std::function<void(Run&, const WayIn&)>;

// The Trainer with our optimizer becomes the check's fixed arm, and `others` its other ways.
inline void fix_by(Check& check, const std::vector<WayIn>& others, const WayArm& arm) {
  check.fixed = [arm](Run& run) { arm(run, {}); };
  for (const WayIn& way : others) {
    check.also.push_back({.name = way.name(), .arm = [arm, way](Run& run) { arm(run, way); }});
  }
}

inline void fix_by_every_way(Check& check, const WayArm& arm) { fix_by(check, kOtherWays, arm); }

// The result is the whole state of one of our optimizers, or the counts and moments of LibTorch's Adam.
inline NamedTensors optimizer_state(torch::optim::Optimizer& optimizer) {
  if (const auto* ours = dynamic_cast<const Optimizer*>(&optimizer)) return ours->state_dict();
  NamedTensors state;
  for (int index = 0; const at::Tensor& parameter : optimizer.param_groups().at(0).params()) {
    const std::string prefix = c10::str(index++, "/");
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) continue;
    const auto& adam = dynamic_cast<const torch::optim::AdamParamState&>(*found->second);
    state.insert(prefix + "steps", at::scalar_tensor(adam.step()));
    state.insert(prefix + "first_moment", adam.exp_avg());
    state.insert(prefix + "second_moment", adam.exp_avg_sq());
  }
  return state;
}

// A Loop is a Trainer, or the loop that a user writes in its place. Both record their steps. The hand-written loop
// always scales, and reads only the options `precision`, `accumulate`, `scaler` and `max_grad_norm`.
class Loop {
 public:
  Loop(Run& run, const WayIn& way, torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
       const TrainerOptions& options = {})
      : run_(run), model_(model), optimizer_(optimizer), loss_(std::move(loss)), options_(options) {
    if (way.by_hand) {
      scaler_.emplace(run.device(), options.scaler.value_or(GradScalerOptions{}));
    } else {
      trainer_ = trainer_for(run, model, optimizer, loss_, options);
    }
  }

  void train_batch(const Batch& batch) {
    if (trainer_) {
      trainer_->train_batch(batch);
      return;
    }
    if (batches_ % options_.accumulate == 0) optimizer_.zero_grad();
    if (const std::optional<Loss> loss = forward(batch)) {
      scaler_->scale(loss->mean * loss->weight()).backward();
      count_ += loss->weight();
      latest_loss_ = loss->mean.item<double>();
    }
    if (++batches_ % options_.accumulate == 0) step_by_hand();
  }

  // The batches have to fill whole windows.
  void train_epoch(const std::vector<Batch>& batches) {
    for (const Batch& batch : batches) train_batch(batch);
  }

  // This ends a window of the hand-written loop, whether or not the window had a backward pass.
  void step_by_hand() {
    GradScaler& scaler = scaler_.value();
    double count = std::max(std::exchange(count_, 0), 1.0);
    if (options_.max_grad_norm) {
      scaler.unscale(optimizer_, std::exchange(count, 1));
      torch::nn::utils::clip_grad_norm_(model_.parameters(), *options_.max_grad_norm);
    }
    const StepResult step = scaler.step(optimizer_, count);
    scaler.update();
    run_.record({.loss = std::exchange(latest_loss_, {}),
                 .scale = step.scale(),
                 .applied = step.applied(),
                 .stock_optimizer = is_stock(optimizer_)});
  }

  std::optional<Loss> forward(const Batch& batch) const {
    const Autocast autocast(run_.device(), options_.precision);
    return loss_(batch);
  }

  double scale() const { return (trainer_ ? trainer_->scaler() : *scaler_).get_scale(); }

 private:
  Run& run_;
  torch::nn::Module& model_;
  torch::optim::Optimizer& optimizer_;
  LossFunction loss_;
  TrainerOptions options_;
  std::optional<Trainer> trainer_;
  std::optional<GradScaler> scaler_;
  int64_t batches_ = 0;
  double count_ = 0;
  std::optional<double> latest_loss_;
};

}  // namespace ampguard::harness
