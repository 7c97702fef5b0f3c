#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

// The run has three epochs of four batches, in windows of three, with an average from the first epoch on.
struct Course {
  Course(at::Device device, const SharedRanks& team, Split split, bool noisy)
      : ranks(team),
        model(device),
        rows(Tagger::rows(22)),
        optimizer(model.named_parameters(), {.lr = 0.01, .eps = 1e-3}) {
    optimizer.enable_ema(0.5);
    torch::manual_seed(ranks ? ranks->rank() : 0);
    const auto loss = [this, noisy](const Batch& batch) {
      Loss result = model.loss(batch);
      if (noisy) result.mean = result.mean * torch::rand({}).item<double>();
      return result;
    };
    const auto on_batch = [this](const Batch& /*batch*/, const BatchResult& result) {
      if (result.index == save_after) trainer->save(path);
    };
    trainer.emplace(
        model, optimizer, loss,
        with_ranks({.accumulate = 3, .swa = SwaOptions{}, .callbacks = {.on_batch = on_batch}, .retry_overflow = true},
                   ranks, split, model.wrappable()));
  }

  NamedTensors finish() {
    trainer->fit(sampled(rows, 6, ranks), {.epochs = 3});
    NamedTensors state = optimizer.state_dict();
    state.update(model.whole());
    return state;
  }

  SharedRanks ranks;
  Tagger model;
  at::Tensor rows;
  Adam optimizer;
  std::optional<Trainer> trainer;
  int64_t save_after = -1;
  std::filesystem::path path;
};

class RankCheckpoints : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RankCheckpoints);

TEST_P(RankCheckpoints, ResumeBitForBitOnTheSameRanks) {
  const Scratch scratch;
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      for (const int64_t batch : {5, 6}) {
        SCOPED_TRACE(c10::str("split ", static_cast<int>(split), ", batch ", batch));
        Course unbroken(ranks->device(), ranks, split, /*noisy=*/true);
        unbroken.save_after = batch;
        unbroken.path = scratch / "run";
        const NamedTensors expected = unbroken.finish();
        Course resumed(ranks->device(), ranks, split, /*noisy=*/true);
        resumed.trainer->load(scratch / "run");
        EXPECT_TENSORS(resumed.finish(), expected);
      }
    }
  });
}

TEST_P(RankCheckpoints, ResumeInsideAWindowOnOtherRanksAndSplits) {
  const Scratch scratch;
  const auto go_on = [&](const SharedRanks& ranks, Split split, const char* from, int64_t save_after, const char* to) {
    const at::Device mine = ranks ? ranks->device() : device();
    Course course(mine, ranks, split, /*noisy=*/false);
    course.save_after = save_after;
    course.path = scratch / to;
    if (from != nullptr) course.trainer->load(scratch / from);
    const NamedTensors ending = course.finish();
    // cuDNN picks its order of summing by the batch's size. Two fp32 sums of a window's 72 tokens then differ by about
    // 2 * sqrt(72) roundings, and in each of 6 steps Adam multiplies that by at most lr / eps.
    const double of_cudnn = GetParam() == BackendName::kCuda ? 2 * std::sqrt(72) * 0x1p-24 * 6 * (0.01 / 1e-3) : 0;
    EXPECT_TENSORS(ending, Course(mine, nullptr, split, /*noisy=*/false).finish(), {.absolute = 2e-6 + of_cudnn});
  };
  if (!is_a_rank()) go_on(nullptr, Split::kNothing, nullptr, 0, "one");
  on_ranks(2, device(), [&](const SharedRanks& ranks) { go_on(ranks, Split::kModulesToo, "one", 4, "two"); });
  on_ranks(3, device(), [&](const SharedRanks& ranks) {
    go_on(ranks, Split::kNothing, "two", -1, "");
    go_on(ranks, Split::kState, "two", 9, "three");
  });
  go_on(nullptr, Split::kNothing, "three", -1, "");
}

TEST(RankCheckpoint, AFailureIsTheSameErrorOnEveryRankAndChangesNothing) {
  const Scratch scratch;
  on_ranks(2, at::kCPU, [&](const SharedRanks& ranks) {
    Course course(at::kCPU, ranks, Split::kModulesToo, /*noisy=*/false);
    course.trainer->save(scratch / "0");
    course.trainer->train_batch({course.rows});
    course.trainer->finish_window();
    course.trainer->save(scratch / "1");
    const NamedTensors before = course.model.whole();
    EXPECT_THROW(course.trainer->save(scratch / "no/such/folder"), CheckpointError);
    EXPECT_THROW(course.trainer->load(scratch / (ranks->rank() == 0 ? "0" : "missing")), CheckpointError);
    EXPECT_ERROR("different files", course.trainer->load(scratch / std::to_string(ranks->rank())));
    EXPECT_TENSORS(course.model.whole(), before);
    EXPECT_EQ(course.trainer->applied_steps(), 1);
  });
}

TEST(RankCheckpoint, ReadsTheCommittedFileOfTwoRanks) {
  Course course(at::kCPU, nullptr, Split::kNothing, /*noisy=*/false);
  course.trainer->load("lib/testing/saved/two_ranks_v1.safetensors");
  EXPECT_EQ(course.trainer->applied_steps(), 2);  // The run is one batch into the next window.
  const NamedTensors ending = course.finish();
  EXPECT_TENSORS(ending, Course(at::kCPU, nullptr, Split::kNothing, /*noisy=*/false).finish(), {.absolute = 2e-6});
}

}  // namespace
}  // namespace ampguard::testing
