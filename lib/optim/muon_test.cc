// These tests hold Muon to PyTorch's, and combine() to its members when they step on their own.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ampguard/core/internal/libtorch_private_dispatch.h"
#include "ampguard/testing/given_gradients.h"
#include "ampguard/testing/graph.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Five iterations in bf16 magnify rounding. PyTorch's own steps move by up to 3.7% if its gradients move by 0.2%.
constexpr Tolerance kNewtonSchulz = {.relative_l2_error = 0.05};
constexpr Tolerance kFp32 = {.absolute = 1e-6};

NamedTensors moved_from(const NamedTensors& start, const NamedTensors& end) {
  NamedTensors moves;
  for (const auto& item : start) moves.insert(item.key(), end[item.key()].detach().cpu() - item->cpu());
  return moves;
}

// While the result lives, this thread runs out of memory in the operator that comes after `good` others. Only those
// count that multiply matrices, or with `allocations` also those that return a new tensor.
std::shared_ptr<void> fail_after(int good, bool allocations) {
  return internal::intercept_operators([good, allocations](internal::OperatorCall& call) mutable {
    const c10::FunctionSchema& schema = call.op().schema();
    const bool allocates = schema.returns().size() == 1 && schema.returns()[0].alias_info() == nullptr &&
                           schema.returns()[0].type()->kind() == c10::TypeKind::TensorType;
    const bool counts = schema.name().ends_with("mm") || schema.name().ends_with("mm_") || (allocations && allocates);
    TORCH_CHECK_WITH(OutOfMemoryError, !counts || good-- != 0, "planted in ", schema.name());
    call.run();
  });
}

// The model has three parameters for Muon and two for AdamW.
Shapes mixed_shapes() { return {{9, 5}, {4, 7}, {5, 3, 2, 2}, {11}, {3, 2}}; }

struct MuonAndAdamW {
  MuonAndAdamW(at::Device device, at::ScalarType type, bool compact = false)
      : model(mixed_shapes(), device, type),
        muon(model.some(0, 3), {.lr = 0.02, .ns_steps = 2, .compact = compact}),
        adamw(model.some(3, 5), {.lr = 0.01, .weight_decay = 0.5, .compact = compact}) {}

  CombinedOptimizer combined() { return combine(std::move(muon), std::move(adamw)); }
  void step_apart(int64_t seed) {
    model.backward(seed);
    muon.step();
    adamw.step();
  }
  NamedTensors masters_apart() const {
    NamedTensors masters = muon.master_weights();
    masters.update(adamw.master_weights());
    return masters;
  }

  GivenGradients model;
  Muon muon;
  AdamW adamw;
};

class MuonSteps : public LibraryTest {
 protected:
  static NamedTensors masters_after(const Shapes& shapes, const MuonOptions& options, double factor = 1) {
    const GivenGradients model(shapes, device(), at::kFloat);
    Muon optimizer(model.named_parameters(), options);
    model.take_steps(optimizer, 0, 2, factor);
    EXPECT_TRUE(optimizer.last_step().applied());
    return optimizer.master_weights();
  }
  static NamedTensors start_of(const Shapes& shapes) { return state_of(GivenGradients(shapes, device(), at::kFloat)); }

  const Shapes matrices_ = {{9, 5}, {4, 7}};
};
AMPGUARD_RUN_ON_EACH_BACKEND(MuonSteps);

MuonOptions options_from(const Json& given) {
  MuonOptions options;
  options.lr = given.value("lr", options.lr);
  options.weight_decay = given.value("weight_decay", options.weight_decay);
  options.momentum = given.value("momentum", options.momentum);
  options.nesterov = given.value("nesterov", options.nesterov);
  options.ns_coefficients = given.value("ns_coefficients", options.ns_coefficients);
  options.eps = given.value("eps", options.eps);
  options.ns_steps = given.value("ns_steps", options.ns_steps);
  if (given.contains("adjust_lr_fn")) {
    options.adjust_lr_fn =
        given["adjust_lr_fn"] == "match_rms_adamw" ? AdjustLr::kMatchRmsAdamW : AdjustLr::kSpectralUnclamped;
  }
  return options;
}

TEST_P(MuonSteps, MatchPyTorchUnderEachOptionAndTypeOfWeight) {
  const Json reference = load_reference("muon.json");
  const NamedTensors start = to_tensors(reference["start"]);
  ASSERT_EQ(reference["runs"].size(), 10);
  for (const Json& run : reference["runs"]) {
    for (const auto& [type, compact] : {std::pair(at::kFloat, false), std::pair(at::kHalf, false),
                                        std::pair(at::kBFloat16, false), std::pair(at::kBFloat16, true)}) {
      SCOPED_TRACE(c10::str(run["name"].dump(), " ", type, compact ? ", compact" : ""));
      NamedTensors weights;
      for (const auto& item : start) weights.insert(item.key(), item->to(device(), type).clone().requires_grad_());
      MuonOptions options = options_from(run["options"]);
      options.compact = compact;
      Muon optimizer(weights, options);
      for (const Json& gradients : reference["gradients"]) {
        for (const auto& item : to_tensors(gradients, type)) weights[item.key()].mutable_grad() = item->to(device());
        optimizer.step();
      }
      const NamedTensors masters = optimizer.master_weights();
      EXPECT_TENSORS(moved_from(start, masters), moved_from(start, to_tensors(run["weights"])),
                     options.ns_steps < 5 ? Tolerance{.relative_l2_error = 0.01} : kNewtonSchulz);
      const NamedTensors state = optimizer.state_dict();
      for (const auto& item : to_tensors(run["momenta"])) {
        EXPECT_TENSORS(state["parameter/" + item.key() + "/first_moment"], item.value(),
                       compact ? Tolerance{.relative_l2_error = 0.01} : kFp32);
        EXPECT_TENSORS(weights[item.key()], masters[item.key()], {.relative = type == at::kHalf ? 0x1p-11 : 0x1p-8});
      }
    }
  }
}

TEST_P(MuonSteps, AGroupOverridesEachOptionAndALoadBringsItBack) {
  const MuonOptions options = {.lr = 0.1,
                               .weight_decay = 0.3,
                               .momentum = 0.5,
                               .nesterov = false,
                               .ns_coefficients = {1.5, -0.5, 0.1},
                               .eps = 8,
                               .ns_steps = 2,
                               .adjust_lr_fn = AdjustLr::kMatchRmsAdamW};
  const GivenGradients model(matrices_, device(), at::kFloat);
  Muon optimizer(model.some(0, 1));
  optimizer.add_group(model.some(1, 2), {.lr = options.lr,
                                         .momentum = options.momentum,
                                         .eps = options.eps,
                                         .weight_decay = options.weight_decay,
                                         .nesterov = options.nesterov,
                                         .ns_coefficients = options.ns_coefficients,
                                         .ns_steps = options.ns_steps,
                                         .adjust_lr_fn = options.adjust_lr_fn});
  model.take_steps(optimizer, 0, 1);
  const GivenGradients fresh(matrices_, device(), at::kFloat);
  Muon resumed(fresh.some(0, 1));
  resumed.add_group(fresh.some(1, 2));
  resumed.load_weights(optimizer.master_weights());
  resumed.load_state_dict(optimizer.state_dict());
  fresh.take_steps(resumed, 1, 2);
  EXPECT_TENSORS(fresh.weights[0], masters_after(matrices_, {})["0.weight"]);
  EXPECT_TENSORS(fresh.weights[1], masters_after(matrices_, options)["1.weight"]);
}

TEST_P(MuonSteps, AConvolutionIsTheMatrixOfItsFiltersInAnyLayout) {
  const Shapes filters = {{5, 3, 2, 2}, {30, 2, 3, 1}, {30, 6}};
  const Shapes flat = {{5, 12}, {30, 6}, {30, 6}};
  const NamedTensors expected = moved_from(start_of(flat), masters_after(flat, {.lr = 0.1}));
  for (const bool other_layout : {false, true}) {
    for (const bool compact : {false, true}) {
      const GivenGradients model(filters, device(), at::kBFloat16);
      if (other_layout) {
        model.use_channels_last();
        model.weights[2].set_data(model.weights[2].detach().t().contiguous().t());
      }
      Muon optimizer(model.named_parameters(), {.lr = 0.1, .compact = compact});
      model.take_steps(optimizer, 0, 2);
      for (const auto& item : moved_from(start_of(filters), optimizer.master_weights()))
        EXPECT_TENSORS(item->flatten(1), expected[item.key()], kNewtonSchulz) << other_layout << compact << item.key();
    }
  }
}

TEST_P(MuonSteps, AZeroGradientOnlyDecaysAndAMissingOneDoesNothing) {
  GivenGradients model(matrices_, device(), at::kBFloat16);
  const NamedTensors start = start_of(matrices_);
  Muon optimizer(model.named_parameters(), {.lr = 0.5, .weight_decay = 0.5});
  model.weights[0].mutable_grad() = torch::zeros_like(model.weights[0]);
  optimizer.step();
  EXPECT_TENSORS(optimizer.master_weights()["0.weight"], start["0.weight"] * 0.75);
  EXPECT_TENSORS(model.weights[1], start["1.weight"]);

  // A momentum does not move a matrix whose gradient is spent.
  model.backward(0);
  optimizer.step();
  const NamedTensors before = optimizer.state_dict();
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().outcome(), StepOutcome::kNoGradient);
  EXPECT_TENSORS(optimizer.state_dict(), before);
  model.weights[0].mutable_grad() = torch::ones_like(model.weights[0]);
  optimizer.step();
  for (const std::string key : {"master", "first_moment", "counts"})
    EXPECT_TENSORS(optimizer.state_dict()["parameter/1.weight/" + key], before["parameter/1.weight/" + key]);
}

TEST_P(MuonSteps, OddInputsAreRefusedOrLeaveTheWeightsFinite) {
  const std::vector<std::pair<Shapes, MuonOptions>> inputs = {
      {{{3, 2}}, {.eps = 0}}, {{{3, 2}}, {.eps = 1e-60}}, {{{0, 4}, {4, 0}, {1, 1}}, {}}};
  for (const auto& [shapes, options] : inputs) {
    const GivenGradients model(shapes, device(), at::kFloat);
    const std::string error = error_from([&, &given = options] {
      Muon optimizer(model.named_parameters(), given);
      model.take_steps(optimizer, 0, 1, /*factor=*/0);
    });
    EXPECT_THAT(error, ::testing::AnyOf("no error", HasSubstr("eps"), HasSubstr("'0.weight'")));
    EXPECT_TENSORS(state_of(model), start_of(shapes), {.relative = 2e-4}) << options.eps;
  }
}

TEST_P(MuonSteps, TheSizeOfTheGradientsDoesNotMatterUntilTheirSquaresOverflow) {
  const Shapes shapes = {{16, 1280}};
  const MuonOptions options = {.lr = 0.1, .weight_decay = 0, .momentum = 0};
  const NamedTensors start = start_of(shapes);
  const NamedTensors expected = moved_from(start, masters_after(shapes, options));
  for (const double factor : {0x1p-20, 0x1p56})
    EXPECT_TENSORS(moved_from(start, masters_after(shapes, options, factor)), expected, kNewtonSchulz) << factor;

  // The sum of squares is beyond fp32 for the matrix, but not for any one chunk. The step is right or skipped.
  const GivenGradients model(shapes, device(), at::kFloat);
  Muon optimizer(model.named_parameters(), options);
  model.take_steps(optimizer, 0, 1, 0x1p57);
  if (optimizer.last_step().applied()) {
    model.take_steps(optimizer, 1, 2, 0x1p57);
    EXPECT_TENSORS(moved_from(start, state_of(model)), expected, kNewtonSchulz);
  } else {
    EXPECT_TENSORS(state_of(model), start);
  }
}

TEST_P(MuonSteps, ClippingComesBeforeTheMomentum) {
  for (const bool by_norm : {false, true}) {
    const GivenGradients model(matrices_, device(), at::kFloat);
    const GivenGradients by_hand(matrices_, device(), at::kFloat);
    Muon optimizer(model.named_parameters(), {.lr = 0.1});
    by_norm ? optimizer.set_max_grad_norm(5) : optimizer.set_max_grad_value(1);
    Muon unclipped(by_hand.named_parameters(), {.lr = 0.1});
    int step = 0;
    for (const double factor : {1000.0, 0.25, 1.0}) {
      model.take_steps(optimizer, step, step + 1, factor);
      by_hand.set_gradients(step++, factor);
      if (by_norm) {
        EXPECT_NEAR(optimizer.last_step().grad_norm(), torch::nn::utils::clip_grad_norm_(by_hand.weights, 5), 0.01);
      } else {
        torch::nn::utils::clip_grad_value_(by_hand.weights, 1);
      }
      unclipped.step();
    }
    EXPECT_TENSORS(entries_of(optimizer, "moment"), entries_of(unclipped, "moment"), kFp32);
    const NamedTensors start = start_of(matrices_);
    EXPECT_TENSORS(moved_from(start, state_of(model)), moved_from(start, state_of(by_hand)), kNewtonSchulz);
  }
}

TEST_P(MuonSteps, AWindowIsOrthogonalizedOnceAndInTrueUnits) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    GivenGradients model(matrices_, device(), type);
    Muon optimizer(model.named_parameters(), {.lr = 0.1});
    Trainer trainer(model, optimizer, model.loss_function(),
                    {.precision = type, .accumulate = 2, .scaler = GradScalerOptions{.init_scale = 64}});
    const GivenGradients wide(matrices_, device(), at::kFloat);
    Muon expected(wide.named_parameters(), {.lr = 0.1});
    for (const int step : {0, 2}) {
      const Batch first = model.batch(step, 1);
      const Batch second = model.batch(step + 1, 3);
      for (const Batch& batch : {first, second}) trainer.train_batch(batch);
      for (const int index : {0, 1})
        wide.weights[index].mutable_grad() = ((first[index] + 3 * second[index]) / 4).to(device());
      expected.step();
    }
    EXPECT_TENSORS(entries_of(optimizer, "moment"), entries_of(expected, "moment"));
    EXPECT_TENSORS(optimizer.master_weights(), expected.master_weights());
  }
}

TEST_P(MuonSteps, AreTheSameInsideAnAutocastAndWithSparseGradients) {
  const NamedTensors expected = masters_after(matrices_, {.lr = 0.1});
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const Autocast autocast(device(), type);
    EXPECT_TENSORS(masters_after(matrices_, {.lr = 0.1}), expected) << type;
  }
  const GivenGradients model(matrices_, device(), at::kFloat);
  Muon optimizer(model.named_parameters(), {.lr = 0.1});
  for (const int step : {0, 1}) {
    model.set_gradients(step);
    model.weights[0].mutable_grad() = model.batch(step)[0].to_sparse(1).to(device());
    optimizer.step();
  }
  EXPECT_TENSORS(optimizer.master_weights(), expected);
}

TEST_P(MuonSteps, LeaveTheGradientsAsTheyWere) {
  const GivenGradients model(matrices_, device(), at::kBFloat16);
  Muon optimizer(model.named_parameters(), {.momentum = 0, .nesterov = false, .compact = true});
  model.take_steps(optimizer, 0, 1);
  for (const int index : {0, 1}) {
    EXPECT_TENSORS(model.weights[index].grad(), model.batch(0)[index]);
    EXPECT_TENSORS(entries_of(optimizer, "moment")[index].value(), model.batch(0)[index]);
  }
}

TEST_P(MuonSteps, ThatRunOutOfMemoryAnywhereChangeNothing) {
  for (const bool compact : {false, true}) {
    MuonAndAdamW parts(device(), at::kBFloat16, compact);
    MuonAndAdamW unbroken(device(), at::kBFloat16, compact);
    parts.model.use_channels_last();
    unbroken.model.use_channels_last();
    CombinedOptimizer optimizer = parts.combined();
    optimizer.enable_ema(0.5);
    // The first step also has to make the state.
    for (const int step : {0, 1}) {
      const NamedTensors weights = state_of(parts.model);
      const NamedTensors masters = optimizer.master_weights();
      const NamedTensors state = optimizer.state_dict();
      int good = 0;
      for (;; ++good) {
        parts.model.set_gradients(step);
        const std::string error = error_from([&] {
          const auto failing = fail_after(good, /*allocations=*/true);
          optimizer.step();
        });
        if (error == "no error") break;
        SCOPED_TRACE(c10::str("compact ", compact, ", step ", step, ", operator ", good, ", ", error));
        ASSERT_THAT(error, HasSubstr("planted"));
        EXPECT_TENSORS(state_of(parts.model), weights);
        EXPECT_TENSORS(optimizer.master_weights(), masters);
        EXPECT_TENSORS(optimizer.state_dict(), state);
        if (HasFailure()) return;
      }
      EXPECT_GE(good, 6);
      unbroken.step_apart(step);
      EXPECT_TENSORS(optimizer.master_weights(), unbroken.masters_apart());
    }
  }
}

TEST_P(MuonSteps, RanksAndSplitsGiveTheBitsOfOneProcess) {
  const Scratch scratch;
  for (const int count : rank_counts(GetParam())) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      for (const bool compact : {false, true}) {
        SCOPED_TRACE(compact ? "compact" : "plain");
        const auto make = [&](GivenGradients& model) {
          return std::make_shared<CombinedOptimizer>(
              Muon(model.some(0, 4), {.lr = 0.02, .max_grad_norm = 2, .compact = compact}),
              AdamW(model.some(4, 5), {.compact = compact}));
        };
        // One matrix has fewer elements than there are ranks.
        const Shapes shapes = {{11, 5}, {1, 2}, {5, 3, 2, 2}, {4, 7}, {11}};
        expect_the_bits_of_one_process(ranks, {.shapes = shapes, .make_optimizer = make, .channels_last = !compact},
                                       scratch / c10::str("run", count, compact));
      }
    });
  }
}

TEST_P(MuonSteps, ThatFailOnOneRankAreSkippedOnAll) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      SCOPED_TRACE(c10::str("split ", static_cast<int>(split)));
      const auto state_after = [&](bool fails) {
        MuonAndAdamW parts(ranks->device(), at::kBFloat16, /*compact=*/true);
        GivenGradients& model = parts.model;
        CombinedOptimizer optimizer = parts.combined();
        Trainer trainer(model, optimizer, model.loss_function(), with_ranks({}, ranks, split, model.parts));
        trainer.train_batch(model.batch(ranks->rank()));
        // The loss multiplies no matrices, so the failure is in the step. Each rank has its turn.
        for (int turn = 0; fails && turn < 4; ++turn) {
          const auto failing = ranks->rank() == turn % 2 ? fail_after(turn / 2 * 5, /*allocations=*/false) : nullptr;
          EXPECT_ERROR("planted", trainer.train_batch(model.batch(5))) << turn;
        }
        trainer.train_batch(model.batch(2 + ranks->rank()));
        EXPECT_EQ(trainer.applied_steps(), 2);
        return optimizer.state_dict();
      };
      const NamedTensors expected = state_after(false);
      EXPECT_TENSORS(state_after(true), expected);
    }
  });
}

TEST_P(MuonSteps, NameWhatIsWrongWithTheirArguments) {
  const GivenGradients model({{2, 3}, {3}, {2, 2, 2}, {}, {3, 3}}, device(), at::kFloat);
  const NamedTensors matrix = model.some(0, 1);
  for (const size_t index : {1, 2, 3})
    EXPECT_ERROR(c10::str("'", index, ".weight'"), Muon(model.some(index, index + 1)));
  EXPECT_ERROR("lr", Muon(matrix, {.lr = -1}));
  EXPECT_ERROR("weight_decay", Muon(matrix, {.weight_decay = NAN}));
  EXPECT_ERROR("momentum", Muon(matrix, {.momentum = -0.1}));
  EXPECT_ERROR("ns_coefficients", Muon(matrix, {.ns_coefficients = {1, INFINITY, 1}}));
  EXPECT_ERROR("eps", Muon(matrix, {.eps = -1}));
  for (const int steps : {-1, 100}) EXPECT_ERROR("ns_steps", Muon(matrix, {.ns_steps = steps}));

  Muon optimizer(matrix);
  const NamedTensors before = optimizer.state_dict();
  EXPECT_ERROR("'1.weight'", optimizer.add_group(model.some(1, 2)));
  EXPECT_ERROR("betas", optimizer.add_group(model.some(4, 5), {.betas = std::pair(0.9, 0.99)}));
  EXPECT_ERROR("amsgrad", optimizer.set_group_options(0, {.lr = 1, .amsgrad = true}));
  EXPECT_ERROR("dampening", optimizer.set_group_options(0, {.dampening = 0.5}));
  EXPECT_ERROR("maximize", optimizer.set_group_options(0, {.maximize = true}));
  EXPECT_ERROR("ns_steps", optimizer.set_group_options(0, {.lr = 1, .ns_steps = -1}));
  EXPECT_TENSORS(optimizer.state_dict(), before);
  EXPECT_ERROR("ns_steps", SGD(matrix).set_group_options(0, {.ns_steps = 3}));
  EXPECT_ERROR("adjust_lr_fn", AdamW(matrix).set_group_options(0, {.adjust_lr_fn = AdjustLr::kOriginal}));
}

class MuonGraphs : public CudaTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(MuonGraphs);

TEST_P(MuonGraphs, ReplayAsOrdinaryStepsWithNoWait) {
  const c10::StreamGuard on_side(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device()));
  for (const bool compact : {false, true}) {
    SCOPED_TRACE(compact ? "compact" : "plain");
    struct Loop {
      Loop(at::Device on, bool is_compact) : parts(on, at::kBFloat16, is_compact), scaler(on, {.init_scale = 8}) {
        for (const at::Tensor& weight : parts.model.weights) inputs.push_back(torch::ones_like(weight));
        optimizer.set_max_grad_norm(1);
        iteration();
      }
      void iteration() {
        optimizer.zero_grad();
        Tensors terms;
        for (size_t index = 0; index < inputs.size(); ++index)
          terms.push_back((parts.model.weights[index] * inputs[index]).sum());
        scaler.scale(torch::stack(terms).sum()).backward();
        scaler.step(optimizer);
        scaler.update();
      }
      // The second batch overflows, and the options change before each.
      void prepare(int step) {
        const Batch batch = parts.model.batch(step);
        for (size_t index = 0; index < inputs.size(); ++index)
          inputs[index].copy_(batch[index] * (step == 1 ? INFINITY : 1));
        optimizer.set_group_options(0, {.lr = 0.1 / (step + 1), .momentum = 0.9 - (0.1 * step), .nesterov = step < 3});
      }

      MuonAndAdamW parts;
      CombinedOptimizer optimizer = parts.combined();
      GradScaler scaler;
      Tensors inputs;
    };
    Loop graphed(device(), compact);
    Loop plain(device(), compact);
    const auto replay = capture_graph([&] { graphed.iteration(); });
    for (int step = 0; step < 4; ++step) {
      graphed.prepare(step);
      plain.prepare(step);
      forbid_cuda_waits(true);
      replay();
      plain.iteration();
      forbid_cuda_waits(false);
      EXPECT_TENSORS(graphed.optimizer.state_dict(), plain.optimizer.state_dict()) << step;
    }
    EXPECT_TENSORS(graphed.optimizer.state_dict()["parameter/0.weight/counts"], torch::tensor({4, 0}));

    // A graph holds the iteration's own options, so a change of one has to be refused or followed.
    for (const GroupOptions& change :
         {GroupOptions{.ns_steps = 4}, GroupOptions{.ns_coefficients = std::array{1.5, -0.5, 0.0}},
          GroupOptions{.eps = 8}, GroupOptions{.adjust_lr_fn = AdjustLr::kMatchRmsAdamW},
          GroupOptions{.compact = !compact}}) {
      const std::string error = error_from([&] { graphed.optimizer.set_group_options(0, change); });
      EXPECT_THAT(error, ::testing::AnyOf("no error", HasSubstr("graph")));
      if (error == "no error") plain.optimizer.set_group_options(0, change);
      replay();
      plain.iteration();
      EXPECT_TENSORS(graphed.optimizer.state_dict(), plain.optimizer.state_dict()) << error;
    }
  }
}

class Combining : public LibraryTest {
 protected:
  MuonAndAdamW parts_{device(), at::kBFloat16};
  MuonAndAdamW apart_{device(), at::kBFloat16};
  GivenGradients& model_ = parts_.model;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Combining);

TEST_P(Combining, MembersGoOnFromTheStepsThatTheyHaveTaken) {
  for (const bool compact : {false, true}) {
    MuonAndAdamW parts(device(), at::kBFloat16, compact);
    MuonAndAdamW apart(device(), at::kBFloat16, compact);
    for (MuonAndAdamW* each : {&parts, &apart}) {
      each->step_apart(0);
      each->model.take_steps(each->adamw, 1, 2);
      each->step_apart(2);
    }
    CombinedOptimizer optimizer = parts.combined();
    EXPECT_TRUE(parts.muon.param_groups().empty() && parts.adamw.param_groups().empty());
    optimizer.step();
    EXPECT_EQ(optimizer.last_step().outcome(), StepOutcome::kNoGradient) << "the members' steps spent the gradients";
    parts.model.take_steps(optimizer, 3, 5);
    for (const int step : {3, 4}) apart.step_apart(step);
    EXPECT_TENSORS(optimizer.master_weights(), apart.masters_apart());
  }
}

TEST_P(Combining, HasOneNormWhicheverMemberHadTheThreshold) {
  parts_.adamw.set_max_grad_norm(2);
  CombinedOptimizer optimizer = parts_.combined();
  MuonAndAdamW wide(device(), at::kFloat);
  model_.take_steps(optimizer, 0, 1);
  wide.model.set_gradients(0);
  EXPECT_NEAR(optimizer.last_step().grad_norm(), torch::nn::utils::clip_grad_norm_(wide.model.weights, 2), 1e-5);
  wide.muon.step();
  wide.adamw.step();
  NamedTensors expected = entries_of(wide.muon, "moment");
  expected.update(entries_of(wide.adamw, "moment"));
  EXPECT_TENSORS(entries_of(optimizer, "moment"), expected, {.relative = 1e-5});
}

TEST_P(Combining, HasOneVerdictOneScaleAndOneEma) {
  parts_.muon.enable_ema(0.5);
  CombinedOptimizer optimizer = parts_.combined();
  GradScaler scaler(device(), {.init_scale = 64});
  for (const int index : {0, 4, 1, 3}) {
    const NamedTensors before = optimizer.state_dict();
    const NamedTensors weights = state_of(model_);
    model_.set_gradients(index);
    model_.weights[index].mutable_grad().view(-1)[1] = index % 2 == 0 ? NAN : INFINITY;
    const double scale = scaler.get_scale();
    const StepResult step = scaler.step(optimizer);
    scaler.update();
    EXPECT_EQ(step.first_non_finite_parameter(), c10::str(index, ".weight"));
    EXPECT_EQ(scaler.get_scale(), scale / 2);
    EXPECT_TENSORS(optimizer.state_dict(), before);
    EXPECT_TENSORS(state_of(model_), weights);
    model_.take_steps(optimizer, index, index + 1);
  }
  for (const auto& item : entries_of(optimizer, "counts")) EXPECT_TENSORS(item.value(), torch::tensor({4, 4}));

  apart_.muon.enable_ema(0.5);
  apart_.adamw.enable_ema(0.5);
  for (const int step : {0, 4, 1, 3}) apart_.step_apart(step);
  NamedTensors expected = apart_.muon.ema_weights();
  expected.update(apart_.adamw.ema_weights());
  EXPECT_TENSORS(optimizer.ema_weights(), expected);
}

TEST_P(Combining, SchedulesMoveTheRateAndMomentumOfEveryGroup) {
  using Build = std::function<std::shared_ptr<torch::optim::LRScheduler>(Optimizer&)>;
  const std::array<Build, 3> builds = {
      [](Optimizer& of) { return std::make_shared<OneCycle>(of, OneCycleOptions{.steps = 8, .base_momentum = 0.5}); },
      [](Optimizer& of) { return std::make_shared<WarmupCosine>(of, WarmupOptions{.warmup = 2, .steps = 8}); },
      [](Optimizer& of) { return std::make_shared<torch::optim::StepLR>(of, 1, 0.5); }};
  for (const Build& build : builds) {
    MuonAndAdamW parts(device(), at::kFloat);
    MuonAndAdamW apart(device(), at::kFloat);
    CombinedOptimizer optimizer = parts.combined();
    const std::array schedules = {build(optimizer), build(apart.muon), build(apart.adamw)};
    for (int step = 0; step < 3; ++step) {
      parts.model.take_steps(optimizer, step, step + 1);
      apart.step_apart(step);
      for (const auto& schedule : schedules) schedule->step();
    }
    EXPECT_TENSORS(optimizer.master_weights(), apart.masters_apart());
    EXPECT_NE(optimizer.param_groups()[0].options().get_lr(), 0.02);
    if (&build != builds.data()) continue;
    const double momentum = dynamic_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options()).momentum();
    const auto betas = dynamic_cast<torch::optim::AdamWOptions&>(optimizer.param_groups()[1].options()).betas();
    EXPECT_LT(momentum, 0.8);
    EXPECT_EQ(std::get<0>(betas), momentum);
  }
}

TEST_P(Combining, AScheduleOfAMemberIsNotDroppedInSilence) {
  ExponentialDecay schedule(parts_.adamw, 0.5);
  const std::string error = error_from([&] {
    CombinedOptimizer optimizer = parts_.combined();
    model_.take_steps(optimizer, 0, 1);
    schedule.step();
    EXPECT_EQ(optimizer.param_groups()[1].options().get_lr(), 0.005);
  });
  EXPECT_THAT(error, ::testing::AnyOf("no error", HasSubstr("combine")));
}

TEST_P(Combining, UnnamedParametersAreNamedByTheirNewGroupsAndSummedInFp32) {
  CombinedOptimizer optimizer =
      combine(combine(Muon(model_.some(0, 2).values()), SGD(model_.some(2, 3).values())), AdamW(model_.some(3, 4)));
  optimizer.add_group(model_.some(4, 5).values());
  EXPECT_THAT(optimizer.master_weights().keys(), ElementsAre("group0.parameter0", "group0.parameter1",
                                                             "group1.parameter0", "3.weight", "group3.parameter0"));
  EXPECT_TENSORS(optimizer.master_weights(model_), state_of(model_));
  for (const at::Tensor& weight : model_.weights) {
    for (const int gradient : {256, 1}) (weight.sum() * gradient).backward();
    EXPECT_TENSORS(weight.grad(), torch::full(weight.sizes(), 257));
  }
}

TEST_P(Combining, ALateGroupTakesTheRuleAndTheOptionsOfTheLastMember) {
  const AdamWOptions adamw = {.lr = 0.01, .weight_decay = 0.5};
  CombinedOptimizer optimizer = combine(std::move(parts_.muon), AdamW(model_.some(3, 4), adamw));
  EXPECT_ERROR("ns_steps", optimizer.add_group(model_.some(4, 5), {.ns_steps = 1}));
  EXPECT_ERROR("already in a group", optimizer.add_group(model_.some(0, 1), {}, "again."));
  optimizer.add_group(model_.some(4, 5));
  optimizer.set_group_options(0, {.ns_steps = 3});
  apart_.muon.set_group_options(0, {.ns_steps = 3});
  model_.take_steps(optimizer, 0, 2);
  for (const int step : {0, 1}) apart_.step_apart(step);
  EXPECT_TENSORS(optimizer.master_weights(), apart_.masters_apart());

  CombinedOptimizer muon_last = combine(std::move(apart_.adamw), std::move(apart_.muon));
  EXPECT_ERROR("'vector'", muon_last.add_group({{"vector", torch::ones({2}, device())}}));
}

TEST_P(Combining, ARefusalLeavesTheMembersAsTheyWere) {
  parts_.muon.set_max_grad_norm(1000);
  parts_.muon.enable_ema(0.5);
  parts_.step_apart(0);
  const auto with = [&](Optimizer&& other) { CombinedOptimizer(std::move(parts_.muon), std::move(other)); };
  const at::Tensor extra = torch::ones({2}, device());
  EXPECT_ERROR("'again'", with(AdamW({{"again", model_.weights[0]}})));
  EXPECT_ERROR("same memory", with(AdamW({{"alias", model_.weights[0].detach()}})));
  EXPECT_ERROR("'0.weight'", with(AdamW({{"0.weight", extra}})));
  EXPECT_ERROR("max_grad_norm", with(AdamW({{"extra", extra}}, {.max_grad_norm = 2})));
  EXPECT_ERROR("ampguard", with(std::move(parts_.muon)));
  parts_.adamw.enable_ema(0.25);
  EXPECT_ERROR("EMA", with(std::move(parts_.adamw)));
  parts_.step_apart(1);
  for (const int step : {0, 1}) apart_.step_apart(step);
  EXPECT_TENSORS(parts_.masters_apart(), apart_.masters_apart());
}

TEST_P(Combining, AStateLoadsOnlyIntoTheSameRulesForTheSameParameters) {
  CombinedOptimizer optimizer = parts_.combined();
  model_.take_steps(optimizer, 0, 2);
  const NamedTensors state = optimizer.state_dict();
  const GivenGradients& other = apart_.model;
  const auto expect_refused = [&](Optimizer&& into, const std::string& part) {
    const NamedTensors before = into.state_dict();
    EXPECT_ERROR(part, into.load_state_dict(state));
    EXPECT_TENSORS(into.state_dict(), before);
  };
  const std::string kind = "another kind of optimizer";
  expect_refused(AdamW(ParameterGroups{{other.some(0, 3)}, {other.some(3, 5)}}), kind);
  expect_refused(combine(SGD(other.some(0, 3), {.momentum = 0.95}), AdamW(other.some(3, 5))), kind);
  expect_refused(combine(AdamW(other.some(3, 5)), Muon(other.some(0, 3))), kind);
  // A matrix that has gone from one member to the other must not take the first one's moments with it.
  expect_refused(combine(Muon(other.some(0, 2)), AdamW(other.some(2, 5))), "2.weight");
  NamedTensors more = other.some(0, 3);
  more.update(other.some(4, 5));
  expect_refused(combine(Muon(more), AdamW(other.some(3, 4))), "4.weight");

  CombinedOptimizer resumed = apart_.combined();
  load_into(apart_.model, state_of(model_));
  resumed.load_state_dict(state);
  model_.take_steps(optimizer, 2, 3);
  other.take_steps(resumed, 2, 3);
  EXPECT_TENSORS(resumed.state_dict(), optimizer.state_dict());
}

}  // namespace
}  // namespace ampguard::testing
