#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/issues/2898",
                    .symptom = "A sharded checkpoint cannot be resumed on another number of ranks.",
                    .cause =
                        "Each rank saves its own part of the state, and the loader, which cannot deal the parts out "
                        "anew, refuses them."};
  // They differ from step to step, or Adam would take the same step with no state at all.
  const std::vector<Values> gradients = {{1, 2, 3, 4, 5, 6, 7}, {7, 6, 5, 4, 3, 2, 1}, {-1, 1, -1, 1, -1, 1, -1}};

  Check& check = failure.add("from_2_ranks_to_3_and_to_1", Recipe::kModelled);
  check.ranks = 3;
  check.reference = [=](Run& run) {
    const Scripted model(run, Values(7));
    torch::optim::Adam optimizer(model.parameters(), 0.1);
    for (const Values& each : gradients) plain_step(run, optimizer, model.loss(each));
    for (const char* name : {"Adam on 3", "Adam on 1"}) run.observe(name, adam_state(optimizer));
    for (const char* name : {"weights on 3", "weights on 1"}) run.observe(name, model.w);
  };
  check.expect = [](Expect& expect) {
    for (const char* name : {"Adam on 3", "Adam on 1", "weights on 3", "weights on 1"})
      expect.as_in_reference(name, {.absolute = 1e-6});
  };
  check.reported = [=](Run& run) {
    const auto train_on = [&](const Ranks& ranks, int first, int end) {
      const at::Tensor shard = upstream::own_shard(ranks, run.tensor(Values(7)));
      torch::optim::Adam optimizer({shard}, 0.1);
      const std::string own_file = run.path(c10::str("rank", ranks.rank()));
      at::Tensor saved_on = at::scalar_tensor(ranks.size(), at::kLong);
      if (first > 0) torch::load(saved_on, run.path("ranks"));
      TORCH_CHECK(saved_on.item<int>() == ranks.size(), "the shards are for a world size of ", saved_on.item<int>(),
                  " but the current world size is ", ranks.size());
      if (first > 0) torch::load(optimizer, own_file);
      for (int step = first; step < end; ++step)
        plain_step(run, optimizer, shard.dot(upstream::own_shard(ranks, run.tensor(gradients[step]))));
      torch::save(optimizer, own_file);
      if (ranks.rank() == 0) torch::save(saved_on, run.path("ranks"));
    };
    if (const std::shared_ptr<Ranks> two = run.first_ranks(2)) train_on(*two, 0, 2);
    run.ranks()->barrier();
    train_on(*run.ranks(), 2, 3);
  };
  check.symptom = {.error = "world size of 2 but the current world size is 3"};
  check.fixed = [=](Run& run) {
    const auto train_on = [&](const std::shared_ptr<Ranks>& ranks, int first, int end) {
      Scripted model(run, Values(7));
      Adam optimizer(model.named_parameters(), {.lr = 0.1});
      Trainer trainer(model, optimizer, model.loss_function(),
                      {.callbacks = run.recorder(), .ranks = ranks, .sharded = true});
      if (first > 0) trainer.load(run.path("run"));
      for (int step = first; step < end; ++step) trainer.train_batch(gradient(gradients[step]));
      if (first == 0) trainer.save(run.path("run"));
      run.observe(c10::str("Adam on ", ranks ? ranks->size() : 1), adam_state(optimizer));
      run.observe(c10::str("weights on ", ranks ? ranks->size() : 1), model.w);
    };
    if (const std::shared_ptr<Ranks> two = run.first_ranks(2)) train_on(two, 0, 2);
    run.ranks()->barrier();
    train_on(run.ranks(), 2, 3);
    train_on(nullptr, 2, 3);
  };
}

}  // namespace ampguard::harness
