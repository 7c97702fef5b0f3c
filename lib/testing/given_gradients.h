// The tests of optimizers share this model, whose gradients are whatever the test says.
#pragma once

#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {

// The values are irregular multiples of 1/32 within [-2, 2). They are exact in fp16 and bf16, their sums are exact in
// fp32, and no version of LibTorch changes them.
inline at::Tensor exact_values(at::IntArrayRef shape, int64_t seed) {
  constexpr int64_t kPrime = 65521;
  const at::Tensor square = (torch::arange(c10::multiply_integers(shape)) + 1000 + seed * 7919).square() % kPrime;
  return (square * (square + seed) % kPrime % 128 - 64).view(shape).to(at::kFloat) / 32;
}

using Shapes = std::vector<std::vector<int64_t>>;

// The parameters are "0.weight", "1.weight" and so on. A batch holds a gradient for each, and then its count.
struct GivenGradients : torch::nn::Module {
  GivenGradients(const Shapes& of_shapes, at::Device device, at::ScalarType type) : shapes(of_shapes) {
    for (const auto& shape : shapes) {
      const auto index = static_cast<int64_t>(parts.size());
      parts.push_back(register_module(std::to_string(index), std::make_shared<torch::nn::Module>()).get());
      weights.push_back(parts.back()->register_parameter("weight", exact_values(shape, 900 + index).to(device, type)));
    }
  }

  // The result has the parameters from `first` up to `end`.
  NamedTensors some(size_t first, size_t end) const {
    NamedTensors chosen;
    for (size_t index = first; index < end; ++index) chosen.insert(c10::str(index, ".weight"), weights[index]);
    return chosen;
  }

  Batch batch(int64_t seed, int64_t count = 1) const {
    Batch result;
    for (const auto& shape : shapes) result.push_back(exact_values(shape, (seed * 10) + std::ssize(result)));
    result.push_back(torch::tensor(count));
    return result;
  }

  Loss loss(const Batch& given) const {
    Tensors terms;
    for (size_t index = 0; index < parts.size(); ++index) {
      const Gathered whole(*parts[index]);
      terms.push_back((weights[index].to(at::kFloat) * given[index].to(weights[index].device())).sum());
    }
    return {torch::stack(terms).sum(), given.back().item<int64_t>()};
  }
  LossFunction loss_function() const {
    return [this](const Batch& given) { return loss(given); };
  }

  void set_gradients(int64_t seed, double factor = 1) const {
    const Batch given = batch(seed);
    for (size_t index = 0; index < weights.size(); ++index)
      weights[index].mutable_grad() = (given[index] * factor).to(weights[index].options());
  }

  // Each step has its number as the seed of its gradients.
  void take_steps(Optimizer& optimizer, int64_t first, int64_t end, double factor = 1) const {
    for (int64_t step = first; step < end; ++step) {
      set_gradients(step, factor);
      optimizer.step();
    }
  }

  // Only a gradient that backward has written can be seen to be spent.
  void backward(int64_t seed) {
    zero_grad();
    loss(batch(seed)).mean.backward();
  }

  void use_channels_last() const {
    for (const at::Tensor& weight : weights) {
      if (weight.dim() == 4) weight.set_data(weight.detach().contiguous(at::MemoryFormat::ChannelsLast));
    }
  }

  NamedTensors whole() const {
    const Gathered all(*this);
    return state_of(*this);
  }

  Shapes shapes;
  std::vector<torch::nn::Module*> parts;
  Tensors weights;
};

// The result has the entries of the state whose keys end in `ending`, such as "moment".
inline NamedTensors entries_of(const Optimizer& optimizer, const std::string& ending) {
  NamedTensors chosen;
  for (const auto& item : optimizer.state_dict()) {
    if (item.key().ends_with(ending)) chosen.insert(item.key(), item.value());
  }
  EXPECT_FALSE(chosen.is_empty()) << "no key ends in " << ending;
  return chosen;
}

// Starting ranks takes long, so only one back end tries a second count.
inline std::vector<int> rank_counts(BackendName backend) {
  return backend == BackendName::kCpu ? std::vector{2, 3} : std::vector{2};
}

using MakeOptimizer = std::function<std::shared_ptr<Optimizer>(GivenGradients&)>;

struct RankJob {
  Shapes shapes;
  MakeOptimizer make_optimizer;
  bool channels_last = false;
};

// With no split, the run is that of one process, which accumulates the batches of all ranks.
struct RankRun {
  RankRun(const RankJob& job, const SharedRanks& ranks, std::optional<Split> split)
      : model(job.shapes, ranks->device(), at::kBFloat16) {
    if (job.channels_last) model.use_channels_last();
    optimizer = job.make_optimizer(model);
    optimizer->enable_ema(0.5);
    trainer.emplace(model, *optimizer, model.loss_function(),
                    split ? with_ranks({}, ranks, *split, model.parts) : TrainerOptions{.accumulate = ranks->size()});
  }
  // The counts of 2 or 3 ranks add up to a power of two, so that the mean gradients are exact.
  void train(int64_t step, int64_t rank) { trainer->train_batch(model.batch((step * 3) + rank, rank == 2 ? 2 : 1)); }

  GivenGradients model;
  std::shared_ptr<Optimizer> optimizer;
  std::optional<Trainer> trainer;
};

// Each split has to give the bits of one process, also across a checkpoint that the next split loads.
inline void expect_the_bits_of_one_process(const SharedRanks& ranks, const RankJob& job,
                                           const std::filesystem::path& file) {
  RankRun alone(job, ranks, std::nullopt);
  for (int64_t step = 0; step < 3; ++step) {
    for (int64_t rank = 0; rank < ranks->size(); ++rank) alone.train(step, rank);
  }
  EXPECT_EQ(alone.trainer->applied_steps(), 3);
  for (size_t index = 0; index < kAllSplits.size(); ++index) {
    SCOPED_TRACE(c10::str("split ", index));
    RankRun run(job, ranks, kAllSplits.at(index));
    for (const int64_t step : {0, 1}) run.train(step, ranks->rank());
    const std::filesystem::path path = file.string() + std::to_string(index);
    run.trainer->save(path);
    RankRun resumed(job, ranks, kAllSplits.at((index + 1) % kAllSplits.size()));
    resumed.trainer->load(path);
    for (RankRun* each : {&run, &resumed}) {
      SCOPED_TRACE(each == &run ? "unbroken" : "resumed under the next split");
      each->train(2, ranks->rank());
      EXPECT_TENSORS(each->optimizer->state_dict(), alone.optimizer->state_dict());
      EXPECT_TENSORS(each->model.whole(), alone.model.whole());
    }
  }
}

}  // namespace ampguard::testing
