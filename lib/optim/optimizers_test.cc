#include "ampguard/optim/optimizers.h"

#include <torch/torch.h>

#include <sstream>

#include "ampguard/amp/cast_weights.h"
#include "ampguard/amp/grad_scaler.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

class Optimizing : public LibraryTest {
 protected:
  static at::Tensor weight_of(const at::Tensor& values, at::ScalarType type = at::kFloat) {
    return values.to(device(), type).detach().requires_grad_();
  }
  static at::Tensor ones(at::ScalarType type = at::kFloat) { return weight_of(torch::ones({2}), type); }

  static void step_with(Optimizer& optimizer, const Tensors& weights, double gradient) {
    for (const at::Tensor& weight : weights) weight.mutable_grad() = torch::full_like(weight, gradient);
    optimizer.step();
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Optimizing);

// Returns the same values in a layout that `kind` picks: plain, channels last, reversed axes, or an unaligned view.
at::Tensor laid_out(const at::Tensor& values, int64_t kind) {
  if (kind == 1) return values.contiguous(at::MemoryFormat::ChannelsLast);
  if (kind == 2) return values.permute({3, 2, 1, 0}).contiguous().permute({3, 2, 1, 0});
  if (kind == 3) return values.new_empty({values.numel() + 1}).slice(0, 1).view(values.sizes()).copy_(values);
  return values.clone();
}

TEST_P(Optimizing, MatchesFp64AdamWWhateverTheLayoutsAndTypes) {
  const auto below = [](int64_t limit) { return torch::randint(limit, {}).item<int64_t>(); };
  for (int round = 0; round < 25; ++round) {
    NamedTensors weights;
    NamedTensors exact;
    for (const std::string name : {"a", "b", "c"}) {
      const at::ScalarType type = std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(below(3));
      const at::Tensor values = torch::randn({below(4), 3, 1 + below(40), 1 + below(40)}).to(device(), type);
      weights.insert(name, laid_out(values, below(4)).detach().requires_grad_());
      exact.insert(name, values.to(at::kCPU, at::kDouble).requires_grad_());
    }
    AdamW ours(weights, {.lr = 0.01, .max_grad_norm = 30});
    torch::optim::AdamW stock(exact.values(), 0.01);
    for (int step = 0; step < 4; ++step) {
      for (auto& item : weights) {
        // to(memory_format) and flatten_parameters() move a weight in this way.
        if (below(4) == 0) item->set_data(laid_out(item->detach(), below(4)));
        const at::Tensor gradient = torch::randn(item->sizes()).to(item->options());
        const bool missing = below(5) == 0;
        item->mutable_grad() = missing ? at::Tensor() : laid_out(gradient, below(4));
        exact[item.key()].mutable_grad() = missing ? at::Tensor() : gradient.to(at::kCPU, at::kDouble);
      }
      ours.step();
      torch::nn::utils::clip_grad_norm_(exact.values(), 30);
      stock.step();
    }
    const NamedTensors masters = ours.master_weights();
    EXPECT_TENSORS(masters, exact, {.absolute = 1e-6, .relative = 1e-5});
    for (const auto& item : weights) EXPECT_TENSORS(item.value(), masters[item.key()].to(item->scalar_type()));
  }
}

TEST_P(Optimizing, GroupsInheritAndFollowLibTorchSchedulers) {
  const at::Tensor a = ones();
  const at::Tensor b = ones();
  const at::Tensor c = ones();
  SGD optimizer({{"w", a}}, {.lr = 0.5});
  optimizer.add_group({{"w", b}}, {.weight_decay = 1}, "head.");
  optimizer.add_param_group(Tensors{c});
  torch::optim::StepLR halving(optimizer, 1, 0.5);
  halving.step();
  halving.step();
  const double rate = optimizer.param_groups()[1].options().get_lr();
  EXPECT_LT(rate, 0.5);
  step_with(optimizer, {a, b, c}, 1);
  EXPECT_TENSORS(torch::stack({a[0], b[0], c[0]}), torch::tensor({1 - rate, 1 - (2 * rate), 1 - rate}));
  EXPECT_THAT(optimizer.master_weights().keys(), ::testing::ElementsAre("w", "head.w", "group2.parameter0"));
}

TEST_P(Optimizing, AGroupOptionThatEqualsItsClassDefaultIsNotInherited) {
  const at::Tensor weight = ones();
  AdamW optimizer({{"other", ones()}}, {.lr = 0, .weight_decay = 0.5});
  optimizer.add_group({{"weight", weight}}, {.lr = AdamWOptions().lr, .weight_decay = 0});
  step_with(optimizer, {weight}, 1);
  EXPECT_TENSORS(weight, torch::full({2}, 0.999), {.absolute = 1e-6});
}

TEST_P(Optimizing, SeveralBackwardPassesAreSummedInFp32) {
  // Neither type holds the sum: one ends at 65504, and the other has 8 bits.
  for (const auto& [type, first, second] : {std::tuple(at::kHalf, 40000, 40000), std::tuple(at::kBFloat16, 256, 1)}) {
    for (const int sparse_passes : {0, 1, 2, 3}) {
      const at::Tensor weight = weight_of(torch::zeros({1, 2}));
      const auto sum_of_two_passes = [&, both = std::array{first, second}] {
        weight.mutable_grad().reset();
        for (int pass = 0; pass < 2; ++pass) {
          const at::Tensor row = torch::zeros({1}, device()).to(at::kLong);
          const bool sparse = (sparse_passes >> pass & 1) != 0;
          (torch::embedding(weight, row, -1, false, sparse).to(at::kFloat).sum() * both.at(pass)).backward();
        }
        return weight.grad().to_dense()[0][0].item<double>();
      };
      {
        SGD optimizer({{"weight", weight}}, {.lr = 1});
        weight.set_data(weight.detach().to(type));
        EXPECT_EQ(sum_of_two_passes(), first + second);
        GradScaler(device(), {.enabled = false}).step(optimizer);
        EXPECT_EQ(optimizer.master_weights()["weight"][0][0].item<double>(), -(first + second));
      }
      if (sparse_passes > 0) continue;
      EXPECT_NE(sum_of_two_passes(), first + second) << "with the optimizer gone, LibTorch is as it was";
    }
  }
}

TEST_P(Optimizing, AParameterThatWasFrozenAtFirstIsSummedInFp32Too) {
  const at::Tensor weight = ones(at::kBFloat16).requires_grad_(false);
  SGD optimizer({{"weight", weight}});
  optimizer.step();
  weight.requires_grad_();
  for (const int gradient : {256, 1}) (weight.sum() * gradient).backward();
  EXPECT_TENSORS(weight.grad(), torch::full({2}, 257));
}

TEST_P(Optimizing, StateLoadsBeforeOrAfterTheWeightsAndInAnyOrderOfParameters) {
  const Tensors weights = {ones(at::kBFloat16), ones(at::kHalf)};
  Adam unbroken({{"a", weights[0]}, {"b", weights[1]}}, {.lr = 0.01});
  step_with(unbroken, weights, 1);
  const NamedTensors state = unbroken.state_dict();
  const Tensors saved = {weights[0].detach().clone(), weights[1].detach().clone()};
  step_with(unbroken, weights, -3);

  for (const bool state_first : {true, false}) {
    const Tensors fresh = {weight_of(torch::zeros({2}), at::kBFloat16), weight_of(torch::zeros({2}), at::kHalf)};
    Adam resumed({{"b", fresh[1]}, {"a", fresh[0]}});
    if (state_first) resumed.load_state_dict(state);
    for (size_t index = 0; index < fresh.size(); ++index) fresh[index].set_data(saved[index].clone());
    if (!state_first) resumed.load_state_dict(state);
    step_with(resumed, fresh, -3);
    for (const char* name : {"a", "b"}) EXPECT_TENSORS(resumed.master_weights()[name], unbroken.master_weights()[name]);
  }
}

TEST_P(Optimizing, TiedParametersCountOnceAndFrozenOnesStay) {
  const at::Tensor tied = ones();
  const at::Tensor frozen = ones().requires_grad_(false);
  SGD optimizer({{"embedding", tied}, {"frozen", frozen}, {"decoder", tied}}, {.lr = 0.25, .weight_decay = 1});
  step_with(optimizer, {tied}, 1);
  EXPECT_DOUBLE_EQ(optimizer.last_step().grad_norm(), std::sqrt(2));
  EXPECT_TENSORS(torch::stack({tied[0], frozen[0]}), torch::tensor({0.5, 1.0}));
}

TEST_P(Optimizing, ClipsGradientsWhoseNormIsBeyondTheirType) {
  for (const auto& [type, gradient] : {std::pair(at::kFloat, 1e20), std::pair(at::kHalf, 6e4)}) {
    const at::Tensor weight = weight_of(torch::zeros({4}), type);
    SGD by_norm({{"weight", weight}}, {.lr = 1, .max_grad_norm = 1});
    step_with(by_norm, {weight}, gradient);
    EXPECT_TENSORS(weight, torch::full({4}, -0.5), {.relative = 1e-6});
    SGD by_value({{"weight", weight}}, {.lr = 1, .max_grad_value = 2});
    step_with(by_value, {weight}, -gradient);
    EXPECT_TENSORS(weight, torch::full({4}, 1.5), {.relative = 1e-6});
  }
}

TEST_P(Optimizing, WeightsWrittenFromOutsideWinOverTheirMasters) {
  const at::Tensor weight = ones(at::kHalf);
  SGD optimizer({{"weight", weight}}, {.lr = 0x1p-14});
  step_with(optimizer, {weight}, 1);
  weight.data()[0] = 8;
  step_with(optimizer, {weight}, 1);
  EXPECT_TENSORS(optimizer.master_weights()["weight"], torch::tensor({8 - 0x1p-14, 1 - 0x1p-13}));
}

TEST_P(Optimizing, ASkippedStepLeavesNoTraceEvenInTheEma) {
  const at::Tensor weight = ones(at::kBFloat16);
  Adam optimizer({{"weight", weight}}, {.amsgrad = true});
  optimizer.enable_ema(0.5);
  for (int round = 0; round < 3; ++round) {
    const NamedTensors before = optimizer.state_dict();
    step_with(optimizer, {weight}, NAN);
    EXPECT_EQ(optimizer.last_step().outcome(), StepOutcome::kOverflow);
    EXPECT_TENSORS(optimizer.state_dict(), before);
    step_with(optimizer, {weight}, 1);
  }
  // The weights were 0.999, 0.998 and 0.997.
  EXPECT_TENSORS(optimizer.ema_weights()["weight"], torch::full({2}, 0.99775), {.absolute = 1e-6});
}

TEST_P(Optimizing, MastersLeaveAnRnnsWeightsWhereCudnnWantsThem) {
  torch::nn::LSTM lstm(3, 4);
  lstm->to(device());
  cast_weights(*lstm, at::kHalf);
  const auto addresses = [&] {
    std::vector<const void*> all;
    for (const at::Tensor& weight : lstm->all_weights()) all.push_back(weight.data_ptr());
    return all;
  };
  const std::vector<const void*> before = addresses();
  Adam optimizer(lstm->named_parameters());
  step_with(optimizer, lstm->parameters(), 1);
  optimizer.load_weights(optimizer.master_weights());
  optimizer.load_state_dict(optimizer.state_dict());
  EXPECT_EQ(addresses(), before);
  EXPECT_EQ(lstm->all_weights().front().is_alias_of(lstm->all_weights().back()), device().is_cuda());
}

TEST_P(Optimizing, AutogradNoticesAStepUnderAnOldGraph) {
  const at::Tensor weight = ones();
  SGD optimizer({{"weight", weight}});
  const at::Tensor old_loss = (weight * weight).sum();
  step_with(optimizer, {weight}, 1);
  EXPECT_ERROR("modified by an inplace operation", old_loss.backward());
}

TEST_P(Optimizing, ResumesBitForBitFromAnArchive) {
  const at::Tensor weight = ones(at::kHalf);
  AdamW unbroken({{"layer.weight", weight}}, {.lr = 0.01, .amsgrad = true, .max_grad_norm = 1});
  unbroken.enable_ema(0.9);
  for (const double gradient : {3.0, -0.25}) step_with(unbroken, {weight}, gradient);
  std::stringstream file;
  torch::save(unbroken, file);

  const at::Tensor restored = weight.detach().clone().requires_grad_();
  AdamW resumed({{"layer.weight", restored}});
  torch::load(resumed, file);
  step_with(unbroken, {weight}, 2);
  step_with(resumed, {restored}, 2);
  EXPECT_TENSORS(resumed.state_dict(), unbroken.state_dict());
  EXPECT_TENSORS(restored, weight);
}

// Never save this file again: it stands for what users have stored. It holds one step of Adam at rate 0.125 on
// fp16 ones, with gradient 2 and an EMA.
TEST_P(Optimizing, LoadsFormatVersion1) {
  const at::Tensor weight = weight_of(torch::full({2}, 0.875), at::kHalf);
  Adam optimizer({{"layer.weight", weight}});
  torch::load(optimizer, "lib/testing/saved/optimizer_v1.pt");
  const NamedTensors state = optimizer.state_dict();
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.125);
  EXPECT_TENSORS(state["parameter/layer.weight/counts"], torch::tensor({1, 1}));
  EXPECT_TENSORS(state["parameter/layer.weight/first_moment"], torch::full({2}, 0.2), {.relative = 1e-6});
  EXPECT_TENSORS(state["parameter/layer.weight/second_moment"], torch::full({2}, 0.004), {.relative = 1e-6});
  EXPECT_TENSORS(optimizer.ema_weights()["layer.weight"], torch::full({2}, 0.875), {.relative = 1e-6});
}

TEST_P(Optimizing, RefusesAStateThatDoesNotFitAndChangesNothing) {
  const at::Tensor weight = ones();
  Adam optimizer({{"weight", weight}});
  step_with(optimizer, {weight}, 1);
  const NamedTensors before = optimizer.state_dict();
  const auto load_with = [&](const std::string& key, const at::Tensor& value) {
    NamedTensors state = copies_of(before);
    state["parameter/weight/first_moment"].zero_();
    (state.contains(key) ? state[key] : state.insert(key, value)) = value;
    optimizer.load_state_dict(state);
  };
  EXPECT_ERROR("format version 2", load_with("version", torch::tensor({2})));
  EXPECT_ERROR("is Float[3], not Float[2]", load_with("parameter/weight/second_moment", torch::ones({3})));
  EXPECT_ERROR("no place for", load_with("parameter/other/counts", torch::tensor({0, 0})));
  EXPECT_ERROR("another kind of optimizer", optimizer.load_state_dict(SGD({{"weight", ones()}}).state_dict()));
  EXPECT_ERROR("no 'parameter/weight/counts'", optimizer.load_state_dict(Adam({{"other", ones()}}).state_dict()));
  EXPECT_TENSORS(optimizer.state_dict(), before);
}

TEST_P(Optimizing, NamesWhatIsWrongWithItsArguments) {
  const NamedTensors one = {{"w", ones()}};
  EXPECT_ERROR("lr must be finite and at least 0, but is -1", SGD(one, {.lr = -1}));
  EXPECT_ERROR("betas.second must be at least 0 and below 1, but is 1", Adam(one, {.betas = {0.9, 1}}));
  EXPECT_ERROR("max_grad_norm must be finite and above 0, but is 0", AdamW(one, {.max_grad_norm = 0}));
  EXPECT_ERROR("nesterov needs momentum", SGD(one, {.nesterov = true}));
  EXPECT_ERROR("'w' is Double", SGD({{"w", ones(at::kDouble)}}));
  EXPECT_ERROR("'w' is ComplexFloat", SGD({{"w", ones(at::kComplexFloat)}}));
  EXPECT_ERROR("same memory", SGD({{"w", one["w"]}, {"alias", one["w"].detach()}}));

  Adam optimizer(one);
  EXPECT_ERROR("options of SGD", optimizer.add_group({{"v", ones()}}, {.momentum = 0.9}));
  EXPECT_ERROR("already in a group", optimizer.add_group(one));
  EXPECT_ERROR("two parameters are named 'w'", optimizer.add_group({{"w", ones()}}));
  EXPECT_EQ(optimizer.param_groups().size(), 1);
}

}  // namespace
}  // namespace ampguard::testing
