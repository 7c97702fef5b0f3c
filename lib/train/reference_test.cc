// Replays PyTorch's recorded results. AMPGUARD_REFERENCE_DIR names another set from the same generator.
#include "ampguard/testing/reference.h"

#include <torch/torch.h>

#include <cstdlib>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/forecaster.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

constexpr Tolerance kFp32 = {.absolute = 1e-6, .relative = 1e-5};

class Reference : public LibraryTest {
 protected:
  static Json load(const std::string& file) {
    const char* folder = std::getenv("AMPGUARD_REFERENCE_DIR");
    return load_reference(file, folder != nullptr ? folder : kReferenceFolder);
  }

  static GradScalerOptions scaler_options(const Json& config) {
    return {.init_scale = config["init_scale"],
            .growth_factor = config["growth_factor"],
            .backoff_factor = config["backoff_factor"],
            .growth_interval = config["growth_interval"]};
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Reference);

TEST_P(Reference, LossScale) {
  const Json file = load("loss_scale.json");
  for (const Json& entry : file["cases"]) {
    const at::Tensor weight = torch::zeros({1}, device()).requires_grad_();
    SGD optimizer({{"weight", weight}});
    GradScalerOptions options = scaler_options(entry["config"]);
    options.min_scale = std::numeric_limits<float>::min();
    GradScaler scaler(device(), options);
    // PyTorch has no floor, and goes on down to 0.
    for (size_t step = 0; step < entry["scale"].size() && entry["scale"][step] >= options.min_scale; ++step) {
      weight.mutable_grad() = torch::full_like(weight, entry["found_inf"][step] == 1 ? INFINITY : 0);
      scaler.step(optimizer);
      scaler.update();
      ASSERT_EQ(scaler.get_scale(), entry["scale"][step].get<double>()) << entry["name"] << step;
      ASSERT_EQ(scaler.state().clean_streak, entry["growth_tracker"][step].get<int64_t>()) << entry["name"] << step;
    }
  }
}

template <class Options>
Options adam_options(const Json& given, std::optional<double> max_norm) {
  return {.lr = given["lr"],
          .betas = given["betas"],
          .eps = given["eps"],
          .weight_decay = given["weight_decay"],
          .amsgrad = given["amsgrad"],
          .maximize = given["maximize"],
          .max_grad_norm = max_norm};
}

std::unique_ptr<Optimizer> make_optimizer(const Json& entry, const NamedTensors& weights) {
  const Json& given = entry["options"];
  const auto max_norm = entry["max_norm"].is_null() ? std::nullopt : std::optional(entry["max_norm"].get<double>());
  if (entry["optimizer"] == "Adam") return std::make_unique<Adam>(weights, adam_options<AdamOptions>(given, max_norm));
  if (entry["optimizer"] == "AdamW")
    return std::make_unique<AdamW>(weights, adam_options<AdamWOptions>(given, max_norm));
  return std::make_unique<SGD>(weights, SGDOptions{.lr = given["lr"],
                                                   .momentum = given["momentum"],
                                                   .dampening = given["dampening"],
                                                   .weight_decay = given["weight_decay"],
                                                   .nesterov = given["nesterov"],
                                                   .maximize = given["maximize"],
                                                   .max_grad_norm = max_norm});
}

TEST_P(Reference, Optimizers) {
  const Json file = load("optimizers.json");
  for (const bool unscale_first : {false, true}) {
    for (const Json& entry : file["cases"]) {
      NamedTensors weights;
      for (const Json& initial : file["initial_params"]) {
        weights.insert(std::to_string(weights.size()), to_tensor(initial).to(device()).requires_grad_());
      }
      const std::unique_ptr<Optimizer> optimizer = make_optimizer(entry, weights);
      GradScaler scaler(device(), scaler_options(file["scaler"]));
      for (size_t step = 0; step < entry["steps"].size(); ++step) {
        SCOPED_TRACE(c10::str(entry["name"], " step ", step));
        const Json& expected = entry["steps"][step];
        for (size_t index = 0; index < weights.size(); ++index) {
          weights[index]->mutable_grad() =
              to_tensor(file["scaled_grads"][step][index]).to(device()) / expected["scale_before"].get<double>();
        }
        if (unscale_first) scaler.unscale(*optimizer);
        const StepResult result = scaler.step(*optimizer);
        scaler.update();
        EXPECT_EQ(result.applied(), !expected["skipped"]);
        EXPECT_EQ(result.scale(), expected["scale_before"].get<double>());
        EXPECT_EQ(scaler.get_scale(), expected["scale_after"].get<double>());
        EXPECT_TENSORS(torch::tensor(result.grad_norm()), torch::tensor(to_number(expected["total_norm"])), kFp32);
        for (size_t index = 0; index < weights.size(); ++index) {
          EXPECT_TENSORS(weights[index].value(), to_tensor(expected["params"][index]), kFp32);
        }
      }
    }
  }
}

TEST_P(Reference, Averages) {
  const Json file = load("swa.json");
  for (const Json& entry : file["averages"]) {
    const auto decay = entry["decay"].is_null() ? std::nullopt : std::optional(entry["decay"].get<double>());
    WeightAverage average(decay);
    nn::Linear model(3, 2);
    model->to(device());
    SGD still(model->named_parameters(), {.lr = 0});
    still.enable_ema(decay.value_or(0));
    for (size_t update = 0; update < file["snapshots"].size(); ++update) {
      const NamedTensors expected = to_tensors(entry["after_update"][update]);
      load_into(*model, to_tensors(file["snapshots"][update]));
      average.update(model->named_parameters());
      EXPECT_TENSORS(average.weights(), expected, kFp32);
      if (!decay) continue;
      model->bias.mutable_grad() = torch::ones_like(model->bias);
      still.step();
      EXPECT_TENSORS(still.ema_weights(), expected, kFp32);
    }
  }
}

TEST_P(Reference, SwaLearningRates) {
  const Json file = load("swa.json");
  for (const Json& entry : file["swalr"]) {
    nn::Linear model(1, 1);
    model->to(device());
    SGD optimizer(model->named_parameters(), {.lr = entry["initial_lr"]});
    std::vector<double> rates;
    const auto loss = [&](const Batch& batch) {
      rates.push_back(optimizer.param_groups()[0].options().get_lr());
      return model(batch[0]).sum();
    };
    const SwaOptions swa{.lr = entry["swa_lr"].get<double>(),
                         .anneal_epochs = entry["anneal_epochs"],
                         .annealing = entry["strategy"] == "cos" ? Annealing::kCosine : Annealing::kLinear};
    Trainer(*model, optimizer, loss, {.swa = swa})
        .fit(std::vector<Batch>{{torch::ones({1}, device())}}, {.epochs = std::ssize(entry["lr"])});
    EXPECT_THAT(rates, ::testing::Pointwise(::testing::DoubleNear(1e-12), entry["lr"].get<std::vector<double>>()));
  }
}

TEST_P(Reference, BatchNormRefresh) {
  const Json entry = load("swa.json")["update_bn"];
  nn::Sequential model(nn::Linear(3, 4), nn::BatchNorm1d(4), nn::ReLU(), nn::Linear(4, 2), nn::BatchNorm1d(2));
  load_into(*model, to_tensors(entry["params"]));
  load_into(*model, to_tensors(entry["buffers_before"]));
  model->to(device());
  model->eval();
  std::vector<Batch> batches;
  for (const Json& rows : entry["batches"]) batches.push_back({to_tensor(rows).to(device())});
  batches.insert(batches.begin() + 1, {torch::full({2, 3}, NAN, device())});

  EXPECT_EQ(refresh_batch_norm(*model, batches, [&](const Batch& batch) { return model->forward(batch[0]).defined(); }),
            4);
  EXPECT_TENSORS(model->named_buffers(), to_tensors(entry["buffers_after"]), kFp32);
  EXPECT_TENSORS(model->forward(batches[0][0]), to_tensor(entry["eval_output"]), kFp32);
  EXPECT_EQ(model[1]->as<nn::BatchNorm1d>()->options.momentum(), 0.1);
}

TEST_P(Reference, LstmRegression) {
  const Json file = load("lstm_mse.json");
  for (const Json& entry : file["cases"]) {
    for (const auto& [precision, key] : {std::pair(at::kFloat, "grads"), std::pair(at::kHalf, "unscaled_grads")}) {
      SCOPED_TRACE(c10::str(entry["name"], precision));
      const Json& expected = entry[precision == at::kHalf ? "fp16" : "fp32"];
      Forecaster model(entry, device());
      SGD optimizer(model.named_parameters(), {.lr = 0});
      GradScaler scaler(device(), {.enabled = precision == at::kHalf});
      for (bool applied = false; !applied; scaler.update()) {
        optimizer.zero_grad();
        std::optional<Autocast> autocast(std::in_place, device(), precision);
        const at::Tensor loss = torch::mse_loss(model.forward(model.batch[0]), model.batch[1]);
        autocast.reset();
        scaler.scale(loss).backward();
        scaler.unscale(optimizer);
        applied = scaler.step(optimizer).applied();
      }
      const NamedTensors gradients = to_tensors(expected[key]);
      const auto largest = nn::utils::parameters_to_vector(gradients.values()).abs().max().item<double>();
      const Tolerance tolerance = precision == at::kHalf ? Tolerance{.absolute = largest / 100} : Tolerance{1e-4, 1e-4};
      EXPECT_TENSORS(gradients_of(model), gradients, tolerance);
    }
  }
}

struct Recognizer : nn::Module {
  at::Tensor forward(const at::Tensor& input, const at::Tensor& lengths) {
    const at::Tensor maps = torch::max_pool2d(conv2(conv1(input.unsqueeze(1)).relu()).relu(), 2, 2, 0, 1, true);
    const auto packed = nn::utils::rnn::pack_padded_sequence(maps.transpose(1, 2).flatten(2), lengths, true);
    const auto states = std::get<0>(lstm->forward_with_packed_input(packed));
    return head(projection(std::get<0>(nn::utils::rnn::pad_packed_sequence(states, true, 0, maps.size(2)))).tanh())
        .log_softmax(-1);
  }

  nn::Conv2d conv1 = register_module("conv1", nn::Conv2d(nn::Conv2dOptions(1, 3, 3).padding(1)));
  nn::Conv2d conv2 = register_module("conv2", nn::Conv2d(nn::Conv2dOptions(3, 3, 3).padding(1)));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(9, 3).batch_first(true).bidirectional(true)));
  nn::Linear projection = register_module("projection", nn::Linear(6, 4));
  nn::Linear head = register_module("head", nn::Linear(4, 4));
};

TEST_P(Reference, PackedLstmOverReplicas) {
  const Json file = load("blstm_ctc.json");
  Recognizer model;
  model.to(device(), at::kDouble);
  load_into(model, to_tensors(file["params"], at::kDouble));
  const auto factory = [] {
    auto copy = std::make_shared<Recognizer>();
    return Replica{copy, [copy](const Tensors& in) { return Tensors{copy->forward(in[0], in[1])}; }};
  };
  DataParallel parallel(model, factory, std::vector(3, device()), {.inputs = {{}, {.stays = true}}});
  const auto lengths = file["encoded_lengths"].get<std::vector<int64_t>>();
  for (const Json& entry : file["cases"]) {
    const at::Tensor log_probs = parallel.forward({to_tensor(file["input"], at::kDouble), torch::tensor(lengths)})[0];
    EXPECT_TENSORS(log_probs, to_tensor(file["log_probs"], at::kDouble), {.absolute = 1e-10});
    Tensors targets;
    std::vector<int64_t> target_lengths;
    for (const Json& target : entry["targets"]) {
      target_lengths.push_back(targets.emplace_back(torch::tensor(target.get<std::vector<int64_t>>())).numel());
    }
    model.zero_grad();
    torch::ctc_loss(log_probs.transpose(0, 1), torch::cat(targets).to(device()), lengths, target_lengths, 0,
                    at::Reduction::Mean, /*zero_infinity=*/true)
        .backward();
    EXPECT_TENSORS(gradients_of(model), to_tensors(entry["grads"], at::kDouble), {.absolute = 1e-10});
  }
}

}  // namespace
}  // namespace ampguard::testing
