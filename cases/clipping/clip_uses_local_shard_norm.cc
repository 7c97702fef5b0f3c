#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/72548",
                    .symptom = "The ordinary clipping function gives wrong gradients on a sharded model.",
                    .cause = "Each rank clips by the norm of its own shard."};
  Check& check = failure.add("the_norm_is_over_all_shards", Recipe::kStock);
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.equal("norm", 5);
    expect.values("weights", {-0.6, -0.8}, {.absolute = 1e-5});
  };
  check.reported = [](Run& run) {
    const Scripted shard(run, {0});
    shard.loss({run.rank() == 0 ? 3.0 : 4.0}).backward();
    run.observe("norm", nn::utils::clip_grad_norm_(shard.parameters(), 1));
    torch::optim::SGD(shard.parameters(), 1).step();
    run.observe("weights", upstream::gather_shards(run, shard.w.detach()));
  };
  check.symptom = {.violates = {"norm", "weights"},
                   .shows = [](Expect& shown) { shown.values("weights", {-1, -1}, {.absolute = 1e-5}); }};
  check.fixed = [](Run& run) {
    Scripted model(run, {0, 0});
    SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = 1});
    run.observe("norm", train(run, model, optimizer, {gradient({3, 4})}, {.sharded = true}).at(0).grad_norm());
    run.observe("weights", model.w);
  };
}

}  // namespace ampguard::harness
