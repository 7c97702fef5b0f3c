// Tests how much memory a save and a load need besides the state itself, and how they treat a file that they do not
// hold in memory.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/tensor_memory.h"

namespace ampguard::testing {
namespace {

// The model has `count` weights of `elements` in all. They are transposed, so that their order in memory is not the
// file's.
struct Weights : torch::nn::Module {
  Weights(at::Device device, at::ScalarType type, int64_t count, int64_t elements) {
    for (int64_t index = 0; index < count; ++index) {
      all.push_back(
          register_parameter(c10::str("weight", index), torch::rand({elements / count / 8, 8}).t().to(device, type)));
    }
  }
  LossFunction loss_function() {
    return [this](const Batch&) {
      at::Tensor sum = all[0].sum(at::kFloat);
      for (const at::Tensor& weight : all) sum = sum + weight.square().sum(at::kFloat);
      return sum;
    };
  }
  Tensors all;
};

struct Job {
  Job(at::Device device, at::ScalarType type, bool stock, TrainerOptions options, int64_t count = 1,
      int64_t elements = 1 << 21)
      : model(device, type, count, elements) {
    if (stock) {
      optimizer = std::make_unique<torch::optim::Adam>(model.parameters());
    } else {
      optimizer = std::make_unique<AdamW>(model.named_parameters());
      dynamic_cast<AdamW&>(*optimizer).enable_ema(0.9);
    }
    options.swa = SwaOptions{};
    trainer.emplace(model, *optimizer, model.loss_function(), options);
  }
  void train() { trainer->fit(std::vector<Batch>(1), {.epochs = trainer->epochs_done() + 1}); }

  Weights model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<Trainer> trainer;
};

// The emulator would only make these slow.
class Streaming : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated, BackendName::kCuda};

 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Streaming);

TEST_P(Streaming, ASaveAndALoadNeedUnderATenthMoreEvenForOneTensor) {
  for (const auto& [type, stock] : {std::pair(at::kBFloat16, false), {at::kFloat, true}}) {
    SCOPED_TRACE(stock);
    const TensorMemory memory;
    Job job(device(), type, stock, {});
    job.train();
    const int64_t state = memory.held();
    const auto peak_of = [&](const std::function<void()>& work) {
      memory.take_peak();
      work();
      return memory.take_peak();
    };
    EXPECT_LT(peak_of([&] { job.trainer->save(scratch / "run"); }), state + (state / 10));
    EXPECT_LT(peak_of([&] { job.trainer->load(scratch / "run"); }), state + (state / 10));
    EXPECT_LT(peak_of([&] {
                Job fresh(device(), type, stock, {});
                memory.take_peak();
                fresh.trainer->load(scratch / "run");
                fresh.trainer->save(scratch / "again");
              }),
              (2 * state) + (state / 10));
    const NamedTensors file = read_checkpoint(scratch / "run");
    EXPECT_TENSORS(file["model/weight0"], job.model.all[0]);
    EXPECT_TENSORS(read_checkpoint(scratch / "again")["model/weight0"], job.model.all[0]);
    EXPECT_TENSORS(read_checkpoint(scratch / "again")["swa/average/weight0"],
                   job.trainer->average().weights()["weight0"]);
  }
}

TEST_P(Streaming, AShardedRunHoldsOneWholeTensorAtATime) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const TensorMemory memory;
    Job job(ranks->device(), at::kFloat, false, {.ranks = ranks, .sharded = true}, 32, 1 << 19);
    job.train();
    const int64_t state = memory.held();
    memory.take_peak();
    job.trainer->save(scratch / "run");
    job.trainer->load(scratch / "run");
    EXPECT_LT(memory.take_peak(), state + (state / 10));
    // Rank 0 fails before it has joined a single tensor.
    EXPECT_ERROR("cannot write", job.trainer->save(scratch / "absent" / "run"));
    job.train();
  });
}

// Loads its state by overwriting the file, as a copy over it from another program might.
struct Meddler : Stateful {
  NamedTensors state_dict() const override { return NamedTensors(); }
  void load_state_dict(const NamedTensors& /*state*/) override { meddle(); }
  std::function<void()> meddle;
};

TEST_P(Streaming, AFileThatChangesDuringALoadIsNeverTakenForGood) {
  Meddler meddler;
  TrainerOptions options;
  options.also_saved.add("meddler", meddler);
  Job job(device(), at::kFloat, false, options, 2, 64);
  job.train();
  const auto path = scratch / "run";
  job.trainer->save(path);
  const NamedTensors saved = state_of(job.model);
  job.train();
  job.trainer->save(scratch / "later");

  // A save puts a new file in its place, and the load goes on with the old one.
  meddler.meddle = [&] { std::filesystem::rename(scratch / "later", path); };
  job.trainer->load(path);
  EXPECT_TENSORS(state_of(job.model), saved);

  meddler.meddle = [&] {
    std::filesystem::last_write_time(path, std::filesystem::last_write_time(path) + std::chrono::seconds(1));
  };
  EXPECT_ERROR("it was written to while it was being read", job.trainer->load(path));
  EXPECT_ERROR("until it has loaded a checkpoint", job.train());
  meddler.meddle = [] {};
  job.trainer->load(path);
  job.train();
}

}  // namespace
}  // namespace ampguard::testing
