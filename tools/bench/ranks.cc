// Usage: mpiexec -n 2 ranks
// Times a step on the CPUs of several ranks against its two parts: the same step in one process, and MPI's all-reduce
// of its gradients. docs/library/performance.md has the method.
#include <ATen/Parallel.h>
#include <mpi.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>

#include "ampguard/ampguard.h"

namespace ampguard::bench {
namespace {

constexpr int kRankRounds = 31;
constexpr int kRankWarmUps = 3;
constexpr int kLayers = 8;

struct Stack : torch::nn::Module {
  Stack(int64_t width, TrainerOptions options, bool wrapped) {
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.emplace_back(register_module(std::to_string(layer), torch::nn::Linear(width, width)));
      if (wrapped) options.wrapped.push_back(layers.back().get());
    }
    optimizer.emplace(named_parameters(), AdamWOptions{.lr = 1e-5, .max_grad_norm = 1.0});
    trainer.emplace(*this, *optimizer, [this](const Batch& batch) { return loss(batch[0]); }, options);
  }

  Loss loss(at::Tensor x) {
    for (torch::nn::Linear& layer : layers) {
      const Gathered weights(*layer);
      x = x + layer(x).tanh();
    }
    return {x.square().mean(), x.size(0)};
  }

  std::vector<torch::nn::Linear> layers;
  std::optional<AdamW> optimizer;
  std::optional<Trainer> trainer;
};

// The time runs until the slowest rank is done.
double seconds_on_all(const std::function<void()>& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  work();
  MPI_Barrier(MPI_COMM_WORLD);
  return Seconds(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void compare(const std::shared_ptr<Ranks>& ranks, int64_t width, int64_t rows) {
  Stack local(width, {}, /*wrapped=*/false);
  Stack parallel(width, {.ranks = ranks}, /*wrapped=*/false);
  Stack sharded(width, {.ranks = ranks, .sharded = true}, /*wrapped=*/false);
  Stack wrapped(width, {.ranks = ranks, .sharded = true}, /*wrapped=*/true);
  const Batch batch = {torch::randn({rows, width})};
  std::vector<float> gradients(kLayers * width * (width + 1));
  const auto step_of = [&](Stack& stack) {
    return [&] { TORCH_CHECK(stack.trainer->train_batch(batch).step->applied(), "a step was skipped"); };
  };
  const auto all_reduce = [&] {
    MPI_Allreduce(MPI_IN_PLACE, gradients.data(), static_cast<int>(gradients.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  std::vector<std::pair<std::string, std::function<void()>>> contenders = {{"local", step_of(local)},
                                                                           {"all-reduce", all_reduce},
                                                                           {"data-parallel", step_of(parallel)},
                                                                           {"sharded", step_of(sharded)},
                                                                           {"wrapped", step_of(wrapped)}};
  std::map<std::string, std::vector<double>> shares;
  for (int round = -kRankWarmUps; round < kRankRounds; ++round) {
    std::ranges::rotate(contenders, contenders.begin() + 1);
    std::map<std::string, double> seconds;
    for (const auto& [name, work] : contenders) seconds[name] = seconds_on_all(work);
    for (const auto& [name, taken] : seconds) {
      if (round >= 0) shares[name].push_back(taken / (seconds["local"] + seconds["all-reduce"]));
    }
  }
  if (ranks->rank() > 0) return;
  std::cout << gradients.size() << " parameters, " << rows << " rows a rank:" << std::fixed << std::setprecision(2);
  for (const auto& [name, values] : shares) std::cout << "  " << name << ' ' << median(values);
  std::cout << '\n' << std::flush;
}

}  // namespace
}  // namespace ampguard::bench

int main() {
  at::set_num_threads(1);
  const std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks();
  if (ranks->rank() == 0) std::cout << "On " << ranks->size() << " ranks, as shares of local + all-reduce\n";
  for (const auto& [width, rows] : {std::pair(1024, 256), std::pair(1024, 16), std::pair(256, 64)}) {
    ampguard::bench::compare(ranks, width, rows);
  }
}
