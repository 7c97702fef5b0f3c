// Bugs lie where two features meet. So a job with options drawn at random is stopped, paused, broken off, killed and
// resumed at random points, also on other ranks. The job has to end as the unbroken one does, and to have had each row
// once. Only the broken job records its failures, which must make no difference either.
#include <csignal>

#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/testing/random_job.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
using Place = RandomJob::Place;
using Story = RandomJob::Story;

constexpr int kLegs = 5;

// This describes one call of fit(), and how it ends early. Every rank draws the same.
struct Leg {
  enum End : uint8_t { kStop, kPause, kThrow, kKill };
  explicit Leg(Dice& dice)
      : end(static_cast<End>(dice.below(4))),
        place(static_cast<Place>(end == kKill ? 3 + dice.below(4) : dice.below(7))),
        countdown(dice.below(3)),
        culprit(dice.below(3)),
        is_a_new_job(dice.one_in(2)),
        split(kAllSplits.at(dice.below(3))),
        rank_count(1 + dice.below(3)) {}

  End end;
  Place place;
  int countdown;
  int culprit;
  bool is_a_new_job;
  Split split;
  int rank_count;
};

std::vector<fs::path> kept_beside(const fs::path& file) {
  std::vector<fs::path> kept;
  for (const fs::path& path : fs::directory_iterator(file.parent_path())) {
    if (path.filename().string().starts_with(file.filename().string() + ".step-")) kept.push_back(path);
  }
  return kept;
}

// Leaves the run in `file`, and returns whether the job was killed.
bool run_leg(RandomJob& job, Leg leg, const SharedRanks& ranks, const fs::path& file, const Recipe& recipe) {
  Trainer& trainer = *job.trainer;
  FitOptions plan = job.plan();
  const int64_t pause_at = trainer.applied_steps() + 1 + leg.countdown;
  const bool pauses = leg.end == Leg::kPause && pause_at < plan.max_steps.value_or(INT64_MAX);
  if (pauses) plan.max_steps = pause_at;
  // A killed job's file is the one that its callback wrote.
  if (leg.end != Leg::kKill)
    std::tie(plan.save_to, plan.save_every, plan.resume, plan.keep_last) =
        std::tuple(file, recipe.save_every, true, recipe.keep_last);
  if (recipe.stops_by_signal) plan.stop_on_signals = {SIGTERM};
  bool was_saved = false;
  job.reach = [&](Place place) {
    if (leg.end == Leg::kPause || place != leg.place || leg.countdown-- != 0) return;
    if (leg.end == Leg::kKill) {
      trainer.save(file);
      was_saved = true;
    } else if (ranks && leg.culprit % ranks->size() != ranks->rank()) {
      return;
    }
    if (leg.end != Leg::kStop) throw std::runtime_error("planted");
    recipe.stops_by_signal ? static_cast<void>(std::raise(SIGTERM)) : trainer.stop();
  };
  const std::string error = error_from([&] { trainer.fit(job.data(), plan); });
  EXPECT_THAT(error, ::testing::ContainsRegex("planted|no error|has applied no step|nothing to do"));
  job.reach = [](Place /*place*/) {};
  if (!was_saved) trainer.save(file);
  EXPECT_LE(std::ssize(kept_beside(file)), recipe.keep_last);
  return was_saved;
}

NamedTensors finish(RandomJob& job, const fs::path& file) {
  FitOptions plan = job.plan();
  std::tie(plan.save_to, plan.resume) = std::pair(file, true);
  // A stop that came too late for its own fit() ends the first of these.
  for (int call = 0; call < 2; ++call)
    EXPECT_THAT(error_from([&] { job.trainer->fit(job.data(), plan); }),
                ::testing::ContainsRegex("no error|has applied no step"));
  return job.ending();
}

void expect_each_row_once(const Story& story, const Recipe& recipe, const SharedRanks& ranks, int64_t epochs) {
  at::Tensor visits =
      torch::tensor(story.rows, at::kLong).bincount({}, recipe.rows).to(ranks ? ranks->device() : at::kCPU);
  if (ranks) ranks->collectives().all_reduce(visits).wait();
  EXPECT_GE(visits.min().item<int64_t>(), epochs);
  EXPECT_LE(visits.max().item<int64_t>(), std::min(epochs + 1, RandomJob::kEpochs));
}

void clear(const fs::path& file, const SharedRanks& ranks) {
  if (ranks) ranks->barrier();
  if (!ranks || ranks->rank() == 0) {
    fs::remove(file);
    for (const fs::path& path : kept_beside(file)) fs::remove(path);
  }
  if (ranks) ranks->barrier();
}

void expect_the_unbroken_run(int seed, at::Device device, const SharedRanks& ranks, const fs::path& file) {
  SCOPED_TRACE(c10::str("seed ", seed));
  const Recipe recipe(seed, /*is_neutral=*/false, ranks != nullptr);
  Dice dice(seed + 1);
  const Split split = Leg(dice).split;
  Story unbroken;
  Story story;
  story.failures = file.parent_path() / c10::str("failures of ", seed);
  std::optional<RandomJob> job;
  clear(file, ranks);
  const NamedTensors expected = finish(job.emplace(recipe, device, ranks, split, unbroken), file);
  clear(file, ranks);
  job.emplace(recipe, device, ranks, split, story);
  for (int index = 0; index < kLegs; ++index) {
    const Leg leg(dice);
    if (!run_leg(*job, leg, ranks, file, recipe) && !leg.is_a_new_job) continue;
    job.emplace(recipe, device, ranks, split, story);
    for (const std::string& change : job->trainer->load(file, {.other_groups = true}).changed)
      EXPECT_THAT(change, ::testing::HasSubstr("parameter group"));
  }
  EXPECT_TENSORS(finish(*job, file), expected);
  EXPECT_EQ(story.events, unbroken.events);
  // A pause adds the validation with which its fit() ends.
  EXPECT_THAT(story.validations, ::testing::IsSupersetOf(unbroken.validations));
  expect_each_row_once(story, recipe, ranks, job->trainer->epochs_done());
}

// `teams` has the ranks of one, two and three processes. Those that are in no team of the leg wait for it to end.
void expect_the_run_of_one_process(int seed, const std::array<SharedRanks, 3>& teams, const fs::path& file) {
  SCOPED_TRACE(c10::str("seed ", seed));
  const SharedRanks& all = teams.back();
  const Recipe recipe(seed, /*is_neutral=*/true, /*has_ranks=*/true);
  Dice dice(seed + 1);
  Story unbroken;
  Story story;
  story.failures = file.parent_path() / c10::str("failures of ", seed);
  std::optional<RandomJob> job;
  NamedTensors expected;
  clear(file, all);
  if (all->rank() == 0) expected = finish(job.emplace(recipe, all->device(), nullptr, Split::kNothing, unbroken), file);
  const int64_t epochs =
      all->control_plane().exchange(internal::SyncPoint::kBarrier, job ? job->trainer->epochs_done() : 0).front();
  clear(file, all);
  for (int index = 0; index <= kLegs; ++index) {
    const Leg leg(dice);
    if (const SharedRanks& team = teams.at(leg.rank_count - 1); all->rank() < leg.rank_count) {
      job.emplace(recipe, all->device(), team, leg.split, story);
      if (index > 0) job->trainer->load(file, {.other_groups = true});
      if (index < kLegs) run_leg(*job, leg, team, file, recipe);
      const NamedTensors ending = index == kLegs ? finish(*job, file) : NamedTensors();
      // Sums in another order differ by a few roundings, and twelve steps multiply that by at most lr / eps each.
      if (index == kLegs && all->rank() == 0) {
        EXPECT_TENSORS(ending, expected, {.absolute = 1e-4});
      }
    }
    all->barrier();
  }
  expect_each_row_once(story, recipe, all, epochs);
}

// The emulator would only make these slow.
class Combinations : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated, BackendName::kCuda};

 protected:
  // Only a CPU is quick enough for the whole number.
  static int runs(int share) {
    return std::max(runs_wanted() / (GetParam() == BackendName::kCpu ? share : 4 * share), 1);
  }
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Combinations);

TEST_P(Combinations, EndAsTheUnbrokenRunBitForBit) {
  for (int seed = 0; seed < runs(10) && !HasFailure(); ++seed)
    expect_the_unbroken_run(seed, device(), nullptr, scratch / "run");
  EXPECT_GT(scratch.file_count(), 1) << "no job has recorded a failure";
}

TEST_P(Combinations, EndSoOnTwoRanks) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    for (int seed = 0; seed < runs(25); ++seed) expect_the_unbroken_run(seed, ranks->device(), ranks, scratch / "run");
  });
}

TEST_P(Combinations, EndAsOneProcessWhenTheRanksComeAndGo) {
  on_ranks(3, device(), [&](const SharedRanks& ranks) {
    const SharedRanks two =
        join_ranks({.device = ranks->device(), .timeout = kRankTimeout, .group = ranks->rank() / 2});
    for (int seed = 0; seed < runs(50); ++seed)
      expect_the_run_of_one_process(seed, {nullptr, two, ranks}, scratch / "run");
  });
}

}  // namespace
}  // namespace ampguard::testing
