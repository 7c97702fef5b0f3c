#include "cases/upstream/lightning_loop.h"
#include "harness/case.h"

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

  void observe_epoch(int64_t epoch) { run.observe(c10::str("weights after epoch ", epoch), layer->named_parameters()); }

  void observe_progress(const std::string& when, const NamedTensors& optimizer, double scale) {
    run.observe("optimizer " + when, optimizer);
    run.observe("scale " + when, scale);
    run.observe("steps " + when, std::ssize(run.steps()));
  }

  Run& run;
  nn::Linear layer = register_module("layer", nn::Linear(100, 20));
  nn::BatchNorm1d unused = register_module("unused", nn::BatchNorm1d(10));
  std::vector<Batch> batches;
};

void expect_the_average_and_nothing_else(Expect& expect) {
  NamedTensors mean = {{"weight", torch::zeros({}, at::kDouble)}, {"bias", torch::zeros({}, at::kDouble)}};
  for (int64_t epoch = kFirstAveraged; epoch < kEpochs; ++epoch) {
    for (const auto& item : expect.seen(c10::str("weights after epoch ", epoch))) {
      mean[item.key()] = mean[item.key()] + item->to(at::kCPU, at::kDouble) / (kEpochs - kFirstAveraged);
    }
  }
  expect.equal("average", mean, {.absolute = 1e-6});
  expect.above("steps applied", 4);
  expect.same("final weights", "average");
  for (const std::string part : {"optimizer", "scale", "steps"}) {
    expect.same(part + " after the refresh", part + " before the refresh");
  }
}

NamedTensors moments_of(torch::optim::Adam& optimizer) {
  NamedTensors moments;
  for (const at::Tensor& weight : optimizer.param_groups().front().params()) {
    auto& state = dynamic_cast<torch::optim::AdamParamState&>(*optimizer.state().at(weight.unsafeGetTensorImpl()));
    moments.insert(std::to_string(moments.size()), state.exp_avg());
  }
  return moments;
}

Arm lightning_swa(int64_t accumulate, bool validate) {
  return [=](Run& run) {
    Scenario model(run);
    torch::optim::Adam optimizer(model.layer->parameters(), kRate);
    upstream::LightningLoop loop(run, optimizer, model.training_step(), {.accumulate = accumulate});
    NamedTensors average = copies_of(model.layer->named_parameters());
    for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
      const auto averaged = static_cast<double>(epoch - kFirstAveraged);
      const double annealed = averaged > 0 ? (1 - std::cos(std::numbers::pi * averaged / 10)) / 2 : 0;
      optimizer.param_groups().front().options().set_lr(kRate + (annealed * (kSwaRate - kRate)));
      loop.train_epoch(model.batches);
      if (validate) loop.validate(model.batches.front());
      model.observe_epoch(epoch);
      for (const auto& item : model.layer->named_parameters()) {
        if (averaged >= 0) average[item.key()].lerp_(item->detach(), 1 / (averaged + 1));
      }
    }
    load_into(*model.layer, average);
    run.observe("average", average);
    run.observe("steps applied", run.steps_applied());
    model.observe_progress("before the refresh", moments_of(optimizer), loop.scale());
    loop.batch_norm_epoch(model, model.batches);
    model.observe_progress("after the refresh", moments_of(optimizer), loop.scale());
    run.observe("final weights", model.layer->named_parameters());
  };
}

Arm our_swa(int64_t accumulate, bool validate) {
  return [=](Run& run) {
    Scenario model(run);
    Adam optimizer(model.layer->named_parameters(), {.lr = kRate});
    std::optional<Trainer> trainer;
    Callbacks callbacks = run.recorder();
    callbacks.on_epoch = [&](const EpochResult& result) {
      model.observe_epoch(result.epoch);
      if (result.epoch + 1 < kEpochs) return;
      run.observe("average", trainer->average().weights());
      run.observe("steps applied", trainer->applied_steps());
      model.observe_progress("before the refresh", optimizer.state_dict(), trainer->scaler().get_scale());
    };
    trainer = Trainer(model, optimizer, model.training_step(),
                      {.precision = at::kHalf,
                       .accumulate = accumulate,
                       .swa = {{.start_epoch = kFirstAveraged, .lr = kSwaRate}},
                       .callbacks = callbacks});
    FitOptions fit{.epochs = kEpochs};
    if (validate) fit.validation = std::vector<Batch>{model.batches.front()};
    trainer->fit(model.batches, fit);
    model.observe_progress("after the refresh", optimizer.state_dict(), trainer->scaler().get_scale());
    run.observe("final weights", model.layer->named_parameters());
  };
}

void add_swa_check(Case& failure, const std::string& name, int64_t accumulate, bool validate, const Symptom& symptom) {
  Check& check = failure.add(name, Recipe::kModelled);
  check.expect = expect_the_average_and_nothing_else;
  check.reported = lightning_swa(accumulate, validate);
  check.symptom = symptom;
  check.fixed = our_swa(accumulate, validate);
}

// The model of PyTorch's recorded update_bn. It trains at rate 0, so its average is the recorded weights.
struct UsedBatchNorm {
  explicit UsedBatchNorm(const Run& run)
      : model(nn::Linear(3, 4), nn::BatchNorm1d(4), nn::ReLU(), nn::Linear(4, 2), nn::BatchNorm1d(2)) {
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
  add_swa_check(failure, "a_the_refresh_takes_no_step", /*accumulate=*/1, /*validate=*/true, kAssertion);
  add_swa_check(failure, "b_no_drift_without_validation", /*accumulate=*/1, /*validate=*/false,
                {.violates = {"final weights", "optimizer after the refresh", "steps after the refresh"}});
  add_swa_check(failure, "c_with_accumulation", /*accumulate=*/2, /*validate=*/true, kAssertion);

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
}

}  // namespace ampguard::harness
