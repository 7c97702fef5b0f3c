// Tests that each row is used once, whatever the source and wherever the run is broken off, and no random number twice.
#include <torch/torch.h>

#include <thread>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/tensor_memory.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;

// `seen` gets the first number of each batch that is trained on.
struct Reader : Slope {
  Reader(at::Device device, std::vector<int64_t>& seen, const TrainerOptions& options = {})
      : Slope(device),
        trainer(
            *this, optimizer,
            [this, &seen](const Batch& batch) {
              seen.push_back(batch[0].flatten()[0].item<int64_t>());
              return weight.sum() + torch::rand({}).item<double>();
            },
            options) {}
  Trainer trainer;
};

struct Counter : Stateful {
  NamedTensors state_dict() const override { return {{"next", torch::tensor(next)}}; }
  void load_state_dict(const NamedTensors& state) override { next = state["next"].item<int64_t>(); }
  void operator()(const Batches::Visitor& visit) {
    for (;;) visit({torch::tensor({next++})});
  }
  int64_t next = 0;
};

size_t distinct_among(const std::vector<double>& values) { return std::set(values.begin(), values.end()).size(); }

class Sources : public LibraryTest {
 protected:
  Scratch scratch;
  std::filesystem::path file = scratch / "run";
  std::vector<int64_t> seen;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Sources);

TEST_P(Sources, AStreamWithAStateGoesOnFromItsPlace) {
  for (const int64_t steps : {2, 5}) {
    Counter stream;
    Reader job(device(), seen);
    const Batches data = Batches::stateful(stream, std::ref(stream));
    job.trainer.fit(data, {.max_steps = steps, .save_to = file, .resume = true});
    job.trainer.fit(data, {.max_steps = steps + 1, .save_to = file});
    EXPECT_EQ(stream.next, steps + 1);
  }
  EXPECT_THAT(seen, ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST_P(Sources, OneThatCannotBeBroughtBackIsRefusedUntilTheEpochIsRestarted) {
  Counter stream;
  Reader job(device(), seen);
  const Batches data{std::ref(stream)};
  job.trainer.fit(data, {.max_steps = 2, .save_to = file});
  EXPECT_ERROR("needs Batches::stateful()", job.trainer.fit(data, {.max_steps = 4}));
  job.trainer.load(file);
  EXPECT_ERROR("needs Batches::stateful()", job.trainer.fit(data, {.max_steps = 4}));
  stream.next = 7;
  job.trainer.restart_epoch();
  job.trainer.fit(data, {.max_steps = 4});
  EXPECT_THAT(seen, ElementsAre(0, 1, 7, 8));
}

TEST_P(Sources, ABatchOfACallbacksOwnTakesNoOtherBatchsPlace) {
  std::optional<Reader> job;
  const auto extra = [&](const auto&... /*event*/) {
    if (seen.back() == 2) job->trainer.train_batch({torch::tensor({9})});
  };
  const std::vector<Batch> data = {{torch::tensor({1})}, {torch::tensor({2})}};
  job.emplace(device(), seen, TrainerOptions{.callbacks = {.on_epoch = extra}}).trainer.fit(data, {.epochs = 2});
  EXPECT_THAT(std::exchange(seen, {}), ElementsAre(1, 2, 9, 1, 2, 9));
  const std::vector<Batch> longer = {{torch::tensor({2})}, {torch::tensor({3})}, {torch::tensor({4})}};
  job.emplace(device(), seen, TrainerOptions{.callbacks = {.on_step = extra}}).trainer.fit(longer, {.max_steps = 3});
  job->trainer.fit(longer);
  EXPECT_THAT(seen, ElementsAre(2, 9, 3, 4));
}

// The emulator would only make this slow.
class LongSource : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated, BackendName::kCuda};
};
AMPGUARD_RUN_ON_EACH_BACKEND(LongSource);

// Each shard is shuffled when it is opened, and each batch draws its augmentation.
TEST_P(LongSource, GoesOnAfterMoreDrawsThanStatesAreKeptFor) {
  const Scratch scratch;
  const Batches data([](const Batches::Visitor& visit) {
    for (int64_t shard = 0; shard < 12; ++shard) {
      for (const at::Tensor& row : (torch::randperm(100) + (100 * shard)).split(1))
        visit({row, torch::rand({1}), torch::rand({1}, device())});
    }
  });
  const auto rows_until = [&](const std::vector<int64_t>& pauses) {
    std::vector<int64_t> seen;
    std::filesystem::remove(scratch / "run");
    for (const int64_t steps : pauses) {
      torch::manual_seed(1);
      Reader(device(), seen).trainer.fit(data, {.max_steps = steps, .save_to = scratch / "run", .resume = true});
    }
    return seen;
  };
  const std::vector<int64_t> resumed = rows_until({1024, 1025, 1150, 1200});
  EXPECT_EQ(resumed, rows_until({1200}));
  EXPECT_EQ(std::set(resumed.begin(), resumed.end()).size(), 1200);
}

TEST(SamplerByHand, GivesTheNextEpochEachTimeAndHoldsOnlyItsPermutation) {
  const Scratch scratch;
  const auto order_of = [](const Sampler& sampler) {
    Tensors rows;
    sampler.batches([](const at::Tensor& some) { return Batch{some}; }).for_each([&](const Batch& batch) {
      rows.push_back(batch[0]);
    });
    return torch::cat(rows);
  };
  Sampler sampler(64, {.batch_size = 5});
  for (const int64_t epoch : {0, 1}) EXPECT_TENSORS(order_of(sampler), torch::cat(sampler.rows_of_epoch(epoch)));
  Checkpoint().add("sampler", sampler).save(scratch / "run");
  Sampler resumed(64, {.batch_size = 5});
  Checkpoint().add("sampler", resumed).load(scratch / "run");
  EXPECT_TENSORS(order_of(resumed), torch::cat(sampler.rows_of_epoch(2)));

  constexpr int64_t kRows = 1 << 20;
  for (const bool shuffle : {false, true}) {
    const TensorMemory memory;
    const auto first_only = [&](const at::Tensor& rows) -> Batch {
      // Each view of the permutation would count as a use of its memory.
      EXPECT_LE(rows.storage().use_count(), 3);
      throw std::runtime_error("enough");
    };
    EXPECT_ERROR("enough",
                 Sampler(kRows, {.shuffle = shuffle}).batches(first_only).for_each([](const Batch& /*batch*/) {}));
    EXPECT_LE(memory.take_peak(), (shuffle ? 8 * kRows : 0) + 8);
  }
}

// The other thread stands for a loader's worker, which may draw at any moment. `own` says whether this one draws too.
TEST_P(Sources, AnotherThreadNeverGetsTheSameNumbersTwice) {
  for (const bool own : {false, true}) {
    std::vector<double> draws;
    Slope model(device());
    int calls = 0;
    const auto loss = [&](const Batch& batch) {
      std::thread([&] { draws.push_back(torch::rand({}, at::kDouble).item<double>()); }).join();
      if (own) torch::rand({});
      TORCH_CHECK(++calls != 2, "once");
      return (model.weight.to(at::kHalf).to(at::kFloat) * batch[0].item<double>()).sum();
    };
    Trainer trainer(model, model.optimizer, loss,
                    {.precision = at::kHalf, .on_bad_batch = BadBatchPolicy::kSilent, .retry_overflow = true});
    const Batch good = Slope::batches(1)[0];
    trainer.train_batch({torch::full({1}, NAN)});
    EXPECT_ERROR("once", trainer.train_batch(good));
    trainer.validate(Slope::batches(2));
    trainer.diagnoser().gradient_flow(good);
    EXPECT_TRUE(trainer.train_batch(good).step->applied());
    EXPECT_GE(draws.size(), 7);
    EXPECT_EQ(distinct_among(draws), draws.size());
  }
}

struct Augmented : torch::data::Dataset<Augmented> {
  torch::data::Example<> get(size_t index) override {
    return {torch::tensor(static_cast<int64_t>(index)), torch::rand({}, at::kDouble)};
  }
  std::optional<size_t> size() const override { return 40; }
};

TEST(LoaderWithWorkers, KeepsItsAugmentationsApartAndResumes) {
  const auto loader = torch::data::make_data_loader(Augmented(), torch::data::DataLoaderOptions(1).workers(2));
  std::vector<double> rows;
  std::vector<double> noise;
  Slope model(at::kCPU);
  const auto note = [&](const Batch& batch, const BatchResult& /*result*/) {
    rows.push_back(batch[0].item<double>());
    noise.push_back(batch[1].item<double>());
  };
  const auto loss = [&](const Batch& batch) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return model.weight.sum() * (batch[0].item<int64_t>() % 2 == 0 ? NAN : 1);
  };
  Trainer trainer(model, model.optimizer, loss,
                  {.on_bad_batch = BadBatchPolicy::kSilent, .callbacks = {.on_batch = note}});
  FitOptions plan{.validation = Slope::batches(2), .max_steps = 10, .validate_every = 1};
  trainer.fit(*loader, plan);
  EXPECT_EQ(distinct_among(noise), noise.size());
  plan.max_steps.reset();
  trainer.fit(*loader, plan);
  EXPECT_EQ(rows.size(), 40);
  EXPECT_EQ(distinct_among(rows), 40);
}

// The source gives two batches from its place, and on_epoch moves that on to the next shard.
TEST_P(Sources, APlaceThatACallbackMovesIsSavedAndTheRefreshGetsAWholeEpoch) {
  for (const int64_t steps : {2, 5}) {
    Counter stream;
    Slope model(device());
    torch::nn::BatchNorm1d norm = model.register_module("norm", torch::nn::BatchNorm1d(1));
    model.to(device());
    const auto loss = [&](const Batch& batch) {
      if (at::GradMode::is_enabled()) seen.push_back(batch[0][0].item<int64_t>());
      return model.weight.sum() + norm(batch[0].to(device())).sum();
    };
    const Batches data = Batches::stateful(stream, [&](const Batches::Visitor& visit) {
      while (stream.next % 10 < 2) visit({torch::full({2, 1}, static_cast<double>(stream.next++))});
    });
    Trainer(model, model.optimizer, loss,
            {.swa = SwaOptions{}, .callbacks = {.on_epoch = [&](const EpochResult& /*epoch*/) { stream.next += 8; }}})
        .fit(data, {.max_steps = steps, .save_to = file, .resume = true});
    EXPECT_EQ(norm->running_mean.item<double>(), steps == 2 ? 0.5 : 20.5);
  }
  EXPECT_THAT(seen, ElementsAre(0, 1, 10, 11, 20));
}

TEST_P(Sources, OneThatAugmentsAnewGoesOnIfItSaysSo) {
  int64_t noise = 0;
  const Batches data([&](const Batches::Visitor& visit) {
    for (int64_t row = 0; row < 3; ++row) visit({torch::tensor({row}), torch::tensor({noise++})});
  });
  Reader job(device(), seen);
  job.trainer.fit(data, {.max_steps = 1});
  EXPECT_ERROR("with_unrepeatable_values()", job.trainer.fit(data));
  job.trainer.fit(data.with_unrepeatable_values());
  EXPECT_THAT(seen, ElementsAre(0, 1, 2));
}

TEST(SamplerByHand, GoesOnInsideAnEpoch) {
  const Scratch scratch;
  Tensors seen;
  for (const bool resumes : {false, true}) {
    Sampler sampler(8, {.batch_size = 2});
    const Checkpoint checkpoint = Checkpoint().add("sampler", sampler);
    if (resumes) checkpoint.load(scratch / "run");
    error_from([&] {
      sampler.batches([](const at::Tensor& rows) { return Batch{rows}; }).for_each([&](const Batch& batch) {
        seen.push_back(batch[0]);
        checkpoint.save(scratch / "run");
        TORCH_CHECK(resumes, "killed");
      });
    });
  }
  EXPECT_TENSORS(torch::cat(seen), torch::cat(Sampler(8, {.batch_size = 2}).rows_of_epoch(0)));
}

}  // namespace
}  // namespace ampguard::testing
