#include "cases/upstream/python_scaler.h"
#include "cases/upstream/stock_autocast.h"
#include "harness/case.h"
#include "harness/ways.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/88474",
      .symptom = "Training goes on after a batch that overflows, but evaluation gives NaN from then on.",
      .cause = "BatchNorm writes its statistics in the forward pass, and skipping the step does not undo that."};
  for (const std::string name : {"overflow_in_forward", "overflow_in_backward"}) {
    const bool in_forward = name != "overflow_in_backward";
    // 1000 x 100 does not fit fp16. Otherwise only the gradient overflows, and the statistics move by a finite amount.
    const auto one_batch = [=](Run& run, const std::function<void(nn::Module&, const LossFunction&)>& train_on) {
      nn::Sequential model(scalar_layer(run, 1000), batch_norm_layer(run));
      if (!in_forward) inject(run, *model, {.tensor = "0.weight"});
      run.remember("statistics", model->named_buffers());
      train_on(*model, [&](const Batch&) { return model->forward(column(run, {in_forward ? 100.0 : 2.0, 1})).mean(); });
      run.observe("statistics", model->named_buffers());
      model->eval();
      run.observe("evaluation", model->forward(column(run, {1})));
    };

    Check& check = failure.add(name, Recipe::kModelled);
    check.expect = [](Expect& expect) {
      expect.unchanged("statistics");
      expect.finite("evaluation");
    };
    check.reported = [=](Run& run) {
      one_batch(run, [&](nn::Module& model, const LossFunction& loss) {
        torch::optim::SGD optimizer(model.parameters(), 0.1);
        const auto forward = [&] { return loss({}).value().mean; };
        upstream::PythonScaler(run).iterate(optimizer,
                                            upstream::under_stock_autocast(run.device(), at::kHalf, forward));
      });
    };
    check.symptom = {.violates = {"running_mean", "running_var", "num_batches_tracked"}};
    if (in_forward) check.symptom.violates.emplace_back("evaluation");
    check.fixed = [=](Run& run) {
      one_batch(run, [&](nn::Module& model, const LossFunction& loss) {
        SGD optimizer(model.named_parameters(), {.lr = 0.1});
        trainer_for(run, model, optimizer, loss, {.precision = at::kHalf}).train_batch({});
      });
    };
    if (!in_forward) continue;
    const auto own_calls = [=](Run& run) {
      one_batch(run, [&](nn::Module& model, const LossFunction& loss) {
        SGD optimizer(model.named_parameters(), {.lr = 0.1});
        Loop loop(run, {.by_hand = true}, model, optimizer, loss, {.precision = at::kHalf});
        loop.train_epoch(std::vector<Batch>(2));  // on a GPU the warning can come an iteration late
      });
    };
    check.also.push_back({.name = "the report's own calls", .arm = own_calls, .warning = "the running statistics"});
  }
}

}  // namespace ampguard::harness
