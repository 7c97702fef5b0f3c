// Tests what a job needs that can be taken off its machine: the options stop_on_signals and keep_last.
#include <fcntl.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <thread>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace {

// This function runs in the middle of a save, and returns whether the file system has hard links.
std::function<bool()>& before_link() {
  static std::function<bool()> hook;
  return hook;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" int link(const char* from, const char* to) noexcept {
  if (!before_link() || before_link()()) return linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
  errno = EPERM;
  return -1;
}

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::atomic<int>& own_handler_calls() {
  static constinit std::atomic<int> calls = 0;
  return calls;
}
void own_handler(int /*signal*/) { ++own_handler_calls(); }

// A Descent's weight is minus its steps. It calls `at_step` after each of them.
struct Descent {
  explicit Descent(at::Device device, const std::function<void(int64_t)>& at_step = nullptr,
                   TrainerOptions options = {})
      : model(device), trainer(model, model.optimizer, model.loss_function(), [&] {
          if (at_step)
            options.callbacks.on_step = [at_step](const StepResult& step) { at_step(step.progress().number); };
          return options;
        }()) {}

  int64_t fit(const FitOptions& options) {
    trainer.fit(Slope::batches(4), options);
    return trainer.applied_steps();
  }

  Slope model;
  Trainer trainer;
};

class Preemption : public LibraryTest {
 protected:
  Preemption() { own_handler_calls() = 0; }
  ~Preemption() override {
    before_link() = nullptr;
    std::signal(SIGTERM, handler_before);
  }

  FitOptions up_to(int64_t steps, int64_t keep_last = 2) const {
    return {.max_steps = steps,
            .save_to = latest,
            .save_every = 2,
            .resume = true,
            .keep_last = keep_last,
            .stop_on_signals = {SIGTERM}};
  }
  fs::path kept(int64_t steps) const {
    return scratch / c10::str("run.step-", std::to_string(1000000 + steps).substr(1), ".safetensors");
  }
  // Returns the steps that have a file, and expects each to hold the weight of its step.
  std::vector<int64_t> kept_steps() const {
    std::vector<int64_t> found;
    for (int64_t steps = 0; steps < 30; ++steps) {
      if (!fs::exists(kept(steps))) continue;
      EXPECT_EQ(read_checkpoint(kept(steps))["model/weight"].item<double>(), -steps);
      found.push_back(steps);
    }
    return found;
  }
  static std::function<void(int64_t)> signal_at(int64_t step) {
    return [step](int64_t now) {
      if (now == step) raise(SIGTERM);
    };
  }

  Scratch scratch;
  const fs::path latest = scratch / "run.safetensors";
  void (*handler_before)(int) = std::signal(SIGTERM, own_handler);
};
AMPGUARD_RUN_ON_EACH_BACKEND(Preemption);

TEST_P(Preemption, ASignalStopsAndSavesAndTheHandlerComesBack) {
  Descent first(device(), signal_at(3));
  EXPECT_FALSE(first.trainer.fit(Slope::batches(4), up_to(9)).back().complete);
  EXPECT_EQ(read_checkpoint(latest)["model/weight"].item<double>(), -3);
  EXPECT_EQ(own_handler_calls(), 0);
  raise(SIGTERM);
  EXPECT_EQ(own_handler_calls(), 1);
  Descent second(device(), signal_at(3));
  EXPECT_EQ(second.fit(up_to(9)), 9);
  EXPECT_EQ(second.model.value(), -9);

  EXPECT_ERROR("planted", Descent(device(), [](int64_t) { throw std::runtime_error("planted"); }).fit(up_to(12)));
  EXPECT_ERROR("there already", Descent(device()).fit({.save_to = latest, .stop_on_signals = {SIGTERM, SIGTERM}}));
  raise(SIGTERM);
  EXPECT_EQ(own_handler_calls(), 2);
  Descent(device(), [](int64_t) { std::signal(SIGTERM, SIG_IGN); }).fit({.stop_on_signals = {SIGTERM}});
  EXPECT_EQ(std::signal(SIGTERM, own_handler), SIG_IGN);
}

TEST_P(Preemption, ASecondSignalInTheSaveDoesNothing) {
  before_link() = [] { return raise(SIGTERM) == 0; };
  Descent run(device(), signal_at(1));
  EXPECT_EQ(run.fit(up_to(9)), 1);
  EXPECT_THAT(kept_steps(), ElementsAre(1));
  EXPECT_EQ(own_handler_calls(), 0);
  // The next fit() is stopped only by the signal in its own first save.
  EXPECT_EQ(run.fit(up_to(9)), 2);
}

TEST_P(Preemption, ASignalInTheLastSaveIsNotLost) {
  FitOptions options = up_to(2);
  options.save_every = 100;
  Descent run(device());
  EXPECT_EQ(run.fit(options), 2);
  EXPECT_FALSE(run.trainer.was_stopped());
  before_link() = [] { return raise(SIGTERM) == 0; };
  options.max_steps = 3;
  EXPECT_EQ(run.fit(options), 3);
  EXPECT_TRUE(run.trainer.was_stopped());
}

TEST_P(Preemption, RefusesBadOptions) {
  for (const int signal : {0, -1, NSIG, SIGKILL, SIGSTOP, SIGSEGV, SIGABRT})
    EXPECT_ERROR(c10::str("stop_on_signals has ", signal),
                 Descent(device()).fit({.stop_on_signals = {SIGTERM, signal}}));
  EXPECT_EQ(std::signal(SIGTERM, own_handler), own_handler);
  EXPECT_ERROR("keep_last must be", Descent(device()).fit(up_to(1, -1)));
  EXPECT_ERROR("keep_last needs save_to", Descent(device()).fit({.keep_last = 1}));
  EXPECT_ERROR("too long", Descent(device()).fit({.save_to = scratch / std::string(250, 'x'), .keep_last = 1}));
  EXPECT_ERROR("cannot be save_best_to or the log", Descent(device(), nullptr, {.log = kept(4)}).fit(up_to(9)));
  FitOptions options = up_to(9);
  options.validation = Slope::batches(1);
  options.save_best_to = scratch / "." / kept(6).filename();
  EXPECT_ERROR("cannot be save_best_to or the log", Descent(device()).fit(options));
}

// The fit() that began first also ends first, so it cannot simply put back the handler that it found.
TEST_P(Preemption, FitsOnSeveralThreadsShareTheHandlers) {
  std::latch first_began(1);
  std::latch all_began(3);
  std::latch first_ended(1);
  std::latch signalled(1);
  const auto wait_for_signal = [&](int64_t step) {
    if (step > 1) return;
    all_began.count_down();
    signalled.wait();
  };
  Descent first(device(), [&](int64_t) {
    first_began.count_down();
    all_began.arrive_and_wait();
  });
  Descent second(device(), wait_for_signal);
  Descent third(device(), wait_for_signal);
  std::jthread early([&] {
    first.fit({.max_steps = 1, .stop_on_signals = {SIGTERM}});
    first_ended.count_down();
  });
  first_began.wait();
  std::jthread listening([&] { EXPECT_EQ(second.fit({.stop_on_signals = {SIGTERM}}), 1); });
  std::jthread deaf([&] { EXPECT_EQ(third.fit({.stop_on_signals = {SIGUSR1}}), 4); });
  first_ended.wait();
  raise(SIGTERM);
  signalled.count_down();
  listening.join();
  EXPECT_EQ(own_handler_calls(), 0);
  EXPECT_EQ(std::signal(SIGTERM, own_handler), own_handler);
}

TEST_P(Preemption, SystemCallsRestartAndAForkedChildKeepsItsOwnAnswer) {
  std::signal(SIGTERM, SIG_DFL);
  Descent(device(), [](int64_t) {
    struct sigaction present = {};
    sigaction(SIGTERM, nullptr, &present);
    EXPECT_NE(present.sa_flags & SA_RESTART, 0);
    const pid_t child = fork();
    if (child == 0) _exit(raise(SIGTERM));
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
  }).fit({.max_steps = 1, .stop_on_signals = {SIGTERM}});
}

TEST_P(Preemption, KeepsTheLastAcrossResumesByLinkOrByCopy) {
  for (const bool has_links : {true, false}) {
    before_link() = [has_links] { return has_links; };
    Descent(device()).fit(up_to(5));
    EXPECT_THAT(kept_steps(), ElementsAre(4, 5));
    fs::permissions(latest, fs::perms::owner_read | fs::perms::owner_write);
    // Step 8 is saved twice, the second time with its epoch ended.
    Descent(device()).fit(up_to(8, 3));
    EXPECT_THAT(kept_steps(), ElementsAre(5, 6, 8));
    EXPECT_TRUE(contents_of(kept(8)) == contents_of(latest));
    EXPECT_EQ(fs::equivalent(kept(8), latest), has_links);
    EXPECT_EQ(fs::status(kept(8)).permissions(), fs::status(latest).permissions());
    EXPECT_EQ(scratch.file_count(), 4);
    for (const fs::path& path : {latest, kept(5), kept(6), kept(8)}) fs::remove(path);
  }
}

TEST_P(Preemption, TakesUpTheWorkOfAKilledJob) {
  Descent(device()).fit(up_to(8, 4));
  fs::remove(kept(8));
  Descent(device()).fit(up_to(10));
  EXPECT_THAT(kept_steps(), ElementsAre(8, 10));
}

TEST_P(Preemption, GoesBackToAKeptFile) {
  Descent(device()).fit(up_to(10, 4));
  // The copy goes in place, as cp's does, and so also into the hard link for step 10.
  fs::copy_file(kept(4), latest, fs::copy_options::overwrite_existing);
  const Warnings warnings;
  Descent(device()).fit(up_to(5));
  EXPECT_THAT(warnings.messages, ElementsAre(HasSubstr("no longer held that step")));
  EXPECT_THAT(kept_steps(), ElementsAre(4, 5, 6, 8));

  fs::remove(latest);
  fs::create_symlink(kept(4).filename(), latest);
  EXPECT_ERROR("symbolic link to a kept checkpoint", Descent(device()).fit(up_to(9)));
  fs::remove(latest);
  Descent back(device());
  back.trainer.load(kept(5));
  back.fit(up_to(9));
  EXPECT_THAT(kept_steps(), ElementsAre(8, 9));
}

TEST_P(Preemption, LeavesOtherFilesAlone) {
  Descent(device()).fit(up_to(6));
  Descent other(device());
  other.model.optimizer.set_group_options(0, {.lr = 0.5});
  other.fit({.max_steps = 1, .save_to = kept(1)});
  fs::copy_file(kept(4), kept(2));
  std::ofstream(kept(3)) << "notes";
  fs::rename(kept(4), scratch / "run.step-4.safetensors");
  fs::create_symlink("run.step-4.safetensors", kept(4));
  const Warnings warnings;
  Descent(device(), [&](int64_t step) {
    if (step == 7) std::ofstream(kept(8)) << "late";
  }).fit(up_to(10, 1));
  EXPECT_THAT(warnings.messages, ElementsAre(HasSubstr("step 8 is saved but not kept")));
  for (const int64_t steps : {1, 2, 3, 4, 10}) EXPECT_TRUE(fs::exists(kept(steps))) << steps;
  EXPECT_FALSE(fs::exists(kept(6)));
  EXPECT_EQ(contents_of(kept(8)), "late");
  fs::rename(kept(8), kept(20));
  EXPECT_ERROR("step-000020.safetensors has a name that keep_last uses", Descent(device()).fit(up_to(12)));
}

TEST_P(Preemption, AFreshStartWithTheSameSeedIsAnotherRun) {
  Descent(device()).fit(up_to(4));
  fs::rename(latest, scratch / "base");
  EXPECT_ERROR("not a checkpoint that this run has kept", Descent(device()).fit(up_to(9)));
  Descent tuned(device());
  tuned.trainer.load(scratch / "base");
  EXPECT_ERROR("not a checkpoint that this run has kept", tuned.fit(up_to(9)));
  EXPECT_THAT(kept_steps(), ElementsAre(2, 4));
}

TEST_P(Preemption, KeepsBesideTheTargetOfASymbolicLink) {
  fs::create_directory(scratch / "links");
  fs::create_symlink(latest, scratch / "links/current");
  Descent(device()).fit({.epochs = 3, .save_to = scratch / "links/current", .keep_last = 2});
  EXPECT_THAT(kept_steps(), ElementsAre(8, 12));
  EXPECT_TRUE(fs::is_symlink(scratch / "links/current"));
}

TEST_P(Preemption, ASignalOnOneRankStopsAll) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const TrainerOptions options{.ranks = ranks, .sharded = true};
    EXPECT_EQ(Descent(ranks->device(), signal_at(ranks->rank() == 1 ? 5 : -1), options).fit(up_to(9)), 5);
    EXPECT_THAT(kept_steps(), ElementsAre(4, 5));
    EXPECT_ERROR("the same options", Descent(ranks->device(), nullptr, options).fit(up_to(9, ranks->rank())));
    EXPECT_EQ(Descent(ranks->device(), nullptr, options).fit(up_to(9)), 9);
    EXPECT_THAT(kept_steps(), ElementsAre(8, 9));
  });
}

}  // namespace
}  // namespace ampguard::testing
