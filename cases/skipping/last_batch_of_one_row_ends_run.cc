#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/jrzaurin/pytorch-widedeep/issues/96",
                    .symptom = "BatchNorm throws at the end of an epoch whose rows are one more than fill its batches.",
                    .cause = "The trainer keeps the last batch, and one row has no variance."};
  namespace data = torch::data;
  const auto rows = [](const Run& run) { return column(run, {1, 2, 3, 4, 5, 6, 7, 8, 9}); };
  const auto loader = [=](const Run& run) {
    return data::make_data_loader<data::samplers::SequentialSampler>(
        data::datasets::TensorDataset(rows(run)).map(data::transforms::Stack<data::TensorExample>()), 4);
  };
  const auto observe = [](Run& run, nn::BatchNorm1d norm) {
    run.observe("bias", norm->bias);
    run.observe("running mean", norm->running_mean);
  };
  const auto fit = [=](Run& run, const Batches& batches) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    SGD optimizer(norm->named_parameters(), {.lr = 1});
    trainer_for(run, *norm, optimizer, [&](const Batch& batch) { return norm(batch[0]).mean(); }).fit(batches);
    observe(run, norm);
  };

  Check& check = failure.add("the_epoch_ends_after_its_full_batches", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("bias", {-2}, {.absolute = 1e-6});
    expect.values("running mean", {(0.09 * 2.5) + (0.1 * 6.5)}, {.absolute = 1e-6});
  };
  check.reported = [=](Run& run) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    torch::optim::SGD optimizer(norm->parameters(), 1);
    const auto batches = loader(run);
    for (const data::TensorExample& batch : *batches) plain_step(run, optimizer, norm(batch.data).mean());
    observe(run, norm);
  };
  check.symptom = {.error = "Expected more than 1 value per channel"};
  check.fixed = [=](Run& run) {
    const Sampler sampler(9, {.batch_size = 4, .shuffle = false, .drop_last = true});
    fit(run, sampler.batches([&](const at::Tensor& chosen) { return Batch{rows(run).index({chosen})}; }));
  };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { fit(run, *loader(run)); },
                        .refusal = "Expected more than 1 value per channel"});
}

}  // namespace ampguard::harness
