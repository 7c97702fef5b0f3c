// The tests of training on several ranks share these models and helpers.
#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <array>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/on_ranks.h"

namespace ampguard::testing {

using SharedRanks = std::shared_ptr<Ranks>;

enum class Split { kNothing, kState, kModulesToo };
inline constexpr std::array kAllSplits = {Split::kNothing, Split::kState, Split::kModulesToo};

inline TrainerOptions with_ranks(TrainerOptions options, const SharedRanks& ranks, Split split,
                                 const std::vector<torch::nn::Module*>& wrappable) {
  options.ranks = ranks;
  options.sharded = split != Split::kNothing;
  if (split == Split::kModulesToo) options.wrapped = wrappable;
  options.on_bad_batch = BadBatchPolicy::kSilent;
  return options;
}

inline void expect_same_on_all(Ranks& ranks, const NamedTensors& tensors) {
  for (const auto& item : tensors) {
    const at::Tensor first = item->detach().to(ranks.device()).clone(at::MemoryFormat::Contiguous);
    ranks.collectives().broadcast(first, 0).wait();
    EXPECT_EQ(difference(*item, first), "") << item.key() << " differs from rank 0's";
  }
}

// No size divides evenly by 2, 3 and 4, and `rare` takes part only for rows that begin with token 0.
struct Tagger : torch::nn::Module {
  explicit Tagger(at::Device device, uint64_t seed = 6) {
    at::manual_seed(seed);
    embedding = register_module("embedding", torch::nn::Embedding(7, 5));
    lstm = register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(5, 5).num_layers(2).batch_first(true)));
    rare = register_module("rare", torch::nn::Linear(5, 1));
    head = register_module("head", torch::nn::Linear(5, 1));
    never = register_module("never", torch::nn::Linear(1, 1));
    to(device);
  }

  // Each row has 4 tokens.
  static at::Tensor rows(int64_t count) { return at::randint(7, {count, 4}, at::kLong); }

  Loss loss(const Batch& batch) {
    const at::Tensor tokens = batch[0].to(embedding->weight.device());
    const auto through = [](auto& module, const at::Tensor& input) {
      const Gathered weights(*module);
      return module(input);
    };
    const at::Tensor states = std::get<0>(through(lstm, embedding(tokens))).select(1, -1);
    at::Tensor guess = through(head, states).squeeze(1);
    const at::Tensor special = tokens.select(1, 0).eq(0);
    if (special.any().item<bool>()) guess = guess + through(rare, states).squeeze(1) * special;
    return {(guess.to(at::kFloat) - tokens.select(1, 1) / 4).square().mean(), tokens.size(0)};
  }

  LossFunction loss_function() {
    return [this](const Batch& batch) { return loss(batch); };
  }
  std::vector<torch::nn::Module*> wrappable() { return {lstm.get(), rare.get(), head.get(), never.get()}; }
  NamedTensors whole() const {
    const Gathered weights(*this);
    return state_of(*this);
  }

  torch::nn::Embedding embedding = nullptr;
  torch::nn::LSTM lstm = nullptr;
  torch::nn::Linear rare = nullptr;
  torch::nn::Linear head = nullptr;
  torch::nn::Linear never = nullptr;
};

inline Batches sampled(const at::Tensor& rows, int64_t batch_size, const SharedRanks& ranks) {
  return Sampler(rows.size(0), {.batch_size = batch_size, .ranks = ranks}).batches([rows](const at::Tensor& chosen) {
    return Batch{rows.index_select(0, chosen)};
  });
}

}  // namespace ampguard::testing
