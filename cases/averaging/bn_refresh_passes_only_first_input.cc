#include "harness/case.h"

namespace ampguard::harness {
namespace {

struct TwoInputs : nn::Module {
  explicit TwoInputs(const Run& run) : norm(register_module("norm", batch_norm_layer(run))) {}
  at::Tensor forward(const at::Tensor& signal, const at::Tensor& baseline) { return norm(signal - baseline); }
  nn::BatchNorm1d norm;
};

using Model = std::shared_ptr<TwoInputs>;

// The differences are {0, 2} and {2, 4}.
Arm with(const std::function<void(Run&, const Model&, const std::vector<Batch>&)>& refresh) {
  return [=](Run& run) {
    const Model model = std::make_shared<TwoInputs>(run);
    refresh(run, model, {{column(run, {1, 3}), column(run, {1, 1})}, {column(run, {4, 6}), column(run, {2, 2})}});
    run.observe("mean and variance", torch::cat({model->norm->running_mean, model->norm->running_var}));
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/49082",
                    .symptom = "BatchNorm cannot be refreshed after averaging if the model takes several inputs.",
                    .cause = "The refresh calls the model itself, with the first element of each batch alone."};
  Check& check = failure.add("every_input_reaches_the_model", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("mean and variance", {2, 2}, {.absolute = 1e-6}); };
  check.reported = with([](Run&, const Model& model, const std::vector<Batch>& batches) {
    model->norm->reset_running_stats();
    model->norm->options.momentum(std::nullopt);
    nn::AnyModule any_model(model);
    for (const Batch& batch : batches) any_model.forward(batch[0]);
  });
  // Python and LibTorch both say that the call is short of one, in different words.
  check.symptom = {.error = " argument"};
  check.fixed = with([](Run&, const Model& model, const std::vector<Batch>& batches) {
    refresh_batch_norm(*model, batches,
                       [&](const Batch& batch) { return model->forward(batch[0], batch[1]).defined(); });
  });
  const auto after_swa = [](Run& run, const Model& model, const std::vector<Batch>& batches) {
    SGD optimizer(model->named_parameters(), {.lr = 1});
    const auto loss = [&](const Batch& batch) { return model->forward(batch[0], batch[1]).mean(); };
    trainer_for(run, *model, optimizer, loss, {.swa = SwaOptions{}}).fit(batches);
  };
  check.also.push_back({.name = "the Trainer's refresh", .arm = with(after_swa)});
}

}  // namespace ampguard::harness
