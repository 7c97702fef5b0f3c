// Throws random schedules of faults at random configurations, and follows each with a plain fp64 model of the table
// in docs/library/own_loop.md, in one process and on several ranks. AMPGUARD_FAULT_RUNS sets how many.
#include <torch/torch.h>

#include "ampguard/testing/dice.h"
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

enum class Fault { kNone, kNoLoss, kNanLoss, kVeto, kThrowsForward, kThrowsBackward, kOverflow, kNanGradient };

// Each element of a batch's gradient is `gradient`. kOverflow makes one infinite at any scale above kFittingScale, and
// kNanGradient makes one NaN. Which one follows from the count, so that any shard may be the only one to see it.
struct Event {
  Fault fault = Fault::kNone;
  double gradient = 0;
  int64_t count = 1;
};
constexpr int64_t kElements = 5;
constexpr double kFittingScale = 4;
constexpr double kVetoedLoss = 1000;
constexpr double kRate = 0.125;
constexpr double kRateDecay = 0.9;
constexpr double kMomentum = 0.5;
constexpr double kEmaDecay = 0.75;

struct Configuration {
  at::ScalarType weight_type;
  bool stock_optimizer;
  bool adam;
  bool retry;
  int64_t accumulate;
  std::optional<double> max_norm;
  GradScalerOptions scaler;
};

struct Fp64Model {
  // Trains on the batches that the ranks take at one time, as if they were one.
  void train(const std::vector<Event>& events) {
    for (const Event& event : events) {
      if (event.fault == Fault::kNone || event.fault >= Fault::kOverflow) used.push_back(event);
    }
    if (++slots == config.accumulate) finish_window();
  }

  bool overflows() const {
    return std::ranges::any_of(used, [&](const Event& event) {
      return event.fault == Fault::kNanGradient || (event.fault == Fault::kOverflow && scale > kFittingScale);
    });
  }

  void back_off() {
    clean = 0;
    if (++overflows_in_a_row >= config.scaler.hysteresis) scale = std::max(scale / 2, 1.0);
  }

  void finish_window() {
    const bool curable = config.retry && std::ranges::count(used, Fault::kNanGradient, &Event::fault) == 0;
    while (curable && overflows()) back_off();
    if (overflows()) {
      back_off();
    } else if (!used.empty()) {
      apply();
    }
    used.clear();
    slots = 0;
  }

  void apply() {
    double sum = 0;
    double count = 0;
    for (const Event& event : used) {
      sum += event.gradient * static_cast<double>(event.count);
      count += static_cast<double>(event.count);
    }
    double gradient = sum / count;
    gradient *=
        std::min(1.0, config.max_norm.value_or(INFINITY) / ((std::abs(gradient) * std::sqrt(kElements)) + 1e-6));
    const double rate = kRate * std::pow(kRateDecay, steps++);
    if (config.adam) {
      first += 0.1 * (gradient - first);
      second += 0.001 * ((gradient * gradient) - second);
      weight -= rate * first / (1 - std::pow(0.9, steps)) / (std::sqrt(second / (1 - std::pow(0.999, steps))) + 1e-8);
    } else {
      first = (kMomentum * first) + gradient;
      weight -= rate * first;
    }
    ema = steps == 1 ? weight : (kEmaDecay * ema) + ((1 - kEmaDecay) * weight);
    kept_passes += std::ssize(used);
    overflows_in_a_row = 0;
    if (++clean == config.scaler.growth_interval) {
      clean = 0;
      scale = std::min(scale * 2, config.scaler.max_scale);
    }
  }

  Configuration config;
  double scale = config.scaler.init_scale;
  std::vector<Event> used = {};
  int64_t slots = 0, clean = 0, overflows_in_a_row = 0, steps = 0, kept_passes = 0;
  double weight = 0, first = 0, second = 0, ema = 0;
};

struct Decay : torch::optim::LRScheduler {
  using LRScheduler::LRScheduler;
  std::vector<double> get_lrs() override { return {kRate * std::pow(kRateDecay, step_count_ + 1)}; }
};

struct Subject : torch::nn::Module {
  Subject(const Configuration& config, at::Device device, const SharedRanks& ranks, Split split) {
    to(device);
    cast_weights(*this, config.weight_type);
    if (config.stock_optimizer && config.adam) {
      optimizer = std::make_unique<torch::optim::Adam>(parameters(), kRate);
    } else if (config.stock_optimizer) {
      optimizer =
          std::make_unique<torch::optim::SGD>(parameters(), torch::optim::SGDOptions(kRate).momentum(kMomentum));
    } else if (config.adam) {
      optimizer =
          std::make_unique<Adam>(named_parameters(), AdamOptions{.lr = kRate, .max_grad_norm = config.max_norm});
    } else {
      optimizer = std::make_unique<SGD>(
          named_parameters(), SGDOptions{.lr = kRate, .momentum = kMomentum, .max_grad_norm = config.max_norm});
    }
    ours = dynamic_cast<Optimizer*>(optimizer.get());
    if (ours != nullptr) ours->enable_ema(kEmaDecay);
    trainer.emplace(
        *this, *optimizer, [this](const Batch& batch) { return loss(batch[0]); },
        with_ranks({.accumulate = config.accumulate,
                    .scaler = config.scaler,
                    .scheduler = &schedule.emplace(*optimizer),
                    .callbacks = {.veto = [](const Batch& /*batch*/, double value) { return value == kVetoedLoss; }},
                    .retry_overflow = config.retry,
                    .buffers = {{"passes", BufferRule::kMean}}},
                   ranks, split, {this}));
  }

  std::optional<Loss> loss(const at::Tensor& event) {
    const auto fault = static_cast<Fault>(event[0].item<int>());
    passes += 1;
    if (fault == Fault::kNoLoss) return std::nullopt;
    if (fault == Fault::kThrowsForward) throw std::runtime_error("planted");
    const Gathered whole(*this);
    const at::Tensor zero = (weight - weight.detach()).to(at::kFloat);
    zero.register_hook(
        [fault, gradient = event[1].item<double>(), spoiled = event[2].item<int>()](const at::Tensor& scale) {
          if (fault == Fault::kThrowsBackward) throw std::runtime_error("planted");
          at::Tensor result = scale * gradient;
          if (fault == Fault::kOverflow && scale[0].item<double>() > kFittingScale) result[spoiled] = INFINITY;
          if (fault == Fault::kNanGradient) result[spoiled] = NAN;
          return result;
        });
    const double value = fault == Fault::kVeto ? kVetoedLoss : 1;
    return Loss(zero.sum() + (fault == Fault::kNanLoss ? NAN : value), event[2].item<int64_t>());
  }

  at::Tensor weight = register_parameter("weight", torch::zeros({kElements}));
  at::Tensor passes = register_buffer("passes", torch::zeros({}));
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  Optimizer* ours = nullptr;
  std::optional<Decay> schedule;
  std::optional<Trainer> trainer;
};

void expect_agreement(const Subject& subject, const Fp64Model& model, const SharedRanks& ranks) {
  const auto each = [](double value) { return torch::full({kElements}, value, at::kDouble); };
  const Gathered whole(subject);
  EXPECT_EQ(subject.trainer->applied_steps(), model.steps);
  EXPECT_EQ(subject.trainer->scaler().get_scale(), model.scale);
  const double spacing = subject.weight.scalar_type() == at::kFloat ? 0 : 0x1p-8;
  EXPECT_TENSORS(subject.weight, each(model.weight), {.absolute = 1e-5, .relative = spacing});
  if (ranks) {
    expect_same_on_all(*ranks, model.slots == 0 ? state_of(subject) : subject.named_parameters());
  } else {
    EXPECT_EQ(subject.passes.item<double>(), model.kept_passes + std::ssize(model.used));
  }
  if (subject.ours == nullptr) return;
  EXPECT_TENSORS(subject.ours->master_weights()["weight"], each(model.weight), {.absolute = 1e-5});
  EXPECT_TENSORS(subject.ours->ema_weights()["weight"], each(model.ema), {.absolute = 1e-5});
}

bool throws(const Event& event) {
  return event.fault == Fault::kThrowsForward || event.fault == Fault::kThrowsBackward;
}

Batch batch_of(const Event& event) {
  return {torch::tensor({static_cast<double>(event.fault), event.gradient, static_cast<double>(event.count)})};
}

// Every rank draws the same numbers, and so knows what the others were given.
class Schedule : public Dice {
 public:
  using Dice::Dice;

  Configuration configuration(Split split) {
    Configuration config{.weight_type = std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(below(3)),
                         .stock_optimizer = below(4) == 0 && split == Split::kNothing,
                         .adam = below(2) == 0,
                         .retry = below(3) == 0,
                         .accumulate = 1 + below(4),
                         .max_norm = std::nullopt,
                         .scaler = {.init_scale = std::exp2(below(6)),
                                    .growth_interval = 1 + below(3),
                                    .hysteresis = 1 + below(2),
                                    .max_scale = 64}};
    if (!config.stock_optimizer && below(2) == 0) config.max_norm = 0.5;
    return config;
  }

  // About one iteration in two has a fault, however many ranks there are. Now and then all ranks get the same one.
  std::vector<Event> next_events(int ranks) {
    const bool all_alike = below(8) == 0;
    std::vector<Event> events(ranks);
    for (Event& event : events) {
      // The gradients are sixteenths, which every type holds exactly at every scale.
      event = {.fault = below(2 * ranks) > 0 ? Fault::kNone : static_cast<Fault>(below(8)),
               .gradient = (below(63) - 31) / 16.0,
               .count = 1 + below(4)};
      if (all_alike) event.fault = events[0].fault;
    }
    return events;
  }
};

void follow_schedule(int seed, at::Device device, const SharedRanks& ranks, Split split,
                     const std::filesystem::path& file) {
  const int size = ranks ? ranks->size() : 1;
  const int rank = ranks ? ranks->rank() : 0;
  Schedule schedule(seed);
  const Configuration config = schedule.configuration(split);
  Fp64Model model{config};
  auto subject = std::make_unique<Subject>(config, device, ranks, split);
  Configuration joined = config;
  joined.accumulate *= size;
  std::optional<Subject> one_process;
  if (ranks) one_process.emplace(joined, device, nullptr, Split::kNothing);
  const auto follow = [&](const std::vector<Event>& events) {
    model.train(events);
    for (size_t index = 0; one_process && index < events.size(); ++index)
      one_process->trainer->train_batch(batch_of(events[index]));
  };

  for (int batch = 0; batch < 16; ++batch) {
    SCOPED_TRACE(c10::str("seed ", seed, ", batch ", batch));
    const std::vector<Event> events = schedule.next_events(size);
    const bool fails = std::ranges::any_of(events, throws);
    EXPECT_ERROR(fails ? "planted" : "no error", subject->trainer->train_batch(batch_of(events[rank])));
    if (!fails) follow(events);
    if (schedule.below(10) == 0) {
      subject->trainer->finish_window();
      model.finish_window();
      if (one_process) one_process->trainer->finish_window();
    }
    if (schedule.below(10) == 0) {
      subject->trainer->save(file);
      subject = std::make_unique<Subject>(config, device, ranks, split);
      subject->trainer->load(file);
    }
    expect_agreement(*subject, model, ranks);
    if (!ranks && ::testing::Test::HasFailure()) return;
  }
  if (!ranks) return;

  SCOPED_TRACE(c10::str("seed ", seed, ", as one rank after another runs out of data"));
  for (int without_data = 1; without_data < size; ++without_data) {
    std::vector<Event> events = schedule.next_events(size);
    for (int each = 0; each < size; ++each) {
      if (each < without_data || throws(events[each])) events[each].fault = Fault::kNoLoss;
    }
    if (rank >= without_data) subject->trainer->train_batch(batch_of(events[rank]));
    follow(events);
  }
  subject->trainer->finish_data();
  expect_agreement(*subject, model, ranks);
  const Gathered whole(*subject);
  EXPECT_EQ(subject->trainer->scaler().state(), one_process->trainer->scaler().state());
  const double spacing = config.weight_type == at::kFloat ? 0 : 0x1p-7;
  EXPECT_TENSORS(subject->weight, one_process->weight, {.absolute = 1e-5, .relative = spacing});
}

class FaultSchedules : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(FaultSchedules);

TEST_P(FaultSchedules, EndAsTheTableSays) {
  const Scratch scratch;
  for (int seed = 0; seed < runs_wanted() && !HasFailure(); ++seed) {
    follow_schedule(seed, device(), nullptr, Split::kNothing, scratch / "run");
  }
}

TEST_P(FaultSchedules, EndOnSeveralRanksAsInOneProcess) {
  const Scratch scratch;
  for (const int count : {2, 3, 4}) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      for (int run = 0; run < std::max(runs_wanted() / 10, 3); ++run) {
        follow_schedule((run * 3) + count, ranks->device(), ranks, kAllSplits.at(run % 3), scratch / "run");
      }
    });
  }
}

}  // namespace
}  // namespace ampguard::testing
