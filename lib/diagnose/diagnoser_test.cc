#include "ampguard/diagnose/diagnoser.h"

#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/forecaster.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Diagnosing : public LibraryTest {
 protected:
  void SetUp() override {
    LibraryTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    model->to(device());
    rows = torch::randn({6, 2}, device());
  }

  Diagnoser diagnoser(const std::function<at::Tensor(const at::Tensor&)>& loss_of_output, double scale = 1) {
    return {*model,
            [this, loss_of_output](const Batch& batch) { return loss_of_output(model->forward(batch[0])); },
            {.precision = at::kHalf, .scale = scale}};
  }
  static at::Tensor squared(const at::Tensor& output) { return output.square().mean(); }

  nn::Sequential model{nn::Linear(2, 3), nn::BatchNorm1d(3), nn::Dropout(0.1), nn::Linear(3, 1)};
  at::Tensor rows;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Diagnosing);

TEST_P(Diagnosing, ExplainsTheReportedLstmOverflowAsRoutine) {
  Forecaster lstm(named(load_reference("lstm_mse.json")["cases"], "report"), device());
  Adam optimizer(lstm.named_parameters());
  Trainer trainer(lstm, optimizer,
                  [&](const Batch& batch) { return torch::mse_loss(lstm.forward(batch[0]), batch[1]); },
                  {.precision = at::kHalf});
  trainer.train_batch(lstm.batch);
  const Diagnosis diagnosis = trainer.diagnoser().explain(lstm.batch);
  EXPECT_EQ(diagnosis.cause, Cause::kScaleTooHigh);
  EXPECT_THAT(diagnosis.text,
              HasSubstr("The loss gradient of -96800 (-1.477 x 65536) from MseLossBackward0 does not fit "
                        "fp16. Everything fits at scale 32768. This is routine"));
  EXPECT_THAT(diagnosis.parameters, ::testing::Contains("linear.weight"));
  EXPECT_EQ(trainer.train_batch(lstm.batch).step->scale(), 32768);
  EXPECT_EQ(trainer.diagnoser().explain(lstm.batch).cause, Cause::kNone);
}

TEST_P(Diagnosing, FindsAnOverflowDeepInBackward) {
  nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
  layer->to(device());
  const Diagnosis diagnosis = Diagnoser(*layer, [&](const Batch& batch) { return layer(batch[0]).sum(); },
                                        {.precision = at::kHalf, .scale = 1024})
                                  .explain({torch::full({1, 1}, 300.0, device())});
  EXPECT_THAT(diagnosis.operation, HasSubstr("MmBackward"));
  EXPECT_EQ(diagnosis.value, 300 * 1024);
  EXPECT_EQ(diagnosis.fitting_scale, 128);
}

TEST_P(Diagnosing, TellsBadInputFromAForwardOverflow) {
  rows[4][1] = NAN;
  EXPECT_EQ(diagnoser(squared).explain({rows}).cause, Cause::kBadInput);
  rows[4][1] = 1e6;
  for (const at::ScalarType weights : {at::kFloat, at::kHalf}) {
    cast_weights(*model, weights);
    const Diagnosis diagnosis = diagnoser(squared).explain({rows});
    EXPECT_EQ(diagnosis.cause, Cause::kForwardOverflow);
    EXPECT_EQ(diagnosis.operation, "aten::addmm");  // nn::Linear calls this operator.
    EXPECT_THAT(diagnosis.parameters, ::testing::UnorderedElementsAre("0.weight", "0.bias"));
    EXPECT_EQ(model->parameters().front().scalar_type(), weights);
  }
}

TEST_P(Diagnosing, NamesANanOfTheModelsOwnInEitherPass) {
  const Diagnosis forward = diagnoser([](const at::Tensor& output) {
                              const at::Tensor masked = output.masked_fill(output > 1e4, -INFINITY);
                              return (-masked.abs() - 1).log().mean();
                            }).explain({rows});
  EXPECT_EQ(forward.cause, Cause::kModelFault);
  EXPECT_EQ(forward.operation, "aten::log");
  EXPECT_THAT(forward.parameters.at(0), ::testing::StartsWith("3."));

  const Diagnosis backward =
      diagnoser([](const at::Tensor& output) { return (output.sum() * 0).sqrt(); }, 1024).explain({rows});
  EXPECT_EQ(backward.cause, Cause::kModelFault);
  EXPECT_TRUE(backward.in_backward);
  EXPECT_EQ(backward.operation, "SqrtBackward0");

  model->parameters().back().data().fill_(NAN);
  EXPECT_THAT(diagnoser(squared).explain({rows}).text, HasSubstr("Such weights: 3.bias."));
}

TEST_P(Diagnosing, FindsTheBadRowsBehindBatchNormAndLeavesNoTrace) {
  rows[1][0] = NAN;
  rows[4][1] = 1e6;
  const NamedTensors before = state_of(*model);
  torch::manual_seed(3);
  const at::Tensor next_random = torch::rand({2}, device());
  torch::manual_seed(3);
  EXPECT_THAT(diagnoser(squared, 8192).bad_rows({rows}), ElementsAre(1, 4));
  diagnoser(squared).explain({rows});
  EXPECT_TENSORS(state_of(*model), before);
  EXPECT_TENSORS(torch::rand({2}, device()), next_random);
  EXPECT_FALSE(model->parameters().front().grad().defined());
  EXPECT_FALSE(at::hasCallbacks());

  EXPECT_ERROR("give bad_rows() the axes", diagnoser(squared).bad_rows({rows, torch::ones({2})}));
  EXPECT_THAT(diagnoser(squared).bad_rows({rows, torch::ones({2})}, {0, std::nullopt}), ElementsAre(1, 4));
}

TEST_P(Diagnosing, ShowsMissingZeroAndUnderflowingGradients) {
  nn::ParameterDict weights;
  for (const char* name : {"unused", "dead", "tiny"})
    weights->insert(name, torch::ones({4}, device()).requires_grad_());
  cast_weights(*weights, at::kHalf);
  const auto flow_at = [&](double scale) {
    const auto loss = [&](const Batch& batch) { return ((weights["tiny"] * batch[0]) + (weights["dead"] * 0)).sum(); };
    return Diagnoser(*weights, loss, {.scale = scale})
        .gradient_flow({torch::tensor({1.0, 1e-9, 1e-9, 0.0}).to(device())});
  };
  const GradientFlow unscaled = flow_at(1);
  EXPECT_THAT(unscaled.without_gradient, ElementsAre("unused"));
  EXPECT_THAT(unscaled.only_zeros, ElementsAre("dead"));
  EXPECT_EQ(unscaled.underflow["dead"], 0);
  EXPECT_EQ(unscaled.underflow["tiny"], 0.5);
  EXPECT_EQ(flow_at(1024).underflow["tiny"], 0);
}

// Scores of 6.4e5 overflow fp16. A mask may be the batch's, the model's, or made on the way.
TEST_P(Diagnosing, BlamesNoHealthyMask) {
  nn::Linear query(4, 4);
  nn::init::constant_(query->weight, 100);
  query->to(device());
  const at::Tensor allowed = torch::ones({3, 3}, device()).tril();
  const at::Tensor buffer = query->register_buffer("mask", allowed.log());
  using Mask = std::function<at::Tensor(const at::Tensor&, const Batch&)>;
  const std::vector<Mask> masks = {
      [&](const at::Tensor& scores, const Batch& batch) { return scores + batch[1]; },
      [&](const at::Tensor& scores, const Batch& /*batch*/) { return scores + buffer; },
      [&](const at::Tensor& scores, const Batch& batch) { return scores + batch[1].exp().log(); },
      [&](const at::Tensor& scores, const Batch& batch) { return scores.masked_fill(batch[1].isinf(), -INFINITY); }};
  for (size_t index = 0; index < masks.size(); ++index) {
    const auto loss = [&](const Batch& batch) {
      const at::Tensor hidden = query(batch[0]);
      return masks[index](hidden.matmul(hidden.mT()), batch).softmax(-1).matmul(hidden).mean();
    };
    const Diagnoser in_fp16(*query, loss, {.precision = at::kHalf});
    const Diagnosis overflow = in_fp16.explain({torch::ones({2, 3, 4}, device()), allowed.log()});
    EXPECT_EQ(overflow.cause, Cause::kForwardOverflow) << index;
    EXPECT_EQ(overflow.operation, "aten::matmul") << index;
    const at::Tensor small = torch::full({2, 3, 4}, 0.01, device());
    EXPECT_EQ(in_fp16.explain({small, allowed.log()}).cause, Cause::kNone) << index;
    if (index == 1) continue;
    const Diagnosis empty_row = in_fp16.explain({small, allowed.tril(-1).log()});
    EXPECT_EQ(empty_row.operation, "aten::softmax") << index;
    EXPECT_THAT(empty_row.text, HasSubstr("as when all of it is masked")) << index;
  }
}

TEST_P(Diagnosing, NamesAFrozenWeightOrAnInputThatWasNotFiniteAlready) {
  rows[2][0] = -INFINITY;
  EXPECT_EQ(diagnoser(squared).explain({rows}).cause, Cause::kBadInput);
  model[0]->parameters()[0].requires_grad_(false)[0][0] = NAN;
  const Diagnosis frozen = diagnoser(squared).explain({torch::ones({2, 2}, device())});
  EXPECT_THAT(frozen.parameters, ElementsAre("0.weight"));
  EXPECT_EQ(frozen.module, "0");
}

TEST_P(Diagnosing, PassesOverValuesThatAreMaskedAway) {
  const Diagnosis forward = diagnoser([](const at::Tensor& output) {
                              const at::Tensor harmless = (output.detach() - 1e3).sqrt().nan_to_num();
                              return (output + harmless).mul(0).add(2).acos().mean();
                            }).explain({rows});
  EXPECT_EQ(forward.operation, "aten::acos");
  const Diagnosis backward = diagnoser([](const at::Tensor& output) {
                               const at::Tensor zero = output.mul(0).norm(2).square().pow(0.5);
                               return zero + (output - 1e3).relu().sqrt().mean();
                             }).explain({rows});
  EXPECT_EQ(backward.operation, "PowBackward0");
  const Diagnosis hidden = diagnoser([](const at::Tensor& output) {
                             return torch::where(output > 1e3, (output - 1e3).log() * output, 0).mean();
                           }).explain({rows});
  EXPECT_EQ(hidden.operation, "aten::log");
}

struct Root : nn::Module {
  // NOLINTNEXTLINE(readability-make-member-function-const): a Sequential takes no const forward()
  at::Tensor forward(const at::Tensor& input) { return (input.abs() * factor).sqrt(); }
  double factor = 1;
};

TEST_P(Diagnosing, NamesAModuleThatHasNoWeights) {
  const auto roots = std::array{std::make_shared<Root>(), std::make_shared<Root>(), std::make_shared<Root>()};
  model = nn::Sequential(roots[0], nn::Linear(2, 2), roots[1], roots[2], nn::Linear(2, 1));
  model->to(device());
  for (const auto& [index, name] : {std::pair(0, "0"), std::pair(1, "2"), std::pair(2, "3")}) {
    roots.at(index)->factor = -1;
    EXPECT_EQ(diagnoser(squared).explain({rows}).module, name);
    roots.at(index)->factor = 1;
  }
}

// Dropout empties a row in about one step of 30, and that row's root has no finite gradient.
TEST_P(Diagnosing, ExplainsEverySkippedStepOnItsOwnBatchesAndDraws) {
  nn::Sequential net(nn::Linear(3, 3), nn::Dropout(0.2));
  net->to(device());
  AdamW optimizer(net->named_parameters());
  const auto loss = [&](const Batch& batch) { return net->forward(batch[0]).square().sum(1).sqrt().mean(); };
  Trainer trainer(net, optimizer, loss,
                  {.precision = at::kBFloat16, .accumulate = 2, .on_bad_batch = BadBatchPolicy::kSilent});
  int skipped = 0;
  for (int index = 0; skipped < 4 && index < 2000; ++index) {
    const Batch batch = {torch::randn({8, 3}, device())};
    const std::optional<StepResult> step = trainer.train_batch(batch).step;
    if (!step || step->applied()) {
      EXPECT_ERROR("explain() needs a batch", trainer.diagnoser().explain());
      continue;
    }
    ++skipped;
    EXPECT_EQ(trainer.diagnoser().explain().operation, "SqrtBackward0");
    EXPECT_EQ(trainer.diagnoser().explain(batch).cause, Cause::kModelFault);
  }
  EXPECT_EQ(skipped, 4);
}

TEST_P(Diagnosing, SaysWhyALayerDoesNotTrain) {
  nn::ParameterDict weights;
  for (const char* name : {"trained", "detached", "unused", "frozen", "left_out", "at_zero"})
    weights->insert(name, torch::ones({2}, device()).requires_grad_());
  weights["frozen"].requires_grad_(false);
  const at::Tensor unregistered = torch::ones({2}, device()).requires_grad_();
  const at::Tensor temperature = torch::ones({2}, device()).requires_grad_();
  SGD optimizer(Tensors{weights["trained"], weights["detached"], weights["unused"], weights["frozen"], temperature});
  optimizer.add_group(Tensors{weights["at_zero"]}, {.lr = 0});
  const auto loss = [&](const Batch& batch) {
    const at::Tensor made_here = torch::ones_like(batch[0]).requires_grad_();
    return (batch[0] * weights["trained"] * (weights["detached"] * 2).detach() * weights["frozen"] *
            weights["left_out"] * weights["at_zero"] * unregistered * temperature * made_here)
        .sum();
  };
  const Diagnoser with_optimizer(*weights, loss, {.optimizer = &optimizer});
  const auto is = [](const char* name, Untrained reason) { return ::testing::FieldsAre(name, reason); };
  for (const auto& untrained :
       {with_optimizer.explain({rows}).untrained, with_optimizer.gradient_flow({rows}).untrained}) {
    EXPECT_THAT(untrained, ElementsAre(is("detached", Untrained::kDetached), is("unused", Untrained::kUnused),
                                       is("frozen", Untrained::kFrozen), is("left_out", Untrained::kNotInOptimizer),
                                       is("at_zero", Untrained::kZeroRate),
                                       is("a tensor of [2] that aten::mul reads", Untrained::kUnregistered)));
  }
  EXPECT_THAT(with_optimizer.explain({rows}).text, HasSubstr("because their learning rate is 0: at_zero."));
}

}  // namespace
}  // namespace ampguard::testing
