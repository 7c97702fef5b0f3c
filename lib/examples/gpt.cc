// This program trains a small GPT on the bytes of a text file, alone or under mpiexec, with Muon and AdamW in compact
// state. SIGTERM or SIGINT saves the run and ends it, and the same command then goes on exactly where it was.
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <csignal>

#include "lib/examples/flags.h"
#include "lib/examples/text.h"

namespace {

namespace nn = torch::nn;
using examples::Text;

constexpr int64_t kHeads = 4;

struct Block : nn::Module {
  explicit Block(int64_t width)
      : attention_norm(register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        query_key_value(register_module("query_key_value", nn::Linear(width, 3 * width))),
        projection(register_module("projection", nn::Linear(width, width))),
        mlp_norm(register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        up(register_module("up", nn::Linear(width, 4 * width))),
        down(register_module("down", nn::Linear(4 * width, width))) {}

  torch::Tensor forward(torch::Tensor states) {
    const std::vector<torch::Tensor> parts =
        query_key_value(attention_norm(states)).unflatten(2, {3, kHeads, -1}).transpose(1, 3).unbind(2);
    const torch::Tensor attended =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, /*dropout_p=*/0, /*is_causal=*/true);
    states = states + projection(attended.transpose(1, 2).flatten(2));
    return states + down(torch::gelu(up(mlp_norm(states))));
  }

  nn::LayerNorm attention_norm;
  nn::Linear query_key_value;
  nn::Linear projection;
  nn::LayerNorm mlp_norm;
  nn::Linear up;
  nn::Linear down;
};

struct Gpt : nn::Module {
  Gpt(int64_t width, int64_t layers)
      : embedding(register_module("embedding", nn::Embedding(Text::kBytes, width))),
        positions(register_module("positions", nn::Embedding(Text::kContext, width))),
        norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})))) {
    TORCH_CHECK(width > 0 && width % kHeads == 0, "--width must be a positive multiple of ", kHeads, ", but is ",
                width);
    TORCH_CHECK(layers > 0, "--layers must be at least 1, but is ", layers);
    for (int64_t layer = 0; layer < layers; ++layer)
      blocks.push_back(register_module(c10::str("block", layer), std::make_shared<Block>(width)));
    for (const nn::Embedding& table : {embedding, positions}) nn::init::normal_(table->weight, 0, 0.02);
  }

  // The head is tied to the embedding.
  ampguard::Loss loss(const ampguard::Batch& batch) {
    const torch::Tensor bytes = batch[0].to(embedding->weight.device(), torch::kLong);
    torch::Tensor states = embedding(bytes.slice(1, 0, -1)) + positions->weight;
    for (const std::shared_ptr<Block>& block : blocks) states = block->forward(states);
    const torch::Tensor scores = torch::linear(norm(states), embedding->weight);
    const torch::Tensor next = bytes.slice(1, 1).flatten();
    return {torch::nll_loss(scores.flatten(0, 1).log_softmax(1), next), next.numel()};
  }

  nn::Embedding embedding;
  nn::Embedding positions;
  nn::LayerNorm norm;
  std::vector<std::shared_ptr<Block>> blocks;
};

struct Flags {
  std::filesystem::path text;
  std::string checkpoint = "gpt.safetensors";
  std::string log;
  int64_t steps = 2000;
  int64_t save_every = 500;
  int64_t batch_size = 8;
  int64_t width = 64;
  int64_t layers = 2;
  uint64_t seed = 1;
  std::string optimizer = "muon";
  double lr = 3e-3;
  torch::ScalarType precision = torch::kBFloat16;
  bool no_compact = false;
  torch::Device device = torch::kCPU;
};

ampguard::CombinedOptimizer optimizer_for(Gpt& model, const Flags& flags) {
  const bool compact = flags.precision == torch::kBFloat16 && !flags.no_compact;
  const auto adamw = [&](const ampguard::NamedTensors& parameters) {
    return ampguard::AdamW(ampguard::group_parameters(parameters),
                           {.lr = flags.lr, .weight_decay = 0.1, .compact = compact});
  };
  if (flags.optimizer == "adamw") return ampguard::combine(adamw(model.named_parameters()));
  const auto [matrices, rest] = ampguard::split_for_muon(model);
  return ampguard::combine(
      ampguard::Muon(matrices,
                     {.lr = flags.lr, .adjust_lr_fn = ampguard::AdjustLr::kMatchRmsAdamW, .compact = compact}),
      adamw(rest));
}

void train(const Flags& flags) {
  const ampguard::Repeatable repeatable;
  const std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks({.device = flags.device});
  Text text(flags.text);
  torch::manual_seed(flags.seed);
  Gpt model(flags.width, flags.layers);
  model.to(ranks->device());
  ampguard::CombinedOptimizer optimizer = optimizer_for(model, flags);
  ampguard::cast_weights(model, flags.precision);
  ampguard::WarmupCosine schedule(optimizer, {.warmup = flags.steps / 20, .steps = flags.steps, .end_factor = 0.1});

  ampguard::Trainer trainer(model, optimizer, [&](const ampguard::Batch& batch) { return model.loss(batch); },
                            {.precision = flags.precision,
                             .scheduler = &schedule,
                             .log = flags.log,
                             .ranks = ranks,
                             .max_grad_norm = 1.0,
                             .also_saved = ampguard::Checkpoint().add("text", text)});
  trainer.fit(text.training(ranks, flags.batch_size, flags.seed), {.validation = text.validation(ranks),
                                                                   .max_steps = flags.steps,
                                                                   .validate_every = flags.save_every,
                                                                   .save_to = flags.checkpoint,
                                                                   .save_every = flags.save_every,
                                                                   .resume = true,
                                                                   .keep_last = 2,
                                                                   .stop_on_signals = {SIGTERM, SIGINT}});

  const std::string outcome =
      trainer.was_stopped()
          ? c10::str("stopped after step ", trainer.applied_steps(), "; the same command goes on from there")
          : c10::str("validation loss ", trainer.validate(text.validation(ranks)).metrics.at("loss"));
  if (ranks->rank() == 0) std::cout << outcome << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Trains a small GPT on the bytes of a text file, alone or under mpiexec.", "gpt");
  app.add_option("TEXT_FILE", flags.text, "Any file, in any encoding")->required();
  app.add_option("--checkpoint", flags.checkpoint, "Save to this file, and go on from it if it is there")
      ->capture_default_str();
  app.add_option("--log", flags.log, "Append JSON Lines to this file");
  examples::add_count(app, "--steps", flags.steps, "Take this many steps in all");
  examples::add_count(app, "--save-every", flags.save_every, "Validate and save after this many steps");
  examples::add_count(app, "--batch-size", flags.batch_size, "Put this many passages into a batch, over all ranks");
  examples::add_count(app, "--width", flags.width, "Give the model this width");
  examples::add_count(app, "--layers", flags.layers, "Give the model this many blocks");
  examples::add_count(app, "--seed", flags.seed, "Draw the first weights and the order of the passages from this seed");
  app.add_option("--optimizer", flags.optimizer, "Give the blocks' matrices to this optimizer, and the rest to AdamW")
      ->check(CLI::IsMember({"muon", "adamw"}))
      ->capture_default_str();
  app.add_option("--lr", flags.lr, "Warm up to this learning rate")->capture_default_str();
  examples::add_precision(app, flags.precision, "Keep the weights, and compute, in fp32, fp16 or bf16");
  app.add_flag("--no-compact", flags.no_compact, "Keep fp32 state for bf16 weights, as the other precisions do");
  examples::add_device(app, flags.device);
  return examples::run(app, argc, argv, [&] { train(flags); });
}
