// This job wrote saved/job_*.safetensors. It uses only names that every release has, so that each
// format's files come from the same program.
#pragma once

#include <torch/torch.h>

#include "ampguard/ampguard.h"

namespace ampguard::testing {

// The job runs three epochs of four batches, in windows of two. It has dropout, BatchNorm, a source that shuffles and
// draws noise, a bare loss, a schedule, an EMA, SWA, a validation, buffers with rules, a layer that is unfrozen and a
// count of its own.
struct StoredJob {
  explicit StoredJob(const std::shared_ptr<Ranks>& ranks = nullptr) {
    if (ranks) ranks->seed_each_rank(5);
    net[3]->parameters()[1].set_requires_grad(false);
    optimizer.enable_ema(0.5);
    const auto loss = [this](const Batch& batch) {
      if (at::GradMode::is_enabled()) {
        seen += batch[0].size(0);
        own += batch[0].sum();
      }
      return torch::mse_loss(net->forward(batch[0]), batch[1]);
    };
    TrainerOptions options{.accumulate = 2,
                           .scheduler = &schedule,
                           .swa = SwaOptions{.start_epoch = 1, .lr = 0.01, .anneal_epochs = 2},
                           .ranks = ranks,
                           .buffers = {{"seen", BufferRule::kSum}, {"own", BufferRule::kLocal}}};
    options.callbacks.on_batch = [this](const Batch& /*batch*/, const BatchResult& result) { on_batch(result.index); };
    options.callbacks.on_step = [this](const StepResult& /*step*/) {
      if (++told == 1) net[3]->parameters()[1].set_requires_grad(true);
    };
    options.callbacks.on_validation = [this](const ValidationResult& /*result*/) { told += 100; };
    options.also_saved.add("told", told);
    trainer.emplace(*net, optimizer, loss, options);
  }

  static torch::nn::Sequential seeded_net() {
    namespace nn = torch::nn;
    torch::manual_seed(5);
    return nn::Sequential(nn::Linear(nn::LinearOptions(2, 3).bias(false)), nn::BatchNorm1d(3), nn::Dropout(0.25),
                          nn::Linear(3, 1));
  }
  static Batch batch_of(const at::Tensor& rows) {
    const at::Tensor inputs = torch::stack({rows.sin(), rows.cos()}, 1);
    return {inputs, inputs.sum(1, /*keepdim=*/true)};
  }
  static Batches data() {
    return Batches([](const Batches::Visitor& visit) {
      for (const at::Tensor& rows : torch::randperm(16).split(4)) visit(batch_of(rows + (torch::rand({4}) / 8)));
    });
  }
  static FitOptions plan() {
    return {.epochs = 3,
            .validation = std::vector<Batch>{batch_of(torch::arange(4.0))},
            .validate_with = {.weights = Weights::kSwa}};
  }

  NamedTensors state() const {
    NamedTensors all = net->named_parameters();
    all.update(net->named_buffers());
    all.insert("told", torch::tensor(told));
    all.insert("best", torch::tensor(trainer->best()->metrics.at("loss")));
    return all;
  }

  torch::nn::Sequential net = seeded_net();
  at::Tensor seen = net->register_buffer("seen", torch::zeros({}));
  at::Tensor own = net->register_buffer("own", torch::zeros({}));
  SGD optimizer{net->named_parameters(), {.lr = 0.1, .momentum = 0.5}};
  WarmupConstant schedule{optimizer, {.warmup = 2}};
  int64_t told = 0;
  std::function<void(int64_t)> on_batch = [](int64_t /*index*/) {};
  std::optional<Trainer> trainer;
};

}  // namespace ampguard::testing
