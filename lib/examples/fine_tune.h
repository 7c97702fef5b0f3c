// This recipe fine-tunes a published BERT, such as all-MiniLM-L6-v2, to classify texts. fine_tune.py is the same recipe
// in Python.
#pragma once

#include <ampguard/ampguard.h>
#include <torch/utils.h>

#include "lib/examples/bert.h"

namespace examples {

struct Recipe {
  std::filesystem::path model;  // This folder holds config.json and the weights.
  // The data are safetensors files with input_ids, attention_mask and labels.
  std::filesystem::path training;
  std::filesystem::path validation;
  std::filesystem::path out;  // The results go into this folder.
  int64_t steps = 1000;
  int64_t validate_every = 100;
  int64_t batch_size = 32;
  at::ScalarType precision = at::kFloat;
  at::Device device = at::kCPU;
  bool shuffle = true;
  bool resume = false;
  std::optional<int64_t> pause_at = std::nullopt;  // The run stops after this step, and can be resumed.
};

inline std::optional<ampguard::ValidationResult> fine_tune(const Recipe& recipe) {
  const ampguard::NamedTensors training = ampguard::read_safetensors(recipe.training);
  const auto batches_of = [&](const ampguard::NamedTensors& data, bool shuffle) {
    const ampguard::Sampler sampler(data["labels"].size(0), {.batch_size = recipe.batch_size, .shuffle = shuffle});
    return sampler.batches([data, device = recipe.device](const torch::Tensor& rows) {
      const auto column = [&](const char* name) { return data[name].index({rows}).to(device, torch::kLong); };
      return ampguard::Batch{column("input_ids"), column("attention_mask"), column("labels")};
    });
  };

  bert::Classifier model(bert::Config(recipe.model / "config.json"), training["labels"].max().item<int64_t>() + 1);
  ampguard::load_weights(
      model, ampguard::read_safetensors(recipe.model),
      {.rename = [](const std::string& name) { return name.starts_with("bert.") ? name : "bert." + name; },
       .skip = {"classifier", "bert.classifier", "bert.cls", "bert.embeddings.position_ids"}});
  torch::manual_seed(1);
  model.reset_head();
  model.to(recipe.device);

  ampguard::NamedTensors matrices;
  ampguard::NamedTensors vectors;
  for (const auto& item : model.named_parameters()) (item->dim() > 1 ? matrices : vectors).insert(item.key(), *item);
  ampguard::AdamW optimizer(matrices, {.lr = 1e-4, .weight_decay = 0.01, .max_grad_norm = 1.0});
  optimizer.add_group(vectors, {.weight_decay = 0});
  optimizer.enable_ema(0.8);
  ampguard::WarmupCosine schedule(optimizer, {.warmup = (recipe.steps + 4) / 5, .steps = recipe.steps});

  const auto loss = [&](const ampguard::Batch& batch) {
    return ampguard::Loss(torch::cross_entropy_loss(model.forward(batch[0], batch[1]), batch[2]), batch[2].size(0));
  };
  const auto score = [&](const ampguard::Batch& batch) {
    const torch::Tensor logits = model.forward(batch[0], batch[1]);
    return ampguard::Scores({{"loss", torch::cross_entropy_loss(logits, batch[2]).item<double>()},
                             {"accuracy", logits.argmax(1).eq(batch[2]).mean(torch::kFloat).item<double>()}},
                            batch[2].size(0));
  };
  const auto export_if_best = [&](const ampguard::ValidationResult& result) {
    if (result.is_best)
      ampguard::export_weights(model, recipe.out / "model.safetensors", {.weights = optimizer.ema_weights(model)});
  };

  std::filesystem::create_directories(recipe.out);
  const ampguard::Repeatable repeatable;
  std::optional<ampguard::Trainer> trainer;
  const auto pause_if_asked = [&](const ampguard::StepResult& step) {
    if (step.applied() && step.progress().number == recipe.pause_at && recipe.pause_at < recipe.steps) trainer->stop();
  };
  trainer = ampguard::Trainer(model, optimizer, loss,
                              {.precision = recipe.precision,
                               .scheduler = &schedule,
                               .callbacks = {.on_step = pause_if_asked, .on_validation = export_if_best},
                               .log = recipe.out / "log.jsonl"});
  trainer->fit(batches_of(training, recipe.shuffle),
               {.validation = batches_of(ampguard::read_safetensors(recipe.validation), /*shuffle=*/false),
                .max_steps = recipe.steps,
                .validate_every = recipe.validate_every,
                .validate_with = {.function = score, .weights = ampguard::Weights::kEma},
                .monitor = {.patience = 5},
                .save_to = recipe.out / "run.safetensors",
                .save_every = recipe.validate_every,
                .resume = recipe.resume});
  return trainer->best();
}

}  // namespace examples
