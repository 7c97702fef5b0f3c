// Throws random schedules of faults at random configurations, and follows each with a plain fp64 model of the table
// in docs/library.md. AMPGUARD_FAULT_RUNS sets how many.
#include <torch/torch.h>

#include <random>

#include "ampguard/ampguard.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

enum class Fault { kNone, kNoLoss, kNanLoss, kVeto, kThrowsForward, kThrowsBackward, kOverflow, kNanGradient };

// A batch's gradient is `gradient`. With kOverflow it is infinite at any scale above kFittingScale.
struct Event {
  Fault fault = Fault::kNone;
  double gradient = 0;
  int64_t count = 1;
};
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
  void train(const Event& event) {
    if (event.fault == Fault::kThrowsForward || event.fault == Fault::kThrowsBackward) return;
    if (event.fault == Fault::kNone || event.fault >= Fault::kOverflow) used.push_back(event);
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
    gradient *= std::min(1.0, config.max_norm.value_or(INFINITY) / (std::abs(gradient) + 1e-6));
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
  Subject(const Configuration& config, at::Device device) {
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
        TrainerOptions{.accumulate = config.accumulate,
                       .scaler = config.scaler,
                       .scheduler = &schedule.emplace(*optimizer),
                       .on_bad_batch = BadBatchPolicy::kSilent,
                       .callbacks = {.veto = [](const Batch& /*batch*/, double value) { return value == kVetoedLoss; }},
                       .retry_overflow = config.retry});
  }

  std::optional<Loss> loss(const at::Tensor& event) {
    const auto fault = static_cast<Fault>(event[0].item<int>());
    passes += 1;
    if (fault == Fault::kNoLoss) return std::nullopt;
    if (fault == Fault::kThrowsForward) throw std::runtime_error("planted");
    const at::Tensor zero = (weight - weight.detach()).to(at::kFloat);
    zero.register_hook([fault, gradient = event[1].item<double>()](const at::Tensor& scale) {
      if (fault == Fault::kThrowsBackward) throw std::runtime_error("planted");
      if (fault == Fault::kOverflow && scale.item<double>() > kFittingScale) return scale * INFINITY;
      return scale * (fault == Fault::kNanGradient ? NAN : gradient);
    });
    const double value = fault == Fault::kVeto ? kVetoedLoss : 1;
    return Loss(zero.sum() + (fault == Fault::kNanLoss ? NAN : value), event[2].item<int64_t>());
  }

  at::Tensor weight = register_parameter("weight", torch::zeros({1}));
  at::Tensor passes = register_buffer("passes", torch::zeros({}));
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  Optimizer* ours = nullptr;
  std::optional<Decay> schedule;
  std::optional<Trainer> trainer;
};

void expect_agreement(const Subject& subject, const Fp64Model& model) {
  ASSERT_EQ(subject.trainer->applied_steps(), model.steps);
  ASSERT_EQ(subject.trainer->scaler().get_scale(), model.scale);
  ASSERT_EQ(subject.passes.item<double>(), model.kept_passes + std::ssize(model.used));
  const double spacing = subject.weight.scalar_type() == at::kFloat ? 0 : 0x1p-8;
  ASSERT_NEAR(subject.weight.item<double>(), model.weight, 1e-5 + (spacing * std::abs(model.weight)));
  if (subject.ours == nullptr) return;
  ASSERT_NEAR(subject.ours->master_weights()["weight"].item<double>(), model.weight, 1e-5);
  ASSERT_NEAR(subject.ours->ema_weights()["weight"].item<double>(), model.ema, 1e-5);
}

class FaultSchedules : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(FaultSchedules);

TEST_P(FaultSchedules, EndAsTheTableSays) {
  const Scratch scratch;
  const char* wanted = std::getenv("AMPGUARD_FAULT_RUNS");
  const int runs = wanted != nullptr ? std::stoi(wanted) : 200;
  ASSERT_GT(runs, 0);
  for (int seed = 0; seed < runs; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    Configuration config{.weight_type = std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(below(3)),
                         .stock_optimizer = below(4) == 0,
                         .adam = below(2) == 0,
                         .retry = below(3) == 0,
                         .accumulate = 1 + below(4),
                         .max_norm = std::nullopt,
                         .scaler = {.init_scale = std::exp2(below(6)),
                                    .growth_interval = 1 + below(3),
                                    .hysteresis = 1 + below(2),
                                    .max_scale = 64}};
    if (!config.stock_optimizer && below(2) == 0) config.max_norm = 0.5;
    Fp64Model model{config};
    auto subject = std::make_unique<Subject>(config, device());

    for (int batch = 0; batch < 16; ++batch) {
      SCOPED_TRACE(c10::str("seed ", seed, ", batch ", batch));
      // Sixteenths, which every type holds exactly at every scale.
      const Event event{.fault = below(2) == 0 ? Fault::kNone : static_cast<Fault>(below(8)),
                        .gradient = (below(63) - 31) / 16.0,
                        .count = 1 + below(4)};
      const at::Tensor encoded =
          torch::tensor({static_cast<double>(event.fault), event.gradient, static_cast<double>(event.count)});
      const bool throws = event.fault == Fault::kThrowsForward || event.fault == Fault::kThrowsBackward;
      ASSERT_THAT(error_from([&] { subject->trainer->train_batch({encoded}); }),
                  ::testing::HasSubstr(throws ? "planted" : "no error"));
      model.train(event);
      if (below(10) == 0) {
        subject->trainer->finish_window();
        model.finish_window();
      }
      if (below(10) == 0) {
        subject->trainer->save(scratch / "run");
        subject = std::make_unique<Subject>(config, device());
        subject->trainer->load(scratch / "run");
      }
      ASSERT_NO_FATAL_FAILURE(expect_agreement(*subject, model));
    }
  }
}

}  // namespace
}  // namespace ampguard::testing
