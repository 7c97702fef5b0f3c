#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Robbyant/lingbot-vla-v2/issues/41",
                    .symptom = "All ranks draw the same noise at every step, so more ranks bring no more of it.",
                    .cause = "One seed goes to every rank's generator."};
  constexpr uint64_t kSeed = 7;
  const auto noisy_loss = [](const Scripted& model, Tensors& draws) {
    return torch::mse_loss(model.w, draws.emplace_back(torch::randn_like(model.w)));
  };
  // Each step has its own distance. Independent draws of 16 numbers lie about 5.7 apart.
  const auto observe = [](Run& run, const Tensors& draws) {
    const at::Tensor by_rank = upstream::gather_shards(run, torch::cat(draws)).view({2, 2, 16});
    run.observe("distance between the ranks' noise", (by_rank[0] - by_rank[1]).norm(2, 1));
  };

  Check& check = failure.add("each_rank_has_its_own_stream", Recipe::kStock);
  check.ranks = 2;
  check.expect = [](Expect& expect) { expect.above("distance between the ranks' noise", 1); };
  check.reported = [=](Run& run) {
    torch::manual_seed(kSeed);
    const Scripted model(run, Values(16, 0));
    torch::optim::SGD optimizer(model.parameters(), 1);
    Tensors draws;
    for (int step = 0; step < 2; ++step) plain_step(run, optimizer, noisy_loss(model, draws));
    observe(run, draws);
  };
  check.symptom = {.violates = {"distance between the ranks' noise"},
                   .shows = [](Expect& shown) { shown.values("distance between the ranks' noise", {0, 0}); }};
  const auto with_a_trainer = [=](Run& run) {
    Scripted model(run, Values(16, 0));
    SGD optimizer(model.named_parameters(), {.lr = 1});
    Tensors draws;
    trainer_for(run, model, optimizer, [&](const Batch&) {
      return noisy_loss(model, draws);
    }).fit(std::vector<Batch>(2));
    observe(run, draws);
  };
  check.fixed = [=](Run& run) {
    torch::manual_seed(kSeed);
    with_a_trainer(run);
  };
  check.also.push_back({.name = "a seed for each rank", .arm = [=](Run& run) {
                          run.ranks()->seed_each_rank(kSeed);
                          with_a_trainer(run);
                        }});
}

}  // namespace ampguard::harness
