#include "tools/bench/contenders.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <memory>

#include "ampguard/amp/grad_scaler.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/internal/unscaler.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard::bench {
namespace {

constexpr AdamWOptions kOptions = {.lr = 1e-3, .weight_decay = 0.01, .max_grad_norm = 1.0};
constexpr double kMaxNorm = *kOptions.max_grad_norm;
constexpr SGDOptions kSgd = {.lr = 0.1, .momentum = 0.9, .weight_decay = 1e-4, .max_grad_norm = kMaxNorm};

// The peers share this state. With fp32 weights the masters are the weights, and nothing is copied.
struct Peer {
  Peer(Tensors given, bool by_sgd)
      : weights(std::move(given)), sgd(by_sgd), narrow(weights.front().scalar_type() != at::kFloat) {
    for (const at::Tensor& weight : weights) {
      const at::Tensor& master = masters.emplace_back(narrow ? weight.detach().to(at::kFloat) : weight);
      if (narrow) master.mutable_grad() = torch::zeros_like(master);
      narrow_gradients.push_back(weight.grad());
      gradients.push_back(master.grad());
    }
    scale = torch::full({}, kScale, masters.front().options());
    found_inf = torch::zeros_like(scale);
    growth_tracker = torch::zeros_like(scale, at::kInt);
  }

  void add_fused_state() {
    for (const at::Tensor& master : masters) {
      first_moments.push_back(torch::zeros_like(master));
      second_moments.push_back(torch::zeros_like(master));
      step_counts.push_back(torch::zeros_like(scale));
    }
  }

  void unscale() {
    found_inf.zero_();
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, scale.reciprocal());
  }

  at::Tensor norm() const { return at::linalg_vector_norm(at::stack(at::_foreach_norm(gradients))); }

  // A skipped step would also have to take its count back. That is left out, in the peers' favour.
  void fused_step(const std::optional<at::Tensor>& divide_by) const {
    if (sgd) {
      at::_fused_sgd_(masters, gradients, first_moments, kSgd.weight_decay, kSgd.momentum, kSgd.lr, kSgd.dampening,
                      /*nesterov=*/false, /*maximize=*/false, /*is_first_step=*/false, divide_by, found_inf);
      return;
    }
    at::_foreach_add_(step_counts, 1);
    at::_fused_adamw_(masters, gradients, first_moments, second_moments, {}, step_counts, kOptions.lr,
                      kOptions.betas.first, kOptions.betas.second, kOptions.weight_decay, kOptions.eps,
                      /*amsgrad=*/false, /*maximize=*/false, divide_by, found_inf);
  }

  Tensors weights;
  bool sgd;
  bool narrow;
  Tensors masters;
  Tensors gradients;
  Tensors narrow_gradients;
  Tensors first_moments;
  Tensors second_moments;
  Tensors step_counts;
  at::Tensor scale;
  at::Tensor found_inf;
  at::Tensor growth_tracker;
};

std::function<void(Peer&)> update_of(const std::string& name, Peer& state) {
  if (name == "stock") {
    namespace optim = torch::optim;
    std::shared_ptr<optim::Optimizer> optimizer;
    if (state.sgd) {
      optimizer = std::make_shared<optim::SGD>(
          state.masters, optim::SGDOptions(kSgd.lr).momentum(kSgd.momentum).weight_decay(kSgd.weight_decay));
    } else {
      optimizer = std::make_shared<optim::AdamW>(state.masters,
                                                 optim::AdamWOptions(kOptions.lr).weight_decay(kOptions.weight_decay));
    }
    return [optimizer](Peer& peer) {
      peer.unscale();
      torch::nn::utils::clip_grad_norm_(peer.masters, kMaxNorm);
      if (peer.found_inf.item<float>() == 0) optimizer->step();
    };
  }
  state.add_fused_state();
  if (name == "chain") {
    return [](Peer& peer) {
      peer.unscale();
      at::_foreach_mul_(peer.gradients, (kMaxNorm / (peer.norm() + 1e-6)).clamp_max(1));
      peer.fused_step(std::nullopt);
    };
  }
  return [](Peer& peer) {
    const at::Tensor norm = peer.norm() / peer.scale;
    peer.found_inf.copy_(norm.isfinite().logical_not());
    peer.fused_step(peer.scale * ((norm + 1e-6) / kMaxNorm).clamp_min(1));
  };
}

// Returns a loss that, once it is scaled, has `gradients` as its gradients.
at::Tensor loss_with(const Tensors& weights, const Tensors& gradients) {
  Tensors terms;
  for (size_t index = 0; index < weights.size(); ++index) terms.push_back(weights[index].dot(gradients[index]));
  return at::stack(terms).sum() / kScale;
}

// The step itself divides by the scale.
Contender as_in_a_trainer(const std::shared_ptr<Optimizer>& optimizer, const Tensors& weights, bool by_backward) {
  const auto scale =
      std::make_shared<internal::LossScale>(weights.front().device(), GradScalerOptions{.init_scale = kScale});
  const auto loss = std::make_shared<at::Tensor>();
  Contender contender = {.take_gradients = nullptr, .step = nullptr, .masters = nullptr};
  if (by_backward) {
    contender.take_gradients = [=](const Tensors& gradients) {
      const at::AutoGradMode with_grad(true);
      optimizer->zero_grad();
      *loss = scale->times(loss_with(weights, gradients));
    };
  }
  contender.step = [=] {
    if (by_backward) loss->backward();
    scale->record(internal::steppable_adapter_of(*optimizer)->step(scale->step_inputs()));
    scale->update();
  };
  return contender;
}

// The end of the backward pass divides by the scale. With no such pass, that work is done on copies of the gradients.
Contender as_in_a_loop(const std::shared_ptr<Optimizer>& optimizer, const Tensors& weights, bool by_backward) {
  const at::Device device = weights.front().device();
  const auto scaler = std::make_shared<GradScaler>(device, GradScalerOptions{.init_scale = kScale});
  const auto unscaler = std::make_shared<internal::Unscaler>(nullptr);
  const auto made = std::make_shared<std::vector<internal::ScaledGradient>>();
  const auto loss = std::make_shared<at::Tensor>();
  return {.take_gradients =
              [=](const Tensors& gradients) {
                optimizer->zero_grad();
                const at::AutoGradMode with_grad(by_backward);
                if (by_backward) *loss = scaler->scale(loss_with(weights, gradients));
                for (size_t index = 0; index < weights.size() && !by_backward; ++index)
                  made->push_back({weights[index], gradients[index].clone()});
              },
          .step =
              [=, scale = torch::full({}, kScale, device)] {
                by_backward ? loss->backward() : unscaler->add(std::exchange(*made, {}), scale, {});
                scaler->step(*optimizer);
                scaler->update();
              },
          .masters = nullptr};
}

}  // namespace

Contender make_contender(const std::string& name, const Tensors& initial_weights, const Workload& workload) {
  NamedTensors weights;
  for (const at::Tensor& initial : initial_weights) {
    weights.insert(std::to_string(weights.size()), initial.clone().requires_grad_()).mutable_grad() =
        torch::zeros_like(initial);
  }
  std::function<void(const Tensors&)> take_gradients = [all = weights.values()](const Tensors& gradients) {
    for (size_t index = 0; index < all.size(); ++index) all[index].grad().copy_(gradients[index]);
  };
  if (name == "ours" || name == "scaler") {
    const auto optimizer = workload.sgd ? std::shared_ptr<Optimizer>(std::make_shared<SGD>(weights, kSgd))
                                        : std::make_shared<AdamW>(weights, kOptions);
    optimizer->set_group_options(0, {.compact = workload.compact});
    if (workload.ema) optimizer->enable_ema(0.999);
    Contender contender = name == "ours" ? as_in_a_trainer(optimizer, weights.values(), workload.by_backward)
                                         : as_in_a_loop(optimizer, weights.values(), workload.by_backward);
    if (!contender.take_gradients) contender.take_gradients = take_gradients;
    contender.masters = [optimizer] { return optimizer->master_weights().values(); };
    return contender;
  }
  auto peer = std::make_shared<Peer>(weights.values(), workload.sgd);
  return {.take_gradients = take_gradients,
          .step =
              [peer, update = update_of(name, *peer)] {
                if (peer->narrow) at::_foreach_copy_(peer->gradients, peer->narrow_gradients);
                update(*peer);
                if (peer->narrow) at::_foreach_copy_(peer->weights, peer->masters);
                at::_amp_update_scale_(peer->scale, peer->growth_tracker, peer->found_inf, 2, 0.5, 2000);
              },
          .masters = [peer] { return peer->masters; }};
}

}  // namespace ampguard::bench
