// Trains random small models under recompute(), DataParallel, ranks and sharding, with a save and a load at a random
// point. Each has to end with the weights that plain LibTorch gives it in fp64.
#include <torch/torch.h>

#include "ampguard/testing/dice.h"
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

constexpr int64_t kRows = 24;
constexpr int64_t kBatchSize = 6;

struct Traits {
  explicit Traits(Dice& dice)
      : tied(dice.one_in(2)),
        frozen(dice.one_in(2)),
        sparse(dice.one_in(2)),
        in_place(dice.one_in(2)),
        hooked(dice.one_in(2)),
        quantised(dice.one_in(2)),
        second_result_used(dice.one_in(2)),
        recomputed(dice.one_in(2)) {}

  bool tied;
  bool frozen;
  bool sparse;
  bool in_place;
  bool hooked;
  bool quantised;
  bool second_result_used;
  bool recomputed;
};

struct Net : nn::Module {
  Net(const Traits& its_traits, at::Device device, at::ScalarType type = at::kFloat) : traits(its_traits) {
    torch::manual_seed(1);
    table = register_module("table", nn::Embedding(nn::EmbeddingOptions(5, 3).sparse(traits.sparse)));
    block = register_module("block", nn::ModuleList(nn::Linear(3, 3), nn::Linear(3, 1), nn::Linear(1, 1)));
    head = register_module("head", nn::Linear(3, 5));
    to(device, type);
    if (traits.tied) register_parameter("tied", layer(0).weight);
    if (traits.quantised)
      codes = block->register_parameter("codes", torch::tensor({1, 2, 3}, at::kByte).to(device), false);
    passes = block->register_buffer("passes", torch::zeros({}, at::device(device).dtype(at::kLong)));
    layer(0).bias.set_requires_grad(!traits.frozen);
  }

  nn::LinearImpl& layer(size_t index) { return block->at<nn::LinearImpl>(index); }

  // Returns the mean loss. The block's last layer is never used.
  at::Tensor forward(const at::Tensor& tokens) {
    const auto through_block = [this](const Tensors& in) {
      const Gathered weights(*block);
      passes += 1;
      at::Tensor hidden = layer(0).forward(traits.in_place ? in[0].mul_(0.5) : in[0]);
      if (traits.quantised) hidden = hidden * codes.to(hidden.scalar_type());
      return Tensors{hidden.tanh(), layer(1).forward(hidden)};
    };
    const at::Tensor embedded = table(tokens.to(table->weight.device()));
    const Tensors results =
        traits.recomputed ? recompute(*block, through_block, {embedded}) : through_block({embedded});
    const at::Tensor hidden = (traits.tied ? results[0].mm(layer(0).weight) : results[0]) + embedded;
    const Gathered weights(*head);
    const at::Tensor loss = torch::cross_entropy_loss(head(hidden), (tokens.to(hidden.device()) + 1) % 5);
    return traits.second_result_used ? loss + (results[1].square().mean() / 8) : loss;
  }

  void hook() {
    if (traits.hooked) layer(0).weight.register_hook([](const at::Tensor& gradient) { return gradient * 0.5; });
  }

  Traits traits;
  nn::Embedding table = nullptr;
  nn::ModuleList block = nullptr;
  nn::Linear head = nullptr;
  at::Tensor codes;
  at::Tensor passes;
};

Batch tokens_of(const at::Tensor& rows) { return {rows.square().div(3, "floor") % 5}; }

NamedTensors weights_of_a_plain_loop(Traits traits, int64_t accumulate) {
  traits.recomputed = traits.sparse = false;
  Net net(traits, at::kCPU, at::kDouble);
  net.hook();
  NamedTensors weights = net.named_parameters();
  if (traits.tied) weights.erase("tied");
  torch::optim::SGD optimizer(weights.values(), torch::optim::SGDOptions(0.25).momentum(0.5));
  for (const at::Tensor& rows :
       torch::cat(Sampler(kRows, {.batch_size = kBatchSize}).rows_of_epoch(0)).split(kBatchSize * accumulate)) {
    optimizer.zero_grad();
    net.forward(tokens_of(rows)[0]).backward();
    optimizer.step();
  }
  return net.named_parameters();
}

struct Training {
  Training(const Traits& traits, int replicas, bool stock, TrainerOptions options, at::Device device,
           const SharedRanks& ranks, Split split)
      : net(traits, device) {
    net.hook();
    const NamedTensors weights = net.named_parameters();
    if (stock) {
      optimizer = std::make_unique<torch::optim::SGD>(weights.values(), torch::optim::SGDOptions(0.25).momentum(0.5));
    } else {
      optimizer = std::make_unique<SGD>(weights, SGDOptions{.lr = 0.25, .momentum = 0.5});
    }
    const auto factory = [&] {
      const auto copy = std::make_shared<Net>(traits, at::kCPU);
      return Replica{copy, [copy](const Tensors& in) { return Tensors{copy->forward(in[0])}; }};
    };
    if (replicas > 0)
      parallel.emplace(net, factory, devices_in_turn(device, replicas),
                       DataParallelOptions{.outputs = {{.axis = std::nullopt}}});
    const auto loss = [this](const Batch& batch) {
      return Loss(parallel ? parallel->forward(batch)[0].to(net.passes.device()) : net.forward(batch[0]),
                  batch[0].size(0));
    };
    trainer.emplace(net, *optimizer, loss,
                    with_ranks(std::move(options), ranks, split, {net.block.get(), net.head.get()}));
  }

  Net net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<DataParallel> parallel;
  std::optional<Trainer> trainer;
};

void train_a_random_model(int seed, at::Device device, const SharedRanks& ranks, const std::filesystem::path& file) {
  SCOPED_TRACE(c10::str("seed ", seed));
  Dice dice(seed);
  const Traits traits(dice);
  const Split split = ranks ? kAllSplits.at(dice.below(3)) : Split::kNothing;
  const int replicas = split == Split::kModulesToo ? 0 : dice.below(4);
  const bool stock = split == Split::kNothing && dice.one_in(2);
  const int64_t saved_after = dice.below(kRows / kBatchSize);
  TrainerOptions options = {
      .accumulate = 1 + dice.below(3), .scaler = {{.init_scale = 64}}, .retry_overflow = dice.one_in(2)};
  const Batches batches = Sampler(kRows, {.batch_size = kBatchSize, .ranks = ranks}).batches(tokens_of);

  std::optional<Training> training;
  options.callbacks.on_batch = [&](const Batch& /*batch*/, const BatchResult& result) {
    if (result.index != saved_after) return;
    training->trainer->save(file);
    throw std::runtime_error("interrupted");
  };
  training.emplace(traits, replicas, stock, options, device, ranks, split);
  EXPECT_ERROR("interrupted", training->trainer->fit(batches));
  training.emplace(traits, replicas, stock, options, device, ranks, split);
  training->trainer->load(file);
  training->trainer->fit(batches);

  const Gathered whole(training->net);
  EXPECT_TENSORS(training->net.named_parameters(), weights_of_a_plain_loop(traits, options.accumulate),
                 {.absolute = 1e-5});
  EXPECT_EQ(training->net.passes.item<int64_t>(), kRows / kBatchSize);
}

class RandomModels : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RandomModels);

TEST_P(RandomModels, TrainAsOnPlainLibTorch) {
  const Scratch scratch;
  for (int seed = 0; seed < runs_wanted() / 5 && !HasFailure(); ++seed)
    train_a_random_model(seed, device(), nullptr, scratch / "run");
}

TEST_P(RandomModels, TrainSoOnSeveralRanks) {
  const Scratch scratch;
  for (const int count : {2, 3}) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      for (int run = 0; run < runs_wanted() / 20; ++run)
        train_a_random_model((2 * run) + count, ranks->device(), ranks, scratch / "run");
    });
  }
}

}  // namespace
}  // namespace ampguard::testing
