#include "ampguard/testing/rank_training.h"

#include <torch/torch.h>

#include "ampguard/testing/tensor_memory.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class RankTraining : public LibraryTest {
 protected:
  static void on_each_split(int count, const std::function<void(const SharedRanks&, Split)>& body) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      for (const Split split : kAllSplits) {
        SCOPED_TRACE(c10::str("split ", static_cast<int>(split)));
        body(ranks, split);
      }
    });
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(RankTraining);

// 23 rows in batches of 7 leave the ranks uneven, and the last with no rows in the last batch.
TEST_P(RankTraining, EqualsPlainLibTorchOnTheJoinedBatches) {
  on_each_split(3, [](const SharedRanks& ranks, Split split) {
    Tagger plain(at::kCPU);
    const at::Tensor rows = Tagger::rows(23);
    torch::optim::SGD stock(plain.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (const at::Tensor& window : torch::cat(Sampler(23, {.batch_size = 7}).rows_of_epoch(epoch)).split(14)) {
        stock.zero_grad();
        plain.loss({rows.index({window})}).mean.backward();
        ASSERT_GT(nn::utils::clip_grad_norm_(plain.parameters(), 0.25), 0.25);
        stock.step();
      }
    }

    for (const int64_t bucket_bytes : {64, 1 << 20}) {
      Tagger model(ranks->device(), 6 + ranks->rank());
      SGD optimizer(model.named_parameters(), {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1, .max_grad_norm = 0.25});
      const Callbacks compare = {.on_step = [&](const StepResult&) { expect_same_on_all(*ranks, model.whole()); }};
      Trainer(model, optimizer, model.loss_function(),
              with_ranks({.accumulate = 2, .callbacks = compare, .bucket_bytes = bucket_bytes}, ranks, split,
                         model.wrappable()))
          .fit(sampled(rows, 7, ranks), {.epochs = 2});
      // PyTorch's tests hold the gradients of cuDNN's RNNs to the CPU's within 5e-5. Over four steps at momentum 0.9,
      // an error in each gradient moves a weight by 1 + 1.9 + 2.71 + 3.44 times the rate.
      const double of_cudnn = GetParam() == BackendName::kCuda ? 5e-5 * 9.05 * 0.1 : 0;
      EXPECT_TENSORS(model.whole(), state_of(plain), {.absolute = 2e-6 + of_cudnn});
    }
  });
}

TEST_P(RankTraining, AveragesAndValidatesAsOneProcessDoesInNarrowTypes) {
  on_each_split(2, [](const SharedRanks& ranks, Split split) {
    const auto train = [&](const SharedRanks& team, at::ScalarType type) {
      Tagger model(ranks->device());
      const at::Tensor rows = Tagger::rows(16);
      cast_weights(model, type);
      SGD optimizer(model.named_parameters(), {.lr = 0.1});
      optimizer.enable_ema(0.5);
      Trainer trainer(model, optimizer, model.loss_function(),
                      with_ranks({.precision = type, .scaler = {{.init_scale = 256}}, .swa = {{.start_epoch = 1}}},
                                 team, split, model.wrappable()));
      const EpochResult last =
          trainer.fit(sampled(rows, 8, team), {.epochs = 3, .validation = sampled(rows, 5, team)}).back();
      EXPECT_EQ(trainer.applied_steps(), 6);
      return NamedTensors{{"masters", nn::utils::parameters_to_vector(optimizer.master_weights().values())},
                          {"ema", nn::utils::parameters_to_vector(optimizer.ema_weights().values())},
                          {"losses", torch::tensor({*last.loss, last.validation.value().metrics.at("loss")})}};
    };
    for (const auto& [type, spacing] : {std::pair(at::kHalf, 0x1p-10), std::pair(at::kBFloat16, 0x1p-7)}) {
      const NamedTensors together = train(ranks, type);
      expect_same_on_all(*ranks, together);
      EXPECT_TENSORS(together, train(nullptr, type), {.relative_l2_error = spacing});
    }
  });
}

TEST_P(RankTraining, MergesBatchNormByRows) {
  on_each_split(2, [](const SharedRanks& ranks, Split split) {
    nn::BatchNorm1d model(1);
    model->to(ranks->device());
    SGD optimizer(model->named_parameters());
    const auto loss = [&](const Batch& batch) {
      const Gathered weights(*model);
      return Loss(model(batch[0]).mean(), batch[0].size(0));
    };
    Trainer trainer(*model, optimizer, loss, with_ranks({}, ranks, split, {model.get()}));
    const at::Tensor mine = ranks->rank() == 0 ? torch::tensor({0., 2.}) : torch::tensor({10., 11., 12.});
    trainer.train_batch({mine.to(ranks->device()).unsqueeze(1)});
    EXPECT_NEAR(model->running_mean.item<double>(), 0.1 * 35 / 5, 1e-6);
    EXPECT_EQ(model->num_batches_tracked.item<int>(), 1);
    expect_same_on_all(*ranks, model->named_buffers());
  });
}

TEST_P(RankTraining, SumsNarrowGradientsInFp32EvenWithFewerElementsThanRanks) {
  on_each_split(3, [](const SharedRanks& ranks, Split split) {
    // The sum is beyond fp16's range, and beyond bf16's 8 bits.
    for (const auto& [type, gradients] :
         {std::pair(at::kHalf, std::array{32768, 32768, 32768}), std::pair(at::kBFloat16, std::array{256, 1, 1})}) {
      nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
      layer->to(ranks->device(), type);
      layer->weight.detach().zero_();
      SGD optimizer(layer->named_parameters(), {.lr = 3});
      const auto loss = [&, mine = gradients.at(ranks->rank())](const Batch& /*batch*/) {
        const Gathered weights(*layer);
        return layer->weight.to(at::kFloat).sum() * mine;
      };
      Trainer(*layer, optimizer, loss, with_ranks({.scaler = {{.enabled = false}}}, ranks, split, {layer.get()}))
          .train_batch({});
      EXPECT_FLOAT_EQ(optimizer.master_weights()["weight"].item<float>(),
                      -(gradients[0] + gradients[1] + gradients[2]));
    }
  });
}

TEST_P(RankTraining, HandlesTiedSparseFrozenAndRecomputedParameters) {
  on_each_split(2, [](const SharedRanks& ranks, Split split) {
    const auto train = [&](const SharedRanks& team) {
      torch::manual_seed(1);
      nn::Embedding table(nn::EmbeddingOptions(5, 3).sparse(true));
      nn::Linear block(3, 3);
      nn::Linear twin(3, 3);
      nn::ModuleList model(table, block, twin);
      model->to(ranks->device());
      block->bias.requires_grad_(false);
      twin->register_parameter("tied", block->weight);
      SGD optimizer(model->named_parameters(), {.lr = 0.1, .max_grad_norm = 0.1});
      const auto replayed = [&](const Tensors& in) {
        const Gathered weights(*twin);
        return Tensors{twin(in[0]).tanh().mm(block->weight)};
      };
      const auto loss = [&](const Batch& batch) {
        at::Tensor x = table(batch[0].to(ranks->device()));
        for (int use = 0; use < 2; ++use) {
          const Gathered weights(*block);
          x = block(x);
        }
        return Loss(recompute(*twin, replayed, {x})[0].square().mean(), x.size(0));
      };
      Trainer(*model, optimizer, loss, with_ranks({}, team, split, {block.get(), twin.get()}))
          .fit(sampled(torch::arange(9) % 5, 5, team));
      const Gathered whole(*model);
      return state_of(*model);
    };
    EXPECT_TENSORS(train(ranks), train(nullptr), {.absolute = 1e-6});
  });
}

TEST_P(RankTraining, MergesABufferWhoseTypeOneRankHasChanged) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    nn::Module model;
    const at::Tensor weight = model.register_parameter("weight", torch::ones({}, ranks->device()));
    const at::Tensor first = model.register_buffer("first", torch::zeros({2}, ranks->device()));
    const at::Tensor second = model.register_buffer("second", torch::zeros({2}, ranks->device()));
    SGD optimizer(model.named_parameters());
    const auto loss = [&](const Batch& /*batch*/) {
      first.fill_(2 + (2 * ranks->rank()));
      second.set_data(torch::full_like(second, 20 + (20 * ranks->rank()), ranks->rank() == 0 ? at::kHalf : at::kFloat));
      return weight * 2;
    };
    Trainer(model, optimizer, loss,
            {.ranks = ranks, .buffers = {{"first", BufferRule::kMean}, {"second", BufferRule::kMean}}})
        .train_batch({});
    EXPECT_TENSORS(first, torch::full({2}, 3));
    EXPECT_TENSORS(second, torch::full({2}, 30));
  });
}

TEST_P(RankTraining, ReducesOnceAWindowAndDuringBackward) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    nn::Linear first(nn::LinearOptions(64, 64).bias(false));
    nn::Linear second(nn::LinearOptions(64, 64).bias(false));
    nn::ModuleList model(first, second);
    model->to(ranks->device(), at::kHalf);
    constexpr int64_t kLayerInFp32 = int64_t{64} * 64 * 4;
    const Traffic& traffic = ranks->collectives().traffic();
    int64_t halfway = 0;
    const auto loss = [&](const Batch& batch) {
      const at::Tensor hidden = first(batch[0]);
      hidden.register_hook([&](const at::Tensor& /*gradient*/) { halfway = traffic.bytes; });
      return second(hidden).mean();
    };
    SGD optimizer(model->named_parameters());
    Trainer trainer(*model, optimizer, loss, {.accumulate = 3, .ranks = ranks, .bucket_bytes = kLayerInFp32});
    const Batch batch = {torch::ones({2, 64}, first->weight.options())};
    const int64_t before = traffic.bytes;
    trainer.train_batch(batch);
    trainer.train_batch(batch);
    EXPECT_EQ(traffic.bytes, before);
    trainer.train_batch(batch);
    EXPECT_EQ(halfway - before, kLayerInFp32);
    // The rest is the decision.
    EXPECT_EQ(traffic.bytes - before, (2 * kLayerInFp32) + sizeof(kernels::Decision));
  });
}

TEST_P(RankTraining, KeepsAWrappedRnnInOnePieceAndRefusesItOutsideAGuard) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    Tagger model(ranks->device());
    // On a GPU LibTorch has done this itself, in cuDNN's order.
    if (ranks->device().is_cpu()) {
      const at::Tensor flat = nn::utils::parameters_to_vector(model.lstm->parameters()).detach();
      nn::utils::vector_to_parameters(flat, model.lstm->parameters());
    }
    const auto layout = [&] {
      const Gathered weights(*model.lstm);
      std::vector<ptrdiff_t> places;
      for (const at::Tensor& weight : model.lstm->all_weights()) {
        EXPECT_TRUE(weight.is_alias_of(model.lstm->all_weights()[0]));
        places.push_back(weight.data_ptr<float>() - model.lstm->all_weights()[0].data_ptr<float>());
      }
      return places;
    };
    const std::vector<ptrdiff_t> before = layout();
    Adam optimizer(model.named_parameters());
    Trainer trainer(model, optimizer, model.loss_function(),
                    with_ranks({}, ranks, Split::kModulesToo, model.wrappable()));
    trainer.fit(sampled(Tagger::rows(8), 4, ranks));
    EXPECT_EQ(layout(), before);
    EXPECT_ERROR("inside an ampguard::Gathered guard", model.head->weight.sum());
    EXPECT_ERROR("stepped only by a Trainer", optimizer.step());
    {
      const Gathered weights(*model.head);
      model.head->weight.detach().fill_(7);
    }
    EXPECT_TENSORS(optimizer.master_weights()["head.weight"], torch::full({1, 5}, 7));
  });
}

TEST_P(RankTraining, HoldsAQuarterOfTheStateOnFourRanks) {
  on_ranks(4, device(), [](const SharedRanks& ranks) {
    const auto bytes_held = [&](const SharedRanks& team, Split split) {
      const TensorMemory memory;
      nn::ModuleList model(nn::Linear(251, 251), nn::Linear(251, 251), nn::Linear(251, 251));
      model->to(ranks->device(), at::kBFloat16);
      AdamW optimizer(model->named_parameters());
      optimizer.enable_ema(0.9);
      const auto loss = [&](const Batch& batch) {
        at::Tensor x = batch[0].to(ranks->device(), at::kBFloat16);
        for (const auto& layer : *model) {
          const Gathered weights(*layer);
          x = layer->as<nn::Linear>()->forward(x);
        }
        return x.mean();
      };
      Trainer trainer(*model, optimizer, loss,
                      with_ranks({.swa = SwaOptions{}}, team, split, {model[0].get(), model[1].get(), model[2].get()}));
      trainer.fit(sampled(torch::ones({8, 251}), 4, team));
      // The live weights wait beside the average until the run goes on.
      trainer.finish_window();
      return static_cast<double>(memory.held()) / (3 * 251 * 252);
    };
    bytes_held(nullptr, Split::kNothing);  // This first call lets cuBLAS take its workspace.
    // Each parameter has its weight, and in fp32 its master, two moments, the EMA and the average.
    const double alone = bytes_held(nullptr, Split::kNothing);
    const double state = bytes_held(ranks, Split::kState);
    const double everything = bytes_held(ranks, Split::kModulesToo);
    std::cout << "bytes a parameter: " << alone << " alone, " << state << " sharded, " << everything << " wrapped\n";
    EXPECT_NEAR(alone, 22, 22 * 0.05);
    EXPECT_NEAR(state - 2, 20.0 / 4, 20.0 / 4 * 0.15);
    EXPECT_NEAR(everything, 22.0 / 4, 22.0 / 4 * 0.15);
  });
}

}  // namespace
}  // namespace ampguard::testing
