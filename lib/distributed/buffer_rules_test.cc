#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;

// Each buffer is named for its rule, starts at 5, and takes in the first number of each batch.
struct Tracker : torch::nn::Module {
  explicit Tracker(at::Device device) : weight(register_parameter("weight", torch::ones({1}))) {
    for (const char* name : {"mean", "sum", "min", "max", "first", "local", "agreed"})
      register_buffer(name, torch::full({1}, 5.0));
    register_buffer("counter", torch::full({1}, 5));
    to(device);
  }
  at::Tensor forward(const at::Tensor& rows) {
    const NamedTensors own = named_buffers();
    const at::Tensor value = rows[0].to(weight.device());
    for (const char* name : {"mean", "first"}) own[name].fill_(value);
    for (const char* name : {"sum", "local"}) own[name].add_(value);
    own["min"].clamp_max_(value);
    own["max"].set_data(own["max"].maximum(value));
    own["agreed"].add_(1);
    own["counter"].add_(rows.size(0));
    return rows.to(weight.device()) * weight;
  }
  std::vector<double> values() const {
    std::vector<double> all;
    for (const at::Tensor& buffer : buffers()) all.push_back(buffer.item<double>());
    return all;
  }

  at::Tensor weight;
};

const BufferRules kRules = {{"mean", BufferRule::kMean},  {"sum", BufferRule::kSum},     {"min", BufferRule::kMin},
                            {"max", BufferRule::kMax},    {"first", BufferRule::kFirst}, {"local", BufferRule::kLocal},
                            {"counter", BufferRule::kSum}};

BufferRules without_max() {
  BufferRules rules = kRules;
  rules.erase("max");
  return rules;
}

class BuffersWithRules : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(BuffersWithRules);

TEST_P(BuffersWithRules, AreMergedBetweenReplicas) {
  Tracker model(device());
  std::vector<std::shared_ptr<Tracker>> replicas;
  const auto factory = [&] {
    const auto replica = replicas.emplace_back(std::make_shared<Tracker>(at::kCPU));
    return Replica{replica, [replica](const Tensors& in) { return Tensors{replica->forward(in[0])}; }};
  };
  DataParallel parallel(model, factory, devices_in_turn(device(), 2), {.buffers = kRules});
  for (int pass = 0; pass < 2; ++pass) parallel.forward({torch::tensor({10.0, 0.0, 2.0, 0.0}, device())});
  EXPECT_THAT(model.values(), ElementsAre(6, 5 + 24, 2, 10, 10, 5 + 20, 7, 5 + 8));
  EXPECT_EQ(replicas[1]->named_buffers()["local"].item<double>(), 5 + 4);

  const std::vector<double> before = model.values();
  EXPECT_ERROR("'max' differs between the replicas and has no rule",
               DataParallel(model, factory, devices_in_turn(device(), 2), {.buffers = without_max()})
                   .forward({torch::tensor({20.0, 30.0}, device())}));
  EXPECT_EQ(model.values(), before);

  EXPECT_ERROR("rule for 'ax', but the model has no such buffer",
               DataParallel(model, factory, {device()}, {.buffers = {{"ax", BufferRule::kMax}}}));
  EXPECT_ERROR("has no mean", DataParallel(model, factory, {device()}, {.buffers = {{"counter", BufferRule::kMean}}}));
}

// Rank 0's batch is left out, so it counts for nothing. The others have 1 and 3 rows.
TEST_P(BuffersWithRules, AreMergedBetweenRanksAndLocalOnesAreSaved) {
  on_ranks(3, device(), [&](const SharedRanks& ranks) {
    const int rank = ranks->rank();
    const Batch mine = std::array<Batch, 3>{Batch{torch::full({2}, NAN)}, Batch{torch::full({1}, 10.0)},
                                            Batch{torch::full({3}, 2.0)}}[rank];
    for (const bool resumes : {false, true}) {
      Tracker model(ranks->device());
      model.named_buffers()["local"].fill_(rank);
      SGD optimizer(model.parameters());
      Trainer trainer(model, optimizer,
                      [&](const Batch& batch) { return Loss(model.forward(batch[0]).mean(), batch[0].size(0)); },
                      {.on_bad_batch = BadBatchPolicy::kSilent, .ranks = ranks, .buffers = kRules});
      if (resumes) trainer.load(scratch / "run");
      for (int step = 0; step < 2; ++step) trainer.train_batch(mine);
      trainer.save(scratch / "run");
      const int steps = resumes ? 4 : 2;
      EXPECT_THAT(model.values(), ElementsAre(4, 5 + (12 * steps), 2, 10, 10,
                                              rank + (steps * std::array{0, 10, 2}[rank]), 5 + steps, 5 + (4 * steps)));
    }

    Tracker model(ranks->device());
    SGD optimizer(model.parameters());
    Trainer trainer(model, optimizer, [&](const Batch& batch) { return model.forward(batch[0]).mean(); },
                    {.ranks = ranks, .buffers = without_max()});
    EXPECT_ERROR("'max' differs between the ranks and has no rule",
                 trainer.train_batch({torch::full({1}, 10.0 + rank)}));
    EXPECT_EQ(std::pair(model.weight.item<double>(), model.values()[3]), std::pair(1.0, 5.0));
  });
}

}  // namespace
}  // namespace ampguard::testing
