#include "ampguard/nn/data_parallel.h"

#include <torch/torch.h>

#include <latch>
#include <thread>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

constexpr Tolerance kClose = {.absolute = 1e-5, .relative = 1e-5};

class Replicating : public LibraryTest {
 protected:
  // `make` builds a module and `forward` runs one.
  template <class Make, class Forward>
  static DataParallel parallel_of(nn::Module& model, int replicas, Make make, Forward forward,
                                  const DataParallelOptions& options = {}) {
    model.to(device());
    const auto factory = [&] {
      auto module = make();
      return Replica{module.ptr(), [module, forward](const Tensors& in) mutable { return forward(module, in); }};
    };
    return {model, factory, devices_in_turn(device(), replicas), options};
  }

  static nn::Linear linear() { return nn::Linear(3, 2); }
  static constexpr auto kPlain = [](auto& module, const Tensors& in) { return Tensors{module->forward(in[0])}; };
  static at::Tensor rows(int64_t count) { return torch::randn({count, 3}).to(device()); }

  // Compares outputs and gradients between the replicas and the model itself.
  static void expect_same(nn::Module& model, const std::function<at::Tensor()>& replicated,
                          const std::function<at::Tensor()>& direct, const Tolerance& tolerance = kClose) {
    const auto results_of = [&](const std::function<at::Tensor()>& forward) {
      model.zero_grad();
      const at::Tensor output = forward();
      output.square().sum().backward();
      NamedTensors results = gradients_of(model);
      results.insert("output", output);
      return results;
    };
    EXPECT_TENSORS(results_of(replicated), results_of(direct), tolerance);
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Replicating);

TEST_P(Replicating, RefusesToSplitALayerThatTakesTimeFirstAlongTime) {
  const auto lstm = [] { return nn::LSTM(3, 2); };
  const auto run = [](nn::LSTM& module, const Tensors& in) { return Tensors{std::get<0>(module->forward(in[0]))}; };
  const auto transposed = [&](nn::LSTM& module, const Tensors& in) {
    return Tensors{run(module, {in[0].transpose(0, 1)})[0].transpose(0, 1)};
  };
  nn::LSTM model = lstm();
  const at::Tensor input = rows(18).view({6, 3, 3});
  EXPECT_ERROR("would split the batch along time", parallel_of(*model, 2, lstm, run).forward({input}));
  const DataParallelOptions time_first = {.inputs = {{.axis = 1}}, .outputs = {{.axis = 1}}};
  EXPECT_TENSORS(parallel_of(*model, 2, lstm, run, time_first).forward({input})[0], run(model, {input})[0], kClose);
  EXPECT_TENSORS(parallel_of(*model, 2, lstm, transposed).forward({input})[0], transposed(model, {input})[0], kClose);

  const auto encoder = [] {
    return nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(3, 1).dim_feedforward(2));
  };
  EXPECT_ERROR("would split the batch along time", parallel_of(*encoder(), 2, encoder, kPlain).forward({input}));
}

// The output is the mask, and so must the input's gradient be.
TEST_P(Replicating, RecomputesTheSameDropoutOnASharedDevice) {
  const auto dropout = [] { return nn::Dropout(0.5); };
  nn::Dropout model = dropout();
  DataParallel parallel = parallel_of(*model, 4, dropout, [](nn::Dropout& module, const Tensors& in) {
    const auto block = [&module](const Tensors& own) {
      // This gives the other replicas every chance to draw in between.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return Tensors{module->forward(own[0])};
    };
    return recompute(*module, block, in);
  });
  const at::Tensor input = torch::ones({4, 64}, device()).requires_grad_();
  const at::Tensor output = parallel.forward({input})[0];
  output.sum().backward();
  EXPECT_TENSORS(input.grad(), output);

  const at::Tensor disturbed = recompute(*model,
                                         [&, is_first = true](const Tensors& own) mutable {
                                           if (std::exchange(is_first, false))
                                             std::jthread([] { torch::rand({9}, device()); });
                                           return Tensors{model->forward(own[0])};
                                         },
                                         {input})[0];
  EXPECT_ERROR("another thread drew from the same generator", disturbed.sum().backward());
}

TEST_P(Replicating, FollowsTheModelThroughStepsEditsAndUnevenBatches) {
  nn::Linear model = linear();
  DataParallel parallel = parallel_of(*model, 3, linear, kPlain);
  SGD optimizer(model->named_parameters(), {.lr = 0.01});
  for (const int64_t count : {1, 7, 2, 0, 3}) {
    const at::Tensor input = rows(count);
    for (int pass = 0; pass < 2; ++pass) {
      {
        const at::NoGradGuard no_grad;
        EXPECT_FALSE(parallel.forward({input})[0].requires_grad());
      }
      expect_same(*model, [&] { return parallel.forward({input})[0]; }, [&] { return model(input); });
      model->bias.data() += 1;
    }
    optimizer.step();
    model->weight.requires_grad_(count != 7);
  }
  cast_weights(*model, at::kHalf);
  const at::Tensor narrow = rows(4).to(at::kHalf);
  expect_same(
      *model, [&] { return parallel.forward({narrow})[0]; }, [&] { return model(narrow); },
      {.relative_l2_error = 0x1p-9});
}

TEST_P(Replicating, PadsTimeMajorSequencesInAnyOrderOfLength) {
  const auto make = [] { return nn::LSTM(3, 2); };
  const auto forward = [](nn::LSTM& lstm, const Tensors& in) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(in[0], in[1], false, /*enforce_sorted=*/false);
    return Tensors{
        std::get<0>(nn::utils::rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed))))};
  };
  nn::LSTM model = make();
  DataParallel parallel = parallel_of(
      *model, 3, make, forward, {.inputs = {{.axis = 1}, {.stays = true}}, .outputs = {{.axis = 1, .pad = true}}});
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{1, 2, 1, 4, 3}, {2, 5}}) {
    const Tensors inputs = {torch::randn({6, std::ssize(lengths), 3}).to(device()), torch::tensor(lengths)};
    expect_same(*model, [&] { return parallel.forward(inputs)[0]; }, [&] { return forward(model, inputs)[0]; });
  }
}

TEST_P(Replicating, KeepsTiedParametersTied) {
  const auto make = [] {
    const nn::Linear shared(3, 3);
    return nn::Sequential(shared, nn::Tanh(), shared);
  };
  nn::Sequential model = make();
  DataParallel parallel = parallel_of(*model, 2, make, kPlain);
  const at::Tensor input = rows(4);
  expect_same(*model, [&] { return parallel.forward({input})[0]; }, [&] { return model->forward(input); });
}

TEST_P(Replicating, AllowsTwoForwardPassesBeforeOneBackward) {
  nn::Linear model = linear();
  DataParallel parallel = parallel_of(*model, 2, linear, kPlain);
  const at::Tensor a = rows(4).requires_grad_();
  const at::Tensor b = rows(4).requires_grad_();
  expect_same(
      *model, [&] { return parallel.forward({a})[0] * parallel.forward({b})[0]; }, [&] { return model(a) * model(b); });
}

TEST_P(Replicating, SplitsEachInputAndJoinsEachOutputOnItsOwnAxis) {
  const auto make = [] { return nn::GRU(nn::GRUOptions(2, 3).num_layers(2).batch_first(true)); };
  const auto forward = [](nn::GRU& gru, const Tensors& in) {
    const auto [states, last] =
        gru->forward_with_packed_input(nn::utils::rnn::pack_padded_sequence(in[0], in[1], true), in[2]);
    return Tensors{std::get<0>(nn::utils::rnn::pad_packed_sequence(states, true)) * in[3], last, last.mean()};
  };
  nn::GRU model = make();
  DataParallelOptions options{.inputs = {{}, {.stays = true}, {.axis = 1}, {.axis = std::nullopt}},
                              .outputs = {{.pad = true}, {.axis = -2}, {.axis = std::nullopt}}};
  DataParallel parallel = parallel_of(*model, 3, make, forward, options);
  const Tensors inputs = {torch::randn({4, 5, 2}, device()), torch::tensor({5, 4, 2, 1}),
                          torch::randn({2, 4, 3}, device()), torch::randn({3}, device())};
  for (size_t output = 0; output < 3; ++output) {
    expect_same(
        *model, [&] { return parallel.forward(inputs)[output]; }, [&] { return forward(model, inputs)[output]; });
  }
  options.outputs[0].pad = false;
  EXPECT_ERROR("set its layout's pad", parallel_of(*model, 3, make, forward, options).forward(inputs));
}

TEST_P(Replicating, BringsEveryReplicasStatisticsBack) {
  const auto make = [] { return nn::BatchNorm1d(1); };
  nn::BatchNorm1d model = make();
  DataParallel parallel = parallel_of(*model, 2, make, kPlain);
  const at::Tensor input = torch::tensor({0.0F, 2.0F, 10.0F, 12.0F}).view({4, 1}).to(device());
  parallel.forward({input});
  EXPECT_NEAR(model->running_mean.item<double>(), 0.6, 1e-6);
  EXPECT_EQ(model->num_batches_tracked.item<int64_t>(), 1);

  refresh_batch_norm(*model, std::vector<Batch>{{input}},
                     [&](const Batch& batch) { return !parallel.forward(batch).empty(); });
  EXPECT_EQ(model->running_mean.item<double>(), 6);
  model->eval();
  EXPECT_TENSORS(parallel.forward({input})[0], model(input), kClose);
}

TEST_P(Replicating, RunsReplicasAtOnceUnderTheCallersAutocast) {
  nn::Linear model = linear();
  std::latch all_started(3);
  DataParallel parallel = parallel_of(*model, 3, linear, [&](nn::Linear& module, const Tensors& in) {
    all_started.arrive_and_wait();
    const at::Tensor output = module(in[0]);
    EXPECT_EQ(output.scalar_type(), at::kBFloat16);
    EXPECT_EQ(output.sum().scalar_type(), at::kFloat);
    return Tensors{output};
  });
  const Autocast bf16(device(), at::kBFloat16);
  parallel.forward({rows(3)});
}

TEST_P(Replicating, NoReplicaServesAStaleCast) {
  nn::Linear model = linear();
  DataParallel parallel = parallel_of(*model, 2, linear, kPlain);
  const at::NoGradGuard no_grad;
  const Autocast fp16(device(), at::kHalf);
  for (const double bias : {1, 2}) {
    model->bias.fill_(bias);
    EXPECT_TENSORS(parallel.forward({rows(2) * 0})[0], torch::full({2, 2}, bias));
  }
}

TEST_P(Replicating, BuildingReplicasUsesNoRandomNumbers) {
  nn::Linear model = linear();
  torch::manual_seed(1);
  const at::Tensor expected = torch::rand({2});
  torch::manual_seed(1);
  parallel_of(*model, 2, linear, kPlain);
  EXPECT_TENSORS(torch::rand({2}), expected);
}

TEST_P(Replicating, NamesWhatIsWrong) {
  nn::Linear model = linear();
  EXPECT_ERROR("devices must not be empty", parallel_of(*model, 0, linear, kPlain));
  EXPECT_ERROR("'weight' is [2, 3] in the model, but [2, 4]",
               parallel_of(*model, 1, [] { return nn::Linear(4, 2); }, kPlain));
  EXPECT_ERROR("must build a new module", parallel_of(*model, 1, [&] { return model; }, kPlain));
  DataParallel parallel = parallel_of(*model, 2, linear, [](nn::Linear& module, const Tensors& in) {
    TORCH_CHECK(in[0].size(0) == 2, "the second replica threw");
    return Tensors{module(in[0])};
  });
  EXPECT_ERROR("input 1 has 5 rows", parallel.forward({rows(4), rows(5)}));
  EXPECT_ERROR("the second replica threw", parallel.forward({rows(3)}));
  EXPECT_EQ(parallel.forward({rows(4)})[0].size(0), 4);
}

TEST_P(Replicating, BringsBackSparseGradientsAndWritesToWeights) {
  const auto make = [] { return nn::Embedding(nn::EmbeddingOptions(3, 4).max_norm(1).sparse(true)); };
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    nn::Embedding model = make();
    nn::init::constant_(model->weight, 2);
    cast_weights(*model, type);
    parallel_of(*model, 2, make, kPlain).forward({torch::tensor({0, 1, 1, 1}).to(device())})[0].sum().backward();
    EXPECT_TRUE(model->weight.grad().is_sparse());
    EXPECT_TENSORS(model->weight.grad().to_dense().select(1, 0), torch::tensor({1, 3, 0}));
    EXPECT_TENSORS(model->weight.select(1, 0), torch::tensor({0.5, 0.5, 2.0}), {.absolute = 1e-6});
  }
  nn::Linear model = linear();
  DataParallel parallel = parallel_of(*model, 2, linear, [](nn::Linear& module, const Tensors& in) {
    module->bias.data().add_(in[0].sum());
    return in;
  });
  const NamedTensors before = state_of(*model);
  EXPECT_ERROR("wrote different values to 'bias'", parallel.forward({rows(2)}));
  EXPECT_TENSORS(state_of(*model), before);
}

TEST_P(Replicating, GivesBatchNormTwoRowsAndRefusesChangedOptions) {
  const auto make = [] { return nn::Sequential(nn::BatchNorm1d(1), nn::Dropout(0.25)); };
  nn::Sequential model = make();
  DataParallel parallel = parallel_of(*model, 2, make, kPlain);
  const at::Tensor three = torch::tensor({{1.0}, {2.0}, {6.0}}).to(device());
  parallel.forward({three});
  EXPECT_NEAR(model->named_buffers()["0.running_mean"].item<double>(), 0.3, 1e-6);
  model[1]->as<nn::Dropout>()->options.p(0.5);
  EXPECT_ERROR("build DataParallel again", parallel.forward({three}));
}

}  // namespace
}  // namespace ampguard::testing
