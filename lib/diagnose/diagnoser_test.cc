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

}  // namespace
}  // namespace ampguard::testing
