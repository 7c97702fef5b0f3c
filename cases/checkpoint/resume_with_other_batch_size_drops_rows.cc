#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/transformers/issues/21271",
      .symptom = "A run that is resumed at another batch size passes over the wrong amount of data, with no warning.",
      .cause = "The checkpoint counts batches, and does not record their size."};
  // A job goes through 16 rows and returns those that it trained on. The first one ends after two batches.
  const auto scenario = [](Run& run, const auto& job) {
    Tensors rows = job(run, 2, /*resumed=*/false);
    const auto resume_at = [&](int64_t size) { rows.push_back(torch::cat(job(run, size, /*resumed=*/true))); };
    // A user who is told that the batch size must not change goes back to the old one.
    if (throws<c10::ValueError>([&] { resume_at(4); })) resume_at(2);
    run.observe("uses of each row", torch::bincount(torch::cat(rows), {}, 16));
  };
  const auto counting_batches = [](Run& run, int64_t size, bool resumed) {
    at::Tensor done = torch::tensor(0);
    if (resumed) torch::load(done, run.path("run"));
    const Tensors batches = torch::arange(16).split(size);
    Tensors rows(batches.begin() + done.item<int64_t>(), resumed ? batches.end() : batches.begin() + 2);
    torch::save(done + std::ssize(rows), run.path("run"));
    return rows;
  };
  const auto with_a_trainer = [](Run& run, int64_t size, bool resumed) {
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters());
    Tensors rows;
    Trainer trainer = trainer_for(run, model, optimizer, [&](const Batch& batch) {
      rows.push_back(batch[0]);
      return model.loss({1});
    });
    if (resumed) trainer.load(run.path("run"));
    const Sampler sampler(16, {.batch_size = size, .shuffle = false});
    trainer.fit(sampler.batches([](const at::Tensor& chosen) { return Batch{chosen}; }),
                {.max_steps = resumed ? std::nullopt : std::optional<int64_t>(2), .save_to = run.path("run")});
    return rows;
  };

  Check& check = failure.add("each_row_is_used_once", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("uses of each row", Values(16, 1)); };
  check.reported = [=](Run& run) { scenario(run, counting_batches); };
  check.symptom = {.violates = {"uses of each row"}, .shows = [](Expect& shown) {
                     shown.values("uses of each row", {1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1});
                   }};
  check.fixed = [=](Run& run) { scenario(run, with_a_trainer); };
  const auto insisting = [=](Run& run) {
    with_a_trainer(run, 2, /*resumed=*/false);
    with_a_trainer(run, 4, /*resumed=*/true);
  };
  check.also.push_back({.name = "the report's own calls", .arm = insisting, .refusal = "another batch size"});
}

}  // namespace ampguard::harness
