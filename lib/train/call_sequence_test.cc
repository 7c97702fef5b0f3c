// Disturbs a run at random: each of the user's functions throws, on any rank, or calls the Trainer when it must not,
// and the run is saved, thrown away and loaded. The run has to end as an undisturbed plain fp64 loop does.
#include <torch/torch.h>

#include "ampguard/testing/dice.h"
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

constexpr int kEpochs = 3;
constexpr int kBatches = 5;
constexpr double kDecay = 0.875;  // The scheduler decays the rate by this factor, and on_step the weight.

enum class Place { kSource, kLoss, kBackward, kVeto, kScheduler, kOnBatch, kOnStep, kOnEpoch, kValidation };
constexpr int kPlaces = 9;

struct Course {
  explicit Course(Dice& dice)
      : accumulate(1 + dice.below(3)), drawn_ahead(dice.below(4)), by_epoch(dice.one_in(3)), stock(dice.one_in(3)) {}

  // The source shuffles, and draws its noise for several batches at a time.
  void go_through(const std::function<void(double)>& visit) const {
    const at::Tensor order = torch::randperm(kBatches);
    at::Tensor noise = torch::zeros({1});
    for (int batch = 0; batch < kBatches; ++batch) {
      if (drawn_ahead > 0 && batch % drawn_ahead == 0) noise = torch::rand({drawn_ahead});
      visit(order[batch].item<double>() + noise[batch % noise.numel()].item<double>());
    }
  }

  double weight_of_a_plain_loop(int ranks) const {
    std::vector<std::vector<double>> targets(size_t{kEpochs} * kBatches);
    for (int rank = 0; rank < ranks; ++rank) {
      torch::manual_seed(rank);
      for (size_t next = 0; next < targets.size();)
        go_through([&](double value) { targets[next++].push_back(value + torch::rand({}).item<double>()); });
    }
    const at::Tensor weight = torch::zeros({1}, at::kDouble).requires_grad_();
    torch::optim::SGD optimizer({weight}, torch::optim::SGDOptions(0.25).momentum(0.5));
    torch::optim::OptimizerOptions& options = optimizer.param_groups()[0].options();
    std::vector<double> window;
    for (int index = 0; index < kEpochs * kBatches; ++index) {
      window.insert(window.end(), targets[index].begin(), targets[index].end());
      const bool ends_epoch = (index + 1) % kBatches == 0;
      if (!ends_epoch && std::ssize(window) < accumulate * ranks) continue;
      optimizer.zero_grad();
      (weight - torch::tensor(std::exchange(window, {}), at::kDouble)).square().mean().backward();
      optimizer.step();
      weight.data() *= kDecay;
      if (ends_epoch || !by_epoch) options.set_lr(options.get_lr() * kDecay);
    }
    return weight.item<double>();
  }

  int64_t accumulate;
  int64_t drawn_ahead;
  bool by_epoch;
  bool stock;
};

struct Decay : torch::optim::LRScheduler {
  Decay(torch::optim::Optimizer& optimizer, std::function<void()> hook)
      : LRScheduler(optimizer), disturb(std::move(hook)) {}
  std::vector<double> get_lrs() override {
    disturb();
    return {get_current_lrs()[0] * kDecay};
  }
  std::function<void()> disturb;
};

// This says what goes wrong in one call of fit(). Every rank draws the same.
struct Plot {
  Plot(Dice& dice, int ranks)
      : place(static_cast<Place>(dice.below(kPlaces))),
        countdown(dice.below(3)),
        rank(dice.below(ranks)),
        illegal_call(dice.below(8)),
        saves_first(dice.one_in(2)) {}

  Place place;
  int countdown;
  int rank;
  int illegal_call;
  bool saves_first;  // A callback saves, and the program is then started again.
};

struct Program : torch::nn::Module {
  Program(const Course& its_course, at::Device device, const SharedRanks& ranks, Split split,
          std::filesystem::path path)
      : course(its_course),
        rank(ranks ? ranks->rank() : 0),
        file(std::move(path)),
        weight(register_parameter("weight", torch::zeros({1}, device))),
        used(register_buffer("used", torch::zeros({}, at::device(device).dtype(at::kLong)))) {
    if (course.stock && split == Split::kNothing) {
      optimizer = std::make_unique<torch::optim::SGD>(parameters(), torch::optim::SGDOptions(0.25).momentum(0.5));
    } else {
      optimizer = std::make_unique<SGD>(named_parameters(), SGDOptions{.lr = 0.25, .momentum = 0.5});
    }
    const Callbacks callbacks = {
        .veto = [this](const Batch& /*batch*/, double /*loss*/) { return reach(Place::kVeto); },
        .on_batch = [this](const auto&... /*event*/) { reach(Place::kOnBatch); },
        .on_step = [this](const StepResult& step) { shrink(step); },
        .on_epoch = [this](const EpochResult& /*epoch*/) { reach(Place::kOnEpoch); }};
    trainer.emplace(
        *this, *optimizer, [this](const Batch& batch) { return loss(batch[0].item<double>()); },
        with_ranks({.accumulate = course.accumulate,
                    .scaler = {{.init_scale = 4, .growth_interval = 2}},
                    .scheduler = &schedule.emplace(*optimizer, [this] { reach(Place::kScheduler); }),
                    .schedule_by = course.by_epoch ? ScheduleBy::kEpoch : ScheduleBy::kAppliedStep,
                    .callbacks = callbacks},
                   ranks, split, {this}));
  }

  at::Tensor loss(double value) {
    used += 1;
    const Gathered whole(*this);
    const at::Tensor error = weight - value - torch::rand({}).item<double>();
    reach(is_training() ? Place::kLoss : Place::kValidation);
    if (is_training()) error.register_hook([this](const at::Tensor& /*gradient*/) { reach(Place::kBackward); });
    return error.square().sum();
  }

  void shrink(const StepResult& step) {
    if (const Gathered whole(*this); step.applied()) weight.data() *= kDecay;
    reach(Place::kOnStep);
  }

  bool reach(Place here) {
    if (!plot || plot->place != here || plot->countdown-- != 0) return false;
    const bool is_callback = here >= Place::kOnBatch && here <= Place::kOnEpoch;
    // The rank that throws does so in place of this save, in which the others are already waiting.
    if (is_callback && plot->saves_first && (plot->illegal_call > 0 || plot->rank != rank)) {
      trainer->save(file);
      has_saved = true;
    }
    if (plot->rank != rank) return false;
    const std::array<std::function<void()>, 5> calls = {
        [&] { trainer->train_batch({torch::ones({})}); }, [&] { trainer->finish_window(); },
        [&] { trainer->save(file); }, [&] { trainer->load(file); }, [&] { trainer->fit(std::vector<Batch>()); }};
    if (!is_callback && here != Place::kSource && plot->illegal_call < std::ssize(calls)) {
      EXPECT_THAT(error_from(calls.at(plot->illegal_call)),
                  ::testing::ContainsRegex("call it from on_batch|training is under way"));
    }
    throw std::runtime_error("planted");
  }

  std::string fit() {
    const Batches source([&](const Batches::Visitor& visit) {
      course.go_through([&](double value) {
        reach(Place::kSource);
        visit({torch::tensor(value, at::kDouble)});
      });
    });
    return error_from(
        [&] { trainer->fit(source, {.epochs = kEpochs, .validation = std::vector<Batch>(1, {torch::ones({})})}); });
  }

  Course course;
  int rank;
  std::filesystem::path file;
  at::Tensor weight;
  at::Tensor used;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<Decay> schedule;
  std::optional<Trainer> trainer;
  std::optional<Plot> plot;
  bool has_saved = false;
};

void disturb_a_run(int seed, at::Device device, const SharedRanks& ranks, const std::filesystem::path& file) {
  SCOPED_TRACE(c10::str("seed ", seed));
  const int size = ranks ? ranks->size() : 1;
  Dice dice(seed);
  const Course course(dice);
  const Split split = ranks ? kAllSplits.at(dice.below(3)) : Split::kNothing;
  const double wanted = course.weight_of_a_plain_loop(size);
  auto program = std::make_unique<Program>(course, device, ranks, split, file);
  torch::manual_seed(program->rank);
  for (int attempt = 0; attempt < 8; ++attempt) {
    program->plot.emplace(dice, size);
    EXPECT_THAT(program->fit(), ::testing::ContainsRegex("planted|no error|nothing to do"));
    program->plot.reset();
    if (!program->has_saved && dice.one_in(2)) continue;
    if (!program->has_saved) program->trainer->save(file);
    program = std::make_unique<Program>(course, device, ranks, split, file);
    torch::rand({99});
    program->trainer->load(file);
  }
  EXPECT_THAT(program->fit(), ::testing::ContainsRegex("no error|nothing to do"));
  const Gathered whole(*program);
  EXPECT_NEAR(program->weight.item<double>(), wanted, 1e-5);
  EXPECT_EQ(program->used.item<int64_t>(), kEpochs * kBatches);
}

class CallSequences : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(CallSequences);

TEST_P(CallSequences, EndAsAnUndisturbedPlainLoop) {
  const Scratch scratch;
  for (int seed = 0; seed < runs_wanted() / 5 && !HasFailure(); ++seed)
    disturb_a_run(seed, device(), nullptr, scratch / "run");
}

TEST_P(CallSequences, EndSoOnSeveralRanks) {
  const Scratch scratch;
  for (const int count : {2, 3}) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      for (int run = 0; run < runs_wanted() / 25; ++run)
        disturb_a_run((2 * run) + count, ranks->device(), ranks, scratch / "run");
    });
  }
}

}  // namespace
}  // namespace ampguard::testing
