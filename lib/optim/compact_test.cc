// These tests hold compact state to the fp32 state that it stands for.
#include <bit>
#include <sstream>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/testing/given_gradients.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/tensor_memory.h"

namespace ampguard::testing {
namespace {

// Unlike the values, the bits tell the two zeros apart.
at::Tensor bits_of(const at::Tensor& values) {
  return values.detach().cpu().to(at::kFloat).contiguous().view(at::kInt);
}

at::Tensor rounded_with_ties_away(const at::Tensor& masters) {
  return (bits_of(masters) + 0x8000).bitwise_and(-0x10000).view(at::kFloat);
}

// The list has each sign and finite exponent, with the mantissas at which rounding to bf16 ties, carries or is exact.
at::Tensor awkward_values() {
  std::vector<float> values;
  for (uint32_t sign_and_exponent = 0; sign_and_exponent < 512; ++sign_and_exponent) {
    if (sign_and_exponent % 256 == 255) continue;
    for (const uint32_t high : {0, 1, 0x7f}) {
      for (const uint32_t low : {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff})
        values.push_back(std::bit_cast<float>(sign_and_exponent << 23 | high << 16 | low));
    }
  }
  values.insert(values.end(), {-INFINITY, INFINITY, 1});
  return torch::tensor(values);
}

// A weight has to stay finite, so a compact master stops at the largest value of bf16.
at::Tensor within_bf16(const at::Tensor& values) {
  return values.where(values.isinf(), values.clamp(-0x1.fep127, 0x1.fep127));
}

class Compact : public LibraryTest {
 protected:
  static at::Tensor weight_of(const at::Tensor& values, at::ScalarType type = at::kBFloat16) {
    return values.to(device(), type).detach().clone().requires_grad_();
  }
  static void step_with(Optimizer& optimizer, const NamedTensors& weights, const at::Tensor& gradient) {
    for (const auto& weight : weights) weight->mutable_grad() = gradient.to(device()).clone();
    optimizer.step();
  }
  static void expect_rounded_masters(const Optimizer& optimizer, const NamedTensors& weights) {
    const NamedTensors masters = optimizer.master_weights();
    for (const auto& item : weights)
      EXPECT_TENSORS(bits_of(item.value()), bits_of(rounded_with_ties_away(masters[item.key()]))) << item.key();
  }

  // No size is a whole number of vectors, and the first tensor spans two chunks of a kernel.
  const Shapes shapes_ = {{83, 101}, {5, 3, 3, 3}, {7}, {}};
  static constexpr AdamWOptions kPlain = {.lr = 0.01, .amsgrad = true};
  static constexpr AdamWOptions kCompact = {.lr = 0.01, .amsgrad = true, .compact = true};
  // A step moves a weight by about the rate, and a moment that is off by a few parts in 256 changes that as much.
  static constexpr Tolerance kRoundedMoments = {.absolute = 5e-4};
};
AMPGUARD_RUN_ON_EACH_BACKEND(Compact);

TEST_P(Compact, AMasterKeepsEveryBitOfFp32) {
  const at::Tensor values = awkward_values();
  for (const bool by_cast : {false, true}) {
    SCOPED_TRACE(by_cast ? "cast_weights" : "load_weights");
    torch::nn::Module model;
    model.register_parameter("w", by_cast ? weight_of(values, at::kFloat) : weight_of(torch::ones_like(values)));
    const NamedTensors weights = model.named_parameters();
    SGD optimizer(weights, {.compact = true});
    by_cast ? cast_weights(model, at::kBFloat16) : optimizer.load_weights({{"w", values}});
    EXPECT_TENSORS(bits_of(optimizer.master_weights()["w"]), bits_of(within_bf16(values)));
    step_with(optimizer, weights, torch::zeros_like(values));
    EXPECT_TENSORS(optimizer.master_weights()["w"], within_bf16(values));
    expect_rounded_masters(optimizer, weights);

    const NamedTensors other = {{"w", weight_of(weights["w"])}};
    SGD loaded(other, {.compact = true});
    loaded.load_state_dict(optimizer.state_dict());
    EXPECT_TENSORS(bits_of(loaded.master_weights()["w"]), bits_of(optimizer.master_weights()["w"]));
  }
}

TEST_P(Compact, WithoutMomentsMastersAreThoseOfFp32Weights) {
  const at::Tensor values = awkward_values();
  const NamedTensors narrow = {{"w", weight_of(values)}};
  const NamedTensors wide = {{"w", weight_of(within_bf16(values), at::kFloat)}};
  SGD compact(narrow, {.lr = 1, .compact = true});
  SGD plain(wide, {.lr = 1});
  compact.load_weights({{"w", values}});
  // The steps move by nothing, by the last bit, by half a unit of bf16, to zero, and by denormals.
  const at::Tensor moderate = values.where(values.abs() < 1e18, 0);
  for (const at::Tensor& gradient : {values.new_zeros(values.sizes()), moderate * 0x1p-23, moderate * -0x1p-8, moderate,
                                     torch::full_like(values, 0x1p-133), exact_values(values.sizes(), 1)}) {
    step_with(compact, narrow, gradient.to(at::kBFloat16));
    step_with(plain, wide, gradient.to(at::kBFloat16).to(at::kFloat));
    ASSERT_TRUE(compact.last_step().applied());
    EXPECT_TENSORS(bits_of(compact.master_weights()["w"]), bits_of(wide["w"]));
    expect_rounded_masters(compact, narrow);
  }
}

TEST_P(Compact, AMaskOfMinusInfinityAndANanStayWhatTheyAre) {
  const at::Tensor values =
      torch::tensor({-INFINITY, NAN, std::bit_cast<float>(0x7fffffff), std::bit_cast<float>(0x7f800001)}).repeat(9);
  const NamedTensors weights = {{"w", weight_of(torch::ones_like(values))}};
  AdamW optimizer(weights, kCompact);
  optimizer.load_weights({{"w", values}});
  for (int step = 0; step < 2; ++step) {
    EXPECT_TENSORS(weights["w"], values);
    EXPECT_TENSORS(optimizer.master_weights()["w"], values);
    step_with(optimizer, weights, torch::ones_like(values));
  }
}

TEST_P(Compact, PrunedMaskedAndClampedWeightsWinOverTheirLowBits) {
  const at::Tensor values = awkward_values();
  for (const double written : {0.0, -0.0, 0.5, -1.0, -HUGE_VAL, HUGE_VAL, 0x1.fep127}) {
    SCOPED_TRACE(written);
    const NamedTensors weights = {{"w", weight_of(values)}};
    SGD optimizer(weights, {.compact = true});
    optimizer.load_weights({{"w", values}});
    step_with(optimizer, weights, torch::zeros_like(values));
    weights["w"].data().fill_(written);
    const at::Tensor expected = torch::full_like(values, written);
    for (int step = 0; step < 2; ++step) {
      // The old low bits may move a master by half a unit of bf16.
      EXPECT_TENSORS(optimizer.master_weights()["w"], expected, {.absolute = 0x1p-134, .relative = 0x1p-8});
      step_with(optimizer, weights, torch::zeros_like(values));
      EXPECT_TENSORS(weights["w"], expected);
    }
  }
}

TEST_P(Compact, RoundingIsUnbiased) {
  constexpr int64_t kSize = 16411;
  for (const double sign : {1, -1}) {
    for (const double fraction : {0.0, 1.0 / 256, 0.25, 0.5, 255.0 / 256}) {
      SCOPED_TRACE(sign * fraction);
      // With betas of 0, the moments are the gradient and its square. Between 1 and 2, a unit of bf16 is 1/128.
      const double gradient = sign * (1 + (fraction / 128));
      const NamedTensors weights = {{"w", weight_of(torch::zeros({kSize}))}};
      Adam optimizer(weights, {.betas = {0, 0}, .compact = true});
      step_with(optimizer, weights, torch::full({kSize}, gradient));
      for (const auto& item : entries_of(optimizer, "moment")) {
        const double units = 128 * (item.key().ends_with("first_moment") ? gradient : gradient * gradient);
        const double chance = units - std::floor(units);
        const at::Tensor went_up = (item->to(at::kDouble) * 128) - std::floor(units);
        EXPECT_EQ(item->scalar_type(), at::kBFloat16);
        EXPECT_TENSORS(went_up, went_up.clamp(0, 1).round());
        EXPECT_NEAR(went_up.mean().item<double>(), chance, 5 * std::sqrt(chance * (1 - chance) / kSize)) << item.key();
      }
    }
  }
}

TEST_P(Compact, RoundingIsUncorrelatedBetweenElementsStepsParametersAndMoments) {
  constexpr int64_t kSize = 16384;
  const NamedTensors weights = {{"layer1", weight_of(torch::zeros({kSize}))},
                                {"layer2", weight_of(torch::zeros({kSize}))}};
  Adam optimizer(weights, {.betas = {0, 0}, .compact = true});
  NamedTensors spectra;
  for (int step = 0; step < 3; ++step) {
    // The first moment goes up in a quarter of the elements, and the second in half.
    step_with(optimizer, weights, torch::full({kSize}, 1 + 0x1p-9));
    for (const auto& item : entries_of(optimizer, "moment")) {
      const at::Tensor noise = item->to(at::kDouble) - item->to(at::kDouble).mean();
      spectra.insert(c10::str(item.key(), " in step ", step), torch::fft::rfft(noise / noise.norm()));
    }
  }
  ASSERT_EQ(spectra.size(), 12);
  for (size_t first = 0; first < spectra.size(); ++first) {
    for (size_t second = 0; second <= first; ++second) {
      // Every shift counts, because a counter that is merely offset gives the same noise to another element.
      const at::Tensor by_shift = torch::fft::irfft(spectra[first].value() * spectra[second].value().conj()).abs();
      if (first == second) by_shift[0] = 0;
      // Among these 1.3 million correlations, chance gives 6 standard deviations with one generator in 400.
      EXPECT_LT(by_shift.max().item<double>(), 6 / std::sqrt(kSize))
          << spectra[first].key() << " and " << spectra[second].key() << ", shifted by " << by_shift.argmax().item();
    }
  }
}

// Rounding to nearest would leave these moments where they are, because a step changes them by 1 part in 1000.
TEST_P(Compact, MomentsDecayAsInFp32) {
  constexpr int kSteps = 150;
  const NamedTensors weights = {{"w", weight_of(torch::zeros({500}))}};
  Adam adam(weights, {.betas = {0.999, 0.999}, .compact = true});
  const NamedTensors others = {{"w", weight_of(torch::zeros({20, 25}))}};
  SGD sgd(others, {.momentum = 0.999, .dampening = 0.999, .compact = true});
  for (int step = 0; step <= kSteps; ++step) {
    step_with(adam, weights, torch::full({500}, step == 0 ? 1.0 : 0.0));
    step_with(sgd, others, torch::full({20, 25}, step == 0 ? 0.001 : 0.0));
  }
  for (const Optimizer* optimizer : std::array<Optimizer*, 2>{&adam, &sgd}) {
    for (const auto& item : entries_of(*optimizer, "moment")) {
      const at::Tensor ratio = item->to(at::kDouble) / (0.001 * std::pow(0.999, kSteps));
      // Each element walks at random by about 2.5% in all.
      EXPECT_NEAR(ratio.mean().item<double>(), 1, 0.006) << item.key();
      EXPECT_LT(ratio.std().item<double>(), 0.04) << item.key();
    }
  }
}

TEST_P(Compact, EachRuleStaysCloseToItsFp32Form) {
  for (int rule = 0; rule < 4; ++rule) {
    SCOPED_TRACE(rule);
    const auto masters = [&](bool compact) {
      GivenGradients model(shapes_, device(), compact ? at::kBFloat16 : at::kFloat);
      model.use_channels_last();
      const NamedTensors all = model.named_parameters();
      std::unique_ptr<Optimizer> optimizer;
      if (rule == 0) {
        optimizer = std::make_unique<SGD>(
            all, SGDOptions{.lr = 0.004, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true, .compact = compact});
      } else if (rule == 1) {
        optimizer = std::make_unique<Adam>(all, AdamOptions{.lr = 0.01, .maximize = true, .compact = compact});
      } else {
        optimizer = std::make_unique<AdamW>(all, AdamWOptions{.lr = 0.01,
                                                              .betas = {0.9, 0.5},
                                                              .weight_decay = 0.5,
                                                              .amsgrad = rule == 3,
                                                              .max_grad_norm = 1,
                                                              .compact = compact});
      }
      model.take_steps(*optimizer, 0, 4);
      if (compact) expect_rounded_masters(*optimizer, all);
      return optimizer->master_weights();
    };
    EXPECT_TENSORS(masters(true), masters(false), kRoundedMoments);
  }
}

TEST_P(Compact, AmsgradsMaximumNeitherFallsNorCreepsUp) {
  GivenGradients model({{300}}, device(), at::kBFloat16);
  AdamW optimizer(model.named_parameters(), kCompact);
  model.take_steps(optimizer, 0, 1);
  const NamedTensors peak = entries_of(optimizer, "max_second_moment");
  EXPECT_TENSORS(peak[0].value(), model.batch(0)[0].square() * 0.001, {.relative = 0x1p-7});
  EXPECT_EQ(peak[0]->scalar_type(), at::kBFloat16);
  model.take_steps(optimizer, 1, 20, /*factor=*/0);
  EXPECT_TENSORS(entries_of(optimizer, "max_second_moment"), peak);
}

TEST_P(Compact, ARunRepeatsWhateverTheSeedTheOrderAndTheSkippedSteps) {
  GivenGradients model(shapes_, device(), at::kBFloat16);
  AdamW optimizer(model.named_parameters(), kCompact);
  const at::Tensor generator = at::globalContext().defaultGenerator(device()).get_state();
  model.take_steps(optimizer, 0, 3);
  EXPECT_TENSORS(at::globalContext().defaultGenerator(device()).get_state(), generator);

  torch::manual_seed(7);
  GivenGradients again(shapes_, device(), at::kBFloat16);
  AdamW reordered(again.some(2, 4), kCompact);
  reordered.add_group(again.some(0, 2));
  for (int step = 0; step < 3; ++step) {
    const NamedTensors before = reordered.state_dict();
    again.take_steps(reordered, 0, 1, NAN);
    EXPECT_TENSORS(reordered.state_dict(), before);
    again.take_steps(reordered, step, step + 1);
  }
  EXPECT_TENSORS(reordered.master_weights(), optimizer.master_weights());
  EXPECT_TENSORS(entries_of(reordered, "moment"), entries_of(optimizer, "moment"));
}

TEST_P(Compact, GivesTheBitsOfTheCpuOnOneThread) {
  const auto state_on = [&](at::Device on) {
    GivenGradients model(shapes_, on, at::kBFloat16);
    AdamW optimizer(model.named_parameters(), kCompact);
    optimizer.enable_ema(0.9);
    model.take_steps(optimizer, 0, 4);
    return optimizer.state_dict();
  };
  const NamedTensors here = state_on(device());
  internal::replace_cpu_backend(nullptr);
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  EXPECT_TENSORS(here, state_on(at::kCPU));
  at::set_num_threads(threads);
}

TEST_P(Compact, ResumesBitForBitWithTheWeightsLoadedBeforeOrAfter) {
  for (const bool channels_last : {false, true}) {
    GivenGradients model(shapes_, device(), at::kBFloat16);
    if (channels_last) model.use_channels_last();
    AdamW unbroken(model.named_parameters(), kCompact);
    unbroken.enable_ema(0.9);
    model.take_steps(unbroken, 0, 2);
    std::stringstream file;
    torch::save(unbroken, file);
    const NamedTensors saved = state_of(model);
    model.take_steps(unbroken, 2, 4);

    for (const bool state_first : {false, true}) {
      SCOPED_TRACE(c10::str("channels_last ", channels_last, ", state_first ", state_first));
      GivenGradients fresh(shapes_, device(), at::kBFloat16);
      if (channels_last) fresh.use_channels_last();
      AdamW resumed(fresh.named_parameters(), {.compact = true});
      if (!state_first) load_into(fresh, saved);
      torch::load(resumed, file.seekg(0));
      if (state_first) load_into(fresh, saved);
      fresh.take_steps(resumed, 2, 4);
      EXPECT_TENSORS(resumed.state_dict(), unbroken.state_dict());
      EXPECT_TENSORS(state_of(fresh), state_of(model));
    }
  }
}

TEST_P(Compact, RanksAndSplitsGiveTheBitsOfOneProcess) {
  const Scratch scratch;
  const auto make = [](GivenGradients& model) { return std::make_shared<AdamW>(model.named_parameters(), kCompact); };
  for (const int count : rank_counts(GetParam())) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      expect_the_bits_of_one_process(ranks, {shapes_, make}, scratch / c10::str("run", count));

      // A weight that is not contiguous gets other noise once it is split, but the same under either kind of split.
      const auto masters_under = [&](std::optional<Split> split) {
        RankRun run({shapes_, make, /*channels_last=*/true}, ranks, split);
        for (int turn = 0; turn < 2 * count; ++turn) {
          if (!split || turn % count == ranks->rank()) run.train(turn / count, turn % count);
        }
        expect_same_on_all(*ranks, run.model.whole());
        return run.optimizer->master_weights();
      };
      const NamedTensors alone = masters_under(std::nullopt);
      const NamedTensors sharded = masters_under(Split::kState);
      EXPECT_TENSORS(masters_under(Split::kNothing), alone);
      EXPECT_TENSORS(masters_under(Split::kModulesToo), sharded);
      EXPECT_TENSORS(sharded, alone, kRoundedMoments);
    });
  }
}

TEST_P(Compact, HoldsEightBytesAParameterForAdamW) {
  using Use = std::function<std::shared_ptr<Optimizer>(GivenGradients&)>;
  // The difference between two sizes leaves out what does not grow with the model.
  const auto bytes_a_parameter = [](at::ScalarType built_as, const Use& use) {
    const auto held = [&](int64_t rows) {
      const TensorMemory memory;
      GivenGradients model({{rows, 16}}, device(), built_as);
      const auto optimizer = use(model);
      cast_weights(model, at::kBFloat16);
      model.take_steps(*optimizer, 0, 2);
      optimizer->load_state_dict(optimizer->state_dict());
      optimizer->load_weights(optimizer->master_weights());
      model.take_steps(*optimizer, 2, 3);
      optimizer->zero_grad();
      return static_cast<double>(memory.held());
    };
    // A GPU's libraries take their workspaces at their first use.
    held(1);
    return (held(1024) - held(512)) / (512 * 16);
  };
  const auto adamw = [](const AdamWOptions& options) -> Use {
    return [=](GivenGradients& model) { return std::make_shared<AdamW>(model.named_parameters(), options); };
  };
  const Use switched = [&](GivenGradients& model) {
    auto optimizer = adamw({})(model);
    model.take_steps(*optimizer, 0, 1);
    optimizer->set_group_options(0, {.compact = true});
    return optimizer;
  };
  EXPECT_NEAR(bytes_a_parameter(at::kBFloat16, adamw({})), 14, 0.1);
  EXPECT_NEAR(bytes_a_parameter(at::kBFloat16, adamw({.compact = true})), 8, 0.1);
  EXPECT_NEAR(bytes_a_parameter(at::kFloat, adamw({.compact = true})), 8, 0.1);
  EXPECT_NEAR(bytes_a_parameter(at::kBFloat16, switched), 8, 0.1);
  EXPECT_NEAR(bytes_a_parameter(at::kBFloat16, adamw({.amsgrad = true, .compact = true})), 10, 0.1);
  for (const bool compact : {false, true}) {
    const Use muon = [=](GivenGradients& model) {
      return std::make_shared<Muon>(model.named_parameters(), MuonOptions{.ns_steps = 1, .compact = compact});
    };
    const Use sgd = [=](GivenGradients& model) {
      return std::make_shared<SGD>(model.named_parameters(), SGDOptions{.momentum = 0.9, .compact = compact});
    };
    for (const Use& use : {muon, sgd}) EXPECT_NEAR(bytes_a_parameter(at::kBFloat16, use), compact ? 6 : 10, 0.1);
  }
}

TEST_P(Compact, ACheckpointLoadsWithOrWithoutIt) {
  const Scratch scratch;
  for (const bool saved_compact : {false, true}) {
    SCOPED_TRACE(saved_compact);
    GivenGradients model(shapes_, device(), at::kBFloat16);
    AdamW saved(model.named_parameters(), saved_compact ? kCompact : kPlain);
    // These masters hold ties, which the two forms round to different weights.
    saved.load_weights({{"2.weight", 1 + (torch::arange(7) * 0x1p-8)}});
    model.weights[2].requires_grad_(false);
    Trainer trainer(model, saved, model.loss_function());
    for (const int step : {0, 1}) trainer.train_batch(model.batch(step));
    trainer.save(scratch / "run");

    GivenGradients fresh(shapes_, device(), at::kBFloat16);
    AdamW loaded(fresh.named_parameters(), saved_compact ? kPlain : kCompact);
    fresh.weights[2].requires_grad_(false);
    Trainer resumed(fresh, loaded, fresh.loss_function());
    resumed.load(scratch / "run");
    // A compact master gives up its last bit at a tie, so that the weight stays as it was saved.
    EXPECT_TENSORS(state_of(fresh), state_of(model));
    EXPECT_TENSORS(loaded.master_weights(), saved.master_weights(), {.relative = saved_compact ? 0 : 0x1p-23});
    EXPECT_TENSORS(entries_of(loaded, "counts"), entries_of(saved, "counts"));
    EXPECT_TENSORS(entries_of(loaded, "moment"), entries_of(saved, "moment"), {.relative = saved_compact ? 0 : 0x1p-7});
    for (Trainer* each : {&trainer, &resumed}) each->train_batch(model.batch(2));
    EXPECT_TENSORS(loaded.master_weights(), saved.master_weights(), kRoundedMoments);
    for (const auto& item : entries_of(loaded, "moment"))
      EXPECT_EQ(item->scalar_type(), saved_compact ? at::kFloat : at::kBFloat16) << item.key();
  }
}

TEST_P(Compact, TiesSurviveALoadIntoTheOtherFormBeforeOrAfterTheWeights) {
  const at::Tensor ties = torch::cat({1 + (torch::arange(20) * 0x1p-8), -1 - (torch::arange(20) * 0x1p-8)});
  for (const bool saved_compact : {false, true}) {
    const NamedTensors weights = {{"w", weight_of(ties)}};
    SGD saved(weights, {.compact = saved_compact});
    saved.load_weights({{"w", ties}});
    step_with(saved, weights, torch::zeros_like(ties));
    for (const bool state_first : {false, true}) {
      SCOPED_TRACE(c10::str("saved_compact ", saved_compact, ", state_first ", state_first));
      const NamedTensors fresh = {{"w", weight_of(state_first ? torch::zeros_like(ties) : weights["w"])}};
      SGD loaded(fresh, {.compact = !saved_compact});
      loaded.load_state_dict(saved.state_dict());
      if (state_first) fresh["w"].detach().copy_(weights["w"].detach());
      step_with(loaded, fresh, torch::zeros_like(ties));
      EXPECT_TENSORS(loaded.master_weights()["w"], ties, {.relative = saved_compact ? 0 : 0x1p-23});
    }
  }
}

TEST_P(Compact, AGroupIsSwitchedOnAndOffWithItsMastersKept) {
  GivenGradients model(shapes_, device(), at::kBFloat16);
  AdamW optimizer(model.some(0, 2), kPlain);
  optimizer.add_group(model.some(2, 4));
  GivenGradients wide(shapes_, device(), at::kFloat);
  AdamW plain(wide.named_parameters(), kPlain);
  int step = 0;
  for (const bool compact : {false, true, false, true}) {
    const NamedTensors before = optimizer.master_weights();
    optimizer.set_group_options(0, {.compact = compact});
    EXPECT_TENSORS(optimizer.master_weights(), before);
    model.take_steps(optimizer, step, step + 1);
    wide.take_steps(plain, step, step + 1);
    ++step;
    const NamedTensors masters = optimizer.master_weights();
    EXPECT_TENSORS(masters, plain.master_weights(), kRoundedMoments);
    EXPECT_TENSORS(masters["2.weight"], wide.weights[2]);
    EXPECT_EQ(optimizer.state_dict()["parameter/0.weight/second_moment"].scalar_type(),
              compact ? at::kBFloat16 : at::kFloat);
  }
}

TEST_P(Compact, MastersSurviveANewLayoutAndACastBackToFp32) {
  GivenGradients model(shapes_, device(), at::kBFloat16);
  AdamW optimizer(model.named_parameters(), kCompact);
  model.take_steps(optimizer, 0, 2);
  const NamedTensors masters = optimizer.master_weights();
  const NamedTensors moments = entries_of(optimizer, "moment");
  model.use_channels_last();
  model.take_steps(optimizer, 0, 1, NAN);
  EXPECT_TENSORS(optimizer.master_weights(), masters);
  EXPECT_TENSORS(entries_of(optimizer, "moment"), moments);

  // Plain masters are the measure of what such a cast keeps.
  GivenGradients twin(shapes_, device(), at::kBFloat16);
  AdamW plain(twin.named_parameters(), kPlain);
  plain.load_weights(masters);
  cast_weights(model, at::kFloat);
  cast_weights(twin, at::kFloat);
  EXPECT_TENSORS(optimizer.master_weights(), plain.master_weights());
}

TEST_P(Compact, AnFp32ParameterBesideBf16OnesKeepsFp32State) {
  GivenGradients model(shapes_, device(), at::kFloat);
  AdamW optimizer(model.named_parameters(), kCompact);
  cast_weights(*model.parts[1], at::kBFloat16);
  GivenGradients wide(shapes_, device(), at::kFloat);
  AdamW plain(wide.named_parameters(), kPlain);
  model.take_steps(optimizer, 0, 3);
  wide.take_steps(plain, 0, 3);
  for (const int index : {0, 2, 3}) EXPECT_TENSORS(model.weights[index], wide.weights[index]);
  EXPECT_TENSORS(optimizer.master_weights(), plain.master_weights(), kRoundedMoments);
  for (const auto& item : entries_of(optimizer, "moment"))
    EXPECT_EQ(item->scalar_type(), item.key().starts_with("parameter/1.") ? at::kBFloat16 : at::kFloat) << item.key();
}

TEST_P(Compact, AveragesAndValidationSeeTheMastersAndLeaveThemWhole) {
  const auto results = [&](at::ScalarType type) {
    GivenGradients model({{5, 7}, {3}}, device(), type);
    SGD optimizer(model.named_parameters(), {.lr = 0x1p-7, .compact = type == at::kBFloat16});
    optimizer.enable_ema(0.75);
    Trainer trainer(model, optimizer, model.loss_function(), {.swa = SwaOptions{}});
    const std::vector<Batch> batches = {model.batch(0), model.batch(1)};
    trainer.fit(batches, {.epochs = 2, .validation = batches, .validate_with = {.weights = Weights::kEma}});
    trainer.fit(batches, {.epochs = 3, .validation = batches});
    return std::array{optimizer.master_weights(), trainer.weights(Weights::kEma), trainer.weights(Weights::kSwa)};
  };
  const auto compact = results(at::kBFloat16);
  const auto plain = results(at::kFloat);
  for (size_t kind = 0; kind < plain.size(); ++kind) EXPECT_TENSORS(compact.at(kind), plain.at(kind)) << kind;
}

TEST_P(Compact, IsRefusedWhereItWouldDoNothing) {
  for (const at::ScalarType type : {at::kHalf, at::kFloat}) {
    GivenGradients model({{2}, {3}}, device(), type);
    if (type == at::kHalf) cast_weights(*model.parts[0], at::kBFloat16);
    const NamedTensors before = state_of(model);
    AdamW optimizer(model.named_parameters(), kCompact);
    EXPECT_ERROR("compact", model.take_steps(optimizer, 0, 1));
    EXPECT_TENSORS(state_of(model), before);
    optimizer.set_group_options(0, {.compact = false});
    model.take_steps(optimizer, 0, 1);
    EXPECT_TENSORS(optimizer.state_dict()["parameter/1.weight/counts"], torch::tensor({1, 0}));
  }
}

// Never write this file again: it stands for what users have stored. It holds this job after its first two batches.
// A new run has to reach the same moments, because a resumed run repeats only while the noise stays what it was.
TEST_P(Compact, AStoredCheckpointGoesOnAsAnUnbrokenRun) {
  struct Run {
    explicit Run(at::Device on) : model({{6, 4}, {3, 2, 2, 2}, {37}}, on, at::kBFloat16) {}
    GivenGradients model;
    CombinedOptimizer optimizer = combine(Muon(model.some(0, 2), {.lr = 0.02, .compact = true}),
                                          AdamW(model.some(2, 3), {.lr = 0.01, .compact = true}));
    Trainer trainer{model, optimizer, model.loss_function()};
  };
  Run unbroken(device());
  for (const int step : {0, 1}) unbroken.trainer.train_batch(unbroken.model.batch(step));
  Run resumed(device());
  resumed.trainer.load("lib/testing/saved/compact_muon_v2.safetensors");
  EXPECT_EQ(resumed.trainer.applied_steps(), 2);
  for (const int step : {2, 3}) {
    EXPECT_TENSORS(entries_of(resumed.optimizer, "moment"), entries_of(unbroken.optimizer, "moment"));
    const NamedTensors masters = resumed.optimizer.master_weights();
    EXPECT_TENSORS(masters["2.weight"], unbroken.optimizer.master_weights()["2.weight"], {.absolute = 1e-6});
    // Another processor rounds Muon's products of matrices differently.
    EXPECT_TENSORS(masters, unbroken.optimizer.master_weights(), {.absolute = 2e-3});
    for (Run* run : {&unbroken, &resumed}) run->trainer.train_batch(run->model.batch(step));
  }
}

}  // namespace
}  // namespace ampguard::testing
