#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"
#include "harness/ways.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kEpochs = 10;
constexpr int64_t kFirstAveraged = 7;
constexpr double kRate = 0.1;
constexpr double kSwaRate = 0.01;
const Symptom kAssertion = {.error = "No inf checks were recorded for this optimizer."};

// The report's model. Its BatchNorm is never used, but being there is enough to add the last epoch.
struct Scenario : nn::Module {
  explicit Scenario(Run& its_run) : run(its_run) {
    to(run.device());
    for (const at::Tensor& rows : torch::randn({4, 100}).to(run.device()).split(2)) batches.push_back({rows});
  }

  LossFunction training_step() {
    return [this](const Batch& batch) { return layer(batch[0]).sum(); };
  }

  void observe_what_is_averaged(int64_t epoch) {
    if (epoch >= kFirstAveraged) run.observe(c10::str("weights of epoch ", epoch), layer->named_parameters());
  }

  void observe_progress(const std::string& when, torch::optim::Optimizer& optimizer, double scale) {
    run.observe("optimizer " + when, optimizer_state(optimizer));
    run.observe("scale " + when, scale);
    run.observe("steps " + when, run.steps_applied());
  }

  Run& run;
  nn::Linear layer = register_module("layer", nn::Linear(100, 20));
  nn::BatchNorm1d unused = register_module("unused", nn::BatchNorm1d(10));
  std::vector<Batch> batches;
};

void expect_the_average_and_nothing_else(Expect& expect) {
  NamedTensors mean = {{"weight", torch::zeros({}, at::kDouble)}, {"bias", torch::zeros({}, at::kDouble)}};
  for (int64_t epoch = kFirstAveraged; epoch < kEpochs; ++epoch) {
    for (const auto& item : expect.seen(c10::str("weights of epoch ", epoch))) {
      mean[item.key()] = mean[item.key()] + item->to(at::kCPU, at::kDouble) / (kEpochs - kFirstAveraged);
    }
  }
  expect.equal("average", mean, {.absolute = 1e-6});
  expect.above("steps before the refresh", 4);
  expect.same("final weights", "average");
  for (const std::string part : {"optimizer", "scale", "steps"}) {
    expect.same(part + " after the refresh", part + " before the refresh");
  }
}

struct Settings {
  int64_t accumulate = 1;
  bool validate = true;
};

void lightning_swa(Run& run, const Settings& settings) {
  Scenario model(run);
  torch::optim::Adam optimizer(model.layer->parameters(), kRate);
  upstream::LightningLoop loop(run, optimizer, model.training_step(), {.accumulate = settings.accumulate});
  NamedTensors average = copies_of(model.layer->named_parameters());
  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    // Lightning averages the weights that an epoch begins with, and we those that it ends with.
    model.observe_what_is_averaged(epoch);
    for (const auto& item : model.layer->named_parameters()) {
      if (epoch >= kFirstAveraged) average[item.key()].lerp_(item->detach(), 1.0 / (epoch + 1 - kFirstAveraged));
    }
    loop.train_epoch(model.batches);
    if (settings.validate) loop.validate(model.batches.front());
    const double annealed =
        (1 - std::cos(std::numbers::pi * std::max<int64_t>(epoch + 1 - kFirstAveraged, 0) / 10)) / 2;
    optimizer.param_groups().front().options().set_lr(std::lerp(kRate, kSwaRate, annealed));
  }
  load_into(*model.layer, average);
  run.observe("average", average);
  model.observe_progress("before the refresh", optimizer, loop.scale());
  loop.batch_norm_epoch(model, model.batches);
  model.observe_progress("after the refresh", optimizer, loop.scale());
  run.observe("final weights", model.layer->named_parameters());
}

void trainers_swa(Run& run, const WayIn& way, const Settings& settings) {
  Scenario model(run);
  const auto optimizer = way.adam(*model.layer, kRate);
  std::optional<Trainer> trainer;
  const auto on_epoch = [&](const EpochResult& result) {
    model.observe_what_is_averaged(result.epoch);
    if (result.epoch + 1 < kEpochs) return;
    const NamedTensors& average = trainer->average().weights();
    // Of a torch::optim optimizer's model, every parameter is averaged, under the model's name for it.
    const std::string prefix = way.stock ? "layer." : "";
    run.observe("average", {{"weight", average[prefix + "weight"]}, {"bias", average[prefix + "bias"]}});
    model.observe_progress("before the refresh", *optimizer, trainer->scaler().get_scale());
  };
  trainer = trainer_for(run, model, *optimizer, model.training_step(),
                        {.precision = at::kHalf,
                         .accumulate = settings.accumulate,
                         .swa = {{.start_epoch = kFirstAveraged, .lr = kSwaRate}},
                         .callbacks = {.on_epoch = on_epoch}});
  FitOptions fit{.epochs = kEpochs};
  if (settings.validate) fit.validation = std::vector<Batch>{model.batches.front()};
  trainer->fit(model.batches, fit);
  model.observe_progress("after the refresh", *optimizer, trainer->scaler().get_scale());
  run.observe("final weights", model.layer->named_parameters());
}

// The report's own calls, in which the scaler's step follows the refresh.
void swa_by_hand(Run& run, const WayIn& way, const Settings& settings) {
  Scenario model(run);
  const auto optimizer = way.adam(*model.layer, kRate);
  Loop loop(run, way, model, *optimizer, model.training_step(),
            {.precision = at::kHalf, .accumulate = settings.accumulate});
  WeightAverage average;
  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    loop.train_epoch(model.batches);
    if (settings.validate) optimizer->zero_grad();
    model.observe_what_is_averaged(epoch);
    if (epoch >= kFirstAveraged) average.update(model.layer->named_parameters());
  }
  load_into(*model.layer, average.weights());
  run.observe("average", average.weights());
  model.observe_progress("before the refresh", *optimizer, loop.scale());
  refresh_batch_norm(model, model.batches, [&](const Batch& batch) { return loop.forward(batch).has_value(); });
  loop.step_by_hand();
  model.observe_progress("after the refresh", *optimizer, loop.scale());
  run.observe("final weights", model.layer->named_parameters());
}

void add_swa_check(Case& failure, const std::string& name, const Settings& settings, const Symptom& symptom) {
  Check& check = failure.add(name, Recipe::kModelled);
  check.expect = expect_the_average_and_nothing_else;
  check.reported = [=](Run& run) { lightning_swa(run, settings); };
  check.symptom = symptom;
  fix_by_every_way(check,
                   [=](Run& run, const WayIn& way) { (way.by_hand ? swa_by_hand : trainers_swa)(run, way, settings); });
}

// The model of PyTorch's recorded update_bn. It trains at rate 0, so its average is the recorded weights.
struct UsedBatchNorm {
  explicit UsedBatchNorm(const Run& run)
      : model{nn::Linear(3, 4), nn::BatchNorm1d(4), nn::ReLU(), nn::Linear(4, 2), nn::BatchNorm1d(2)} {
    load_into(*model, to_tensors(recorded()["params"]));
    load_into(*model, to_tensors(recorded()["buffers_before"]));
    model->to(run.device());
    for (const Json& rows : recorded()["batches"]) batches.push_back({to_tensor(rows).to(run.device())});
  }

  static const Json& recorded() {
    static const Json kRecorded = load_reference("swa.json")["update_bn"];
    return kRecorded;
  }

  LossFunction training_step() {
    return [this](const Batch& batch) { return model->forward(batch[0]).to(at::kFloat).square().mean(); };
  }

  nn::Sequential model;
  std::vector<Batch> batches;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lightning-AI/pytorch-lightning/issues/17245",
      .symptom =
          "Weight averaging under fp16 crashes in its last epoch: \"No inf checks were recorded for this optimizer.\"",
      .cause =
          "That epoch refreshes BatchNorm with no backward pass, but the loop still steps the scaler. If the last "
          "gradients were never dropped, it applies them to the averaged weights instead."};
  add_swa_check(failure, "a_the_refresh_takes_no_step", {}, kAssertion);
  const Symptom drift = {.violates = {"final weights", "optimizer after the refresh", "steps after the refresh"}};
  add_swa_check(failure, "b_no_drift_without_validation", {.validate = false}, drift);
  add_swa_check(failure, "c_with_accumulation", {.accumulate = 2}, kAssertion);

  // Each with its spacing at 1. Inputs, weights and outputs of both layers are rounded to it.
  static constexpr std::array kPrecisions = {std::pair(at::kBFloat16, 0x1p-7), std::pair(at::kHalf, 0x1p-10)};
  const auto statistics_in = [](at::ScalarType precision) { return c10::str("statistics in ", precision); };
  Check& statistics = failure.add("d_statistics_match_pytorch", Recipe::kModelled);
  statistics.expect = [=](Expect& expect) {
    for (const auto& [precision, spacing] : kPrecisions) {
      expect.equal(statistics_in(precision), to_tensors(UsedBatchNorm::recorded()["buffers_after"]),
                   {.absolute = spacing, .relative = spacing});
    }
  };
  statistics.reported = [=](Run& run) {
    for (const auto& [precision, spacing] : kPrecisions) {
      UsedBatchNorm data(run);
      torch::optim::SGD optimizer(data.model->parameters(), 0);
      upstream::LightningLoop loop(run, optimizer, data.training_step(), {.precision = precision});
      loop.train_epoch(data.batches);
      loop.validate(data.batches.front());
      loop.batch_norm_epoch(*data.model, data.batches);
      run.observe(statistics_in(precision), data.model->named_buffers());
    }
  };
  statistics.symptom = kAssertion;
  statistics.fixed = [=](Run& run) {
    for (const auto& [precision, spacing] : kPrecisions) {
      UsedBatchNorm data(run);
      SGD optimizer(data.model->named_parameters(), {.lr = 0});
      Trainer(*data.model, optimizer, data.training_step(),
              {.precision = precision, .swa = SwaOptions{}, .callbacks = run.recorder()})
          .fit(data.batches, {.epochs = 3});
      run.observe(statistics_in(precision), data.model->named_buffers());
    }
  };
  const auto own_calls = [=](Run& run) {
    for (const auto& [precision, spacing] : kPrecisions) {
      UsedBatchNorm data(run);
      SGD optimizer(data.model->named_parameters(), {.lr = 0});
      Loop loop(run, {.by_hand = true}, *data.model, optimizer, data.training_step(), {.precision = precision});
      loop.train_epoch(data.batches);
      optimizer.zero_grad();
      refresh_batch_norm(*data.model, data.batches,
                         [&](const Batch& batch) { return loop.forward(batch).has_value(); });
      loop.step_by_hand();
      run.observe(statistics_in(precision), data.model->named_buffers());
    }
  };
  statistics.also.push_back({.name = "the report's own calls", .arm = own_calls});
}

}  // namespace ampguard::harness
