// Takes each planted failure down the whole road: it is recorded, replayed, explained, shrunk and mended.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/planted_lstm.h"
#include "ampguard/testing/planted_resnet.h"
#include "ampguard/testing/planted_transformer.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;

class Planted : public LibraryTest {
 public:
  // The emulated back end differs only in the step's kernels, which a replay does not run.
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated, BackendName::kCuda};

 protected:
  static PlantedModel built(const PlantedFailure& planted, bool mended, at::Device where) {
    PlantedModel made = planted.build(mended);
    made.model->to(where);
    return made;
  }

  // The bad batch is the second of its window.
  void train_until_it_fails(const PlantedFailure& planted, const fs::path& folder) {
    const auto [model, loss] = built(planted, /*mended=*/false, device());
    AdamW optimizer(model->named_parameters(), {.lr = 1e-3});
    const bool is_spike = planted.kind == FailureKind::kSpike;
    const Warnings quiet;
    Trainer trainer(model, optimizer, loss,
                    {.precision = planted.precision,
                     .accumulate = 2,
                     .record_failures_to = folder,
                     .skip_spikes = is_spike ? std::optional(SpikeOptions{.history = 16}) : std::nullopt});
    const int bad = is_spike ? 41 : 15;
    for (int index = 0; !fs::exists(folder) && index <= (planted.needs_luck ? 2000 : bad); ++index) {
      Batch batch = planted.batch(index == bad);
      for (at::Tensor& tensor : batch) tensor = tensor.to(device());
      const std::string error = error_from([&] { trainer.train_batch(batch); });
      const bool must_throw = index == bad && planted.kind == FailureKind::kException;
      EXPECT_EQ(error != "no error", must_throw) << error;
      EXPECT_TRUE(planted.needs_luck || fs::exists(folder) == (index == bad)) << "batch " << index;
    }
  }

  static void expect_the_blame(const PlantedFailure& planted, const Diagnosis& found) {
    EXPECT_EQ(found.cause, planted.cause) << found.text;
    EXPECT_EQ(found.operation, planted.operation) << found.text;
#ifdef __OPTIMIZE__
    // A forward() that has been inlined is on no call stack, and then a module further out is named.
    EXPECT_THAT(planted.module, ::testing::StartsWith(found.module)) << found.text;
#else
    EXPECT_EQ(found.module, planted.module) << found.text;
#endif
  }

  void follow(const PlantedFailure& planted) {
    SCOPED_TRACE(planted.name);
    // On a GPU, an index that is out of range ends the process's use of it.
    if (GetParam() == BackendName::kCuda && planted.name == "token_out_of_range") return;
    const fs::path folder = scratch / planted.name;
    train_until_it_fails(planted, folder);
    ASSERT_TRUE(fs::exists(folder));
    const fs::path file = fs::directory_iterator(folder)->path();
    const Recording recording(file);
    // CUDA's BatchNorm makes NaN of a variance that overflows.
    const bool shows_in_the_loss = device().is_cuda() && planted.kind == FailureKind::kNonFiniteStatistics;
    EXPECT_EQ(recording.failure(), shows_in_the_loss ? FailureKind::kNonFiniteLoss : planted.kind);

    const auto [model, loss] = built(planted, /*mended=*/false, device());
    const ReplayResult again = recording.replay(model, loss);
    EXPECT_EQ(again.failure, recording.failure());
    EXPECT_TRUE(again.same_losses);
    expect_the_blame(planted, recording.explain(model, loss));

    const NamedTensors stored = read_checkpoint(file);
    ASSERT_TRUE(stored.contains("shrunk/batches"));
    EXPECT_EQ(stored["shrunk/batches"].item<int64_t>(), 1);
    const at::Tensor& first = stored["shrunk/0/tensor/0"];
    EXPECT_EQ(first.size(planted.row_axis), planted.rows) << first.sizes();
    if (planted.steps) {
      EXPECT_EQ(first.size(1 - planted.row_axis), planted.steps) << first.sizes();
    }

    recording.shrink(model, loss).save(scratch / "shrunk.safetensors");
    const Recording shrunk(scratch / "shrunk.safetensors");
    for (const at::Device where : {device(), at::Device(at::kCPU)}) {
      const PlantedModel faulty = built(planted, /*mended=*/false, where);
      expect_the_blame(planted, shrunk.explain(faulty.model, faulty.loss));
      const PlantedModel mended = built(planted, /*mended=*/true, where);
      for (const Recording& each : {recording, shrunk}) {
        EXPECT_EQ(each.replay(mended.model, mended.loss).failure, std::nullopt)
            << each.explain(mended.model, mended.loss).text;
      }
      if (where.is_cpu()) break;
    }
  }

  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Planted);

TEST_P(Planted, InAnLstm) {
  for (const PlantedFailure& planted : lstm_failures()) follow(planted);
}

TEST_P(Planted, InATransformer) {
  for (const PlantedFailure& planted : transformer_failures()) follow(planted);
}

TEST_P(Planted, InAResNet) {
  for (const PlantedFailure& planted : resnet_failures()) follow(planted);
}

}  // namespace
}  // namespace ampguard::testing
