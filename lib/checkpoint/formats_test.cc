// Checkpoints that releases have written go on to the end that the release which wrote them came to. Never write these
// files again: they stand for what users have stored.
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/stored_job.h"

namespace ampguard::testing {
namespace {

// Another processor or LibTorch rounds differently. Any wrong batch, mask or weight is off by more than 1e-3.
constexpr Tolerance kAnotherMachine = {.absolute = 1e-5};

std::filesystem::path stored(const std::string& name, const std::string& version) {
  return "lib/testing/saved/job_" + name + "_" + version + ".safetensors";
}

TEST(StoredCheckpoints, GoOnToTheSameEnd) {
  for (const std::string version : {"v1", "v2"}) {
    for (const std::string point : {"in_a_window", "paused", "best", "in_a_checkpoint"}) {
      SCOPED_TRACE(c10::str(point, " ", version));
      StoredJob job;
      const LoadReport report = point == "in_a_checkpoint"
                                    ? Checkpoint().add("trainer", *job.trainer).load(stored(point, version))
                                    : job.trainer->load(stored(point, version));
      EXPECT_THAT(
          report.changed,
          ::testing::Each(::testing::HasSubstr(version == "v1" ? "does not say how its run began" : "nothing")));
      job.trainer->fit(StoredJob::data(), StoredJob::plan());
      // A paused run of version 2 has had the validation with which its fit() ended.
      if (point == "paused" && version == "v2") job.told -= 100;
      EXPECT_TENSORS(job.state(), read_safetensors(stored("end", "v1")), kAnotherMachine);
    }
  }
}

TEST(StoredCheckpoints, OfTwoRanksGoOnToTheSameEnd) {
  on_ranks(2, at::kCPU, [](const SharedRanks& ranks) {
    for (const std::string version : {"v1", "v2"}) {
      StoredJob job(ranks);
      job.trainer->load(stored("two_ranks", version));
      job.trainer->fit(StoredJob::data(), StoredJob::plan());
      if (ranks->rank() == 0) continue;
      EXPECT_TENSORS(job.state(), read_safetensors(stored("end_of_rank_1", "v1")), kAnotherMachine) << version;
    }
  });
}

TEST(StoredCheckpoints, AreResumedWithTheirBestFileAndWrittenAnewInVersion2) {
  const Scratch scratch;
  FitOptions plan = StoredJob::plan();
  std::tie(plan.save_to, plan.save_best_to, plan.resume) = std::tuple(scratch / "run", scratch / "best", true);
  write_checkpoint(plan.save_to, read_checkpoint(stored("in_a_window", "v1")));
  std::filesystem::copy_file(stored("best", "v1"), plan.save_best_to);
  StoredJob job;
  job.trainer->fit(StoredJob::data(), plan);
  EXPECT_TENSORS(job.state(), read_safetensors(stored("end", "v1")), kAnotherMachine);
  EXPECT_EQ(read_safetensors_metadata(plan.save_to).at("ampguard"), "2");
}

TEST(StoredCheckpoints, GiveTheirModelToAPlainCheckpoint) {
  for (const std::string version : {"v1", "v2"}) {
    StoredJob job;
    EXPECT_THAT(Checkpoint().add("model", job.net).load(stored("best", version), {.other_parts = true}).kept,
                ::testing::ElementsAre("model"));
    EXPECT_TENSORS(job.net->named_parameters()["0.weight"], read_checkpoint(stored("best", version))["model/0.weight"]);
  }
}

}  // namespace
}  // namespace ampguard::testing
