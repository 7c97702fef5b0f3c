#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {
namespace {

struct Quantized : nn::Module {
  explicit Quantized(const Run& run)
      : codes(register_parameter("codes", run.tensor({1, 2, 3, 250}, at::kByte), /*requires_grad=*/false)),
        adapter(register_parameter("adapter", run.tensor({0, 0, 0, 0}))) {}

  at::Tensor codes;
  at::Tensor adapter;
};

// Upstream joins a block's parameters, frozen or not, into one tensor that has to be able to take a gradient.
at::Tensor flat_parameter(const nn::Module& block) {
  for (const at::Tensor& parameter : block.parameters()) {
    TORCH_CHECK_VALUE(parameter.is_floating_point(), "a flat parameter cannot hold an integer dtype");
  }
  return nn::utils::parameters_to_vector(block.parameters());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/109440",
                    .symptom = "A base model that is frozen in uint8 cannot be sharded for training an adapter.",
                    .cause = "Sharding takes only floating parameters."};

  Check& check = failure.add("the_adapter_trains_and_the_codes_stay", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.values("adapter", {-2, -4, -6, -500});
    expect.values("codes", {1, 2, 3, 250});
  };
  check.reported = [](Run& run) { upstream::own_shard(*run.ranks(), flat_parameter(Quantized(run))); };
  check.symptom = {.error = "integer dtype"};
  check.fixed = [](Run& run) {
    Quantized block(run);
    SGD optimizer({{"adapter", block.adapter}}, {.lr = 1});
    const auto loss = [&](const Batch&) {
      const Gathered weights(block);
      return (block.adapter * block.codes).sum();
    };
    Trainer trainer = trainer_for(run, block, optimizer, loss, {.sharded = true, .wrapped = {&block}});
    trainer.fit(std::vector<Batch>(2));
    const Gathered whole(block);
    run.observe("adapter", block.adapter);
    run.observe("codes", block.codes);
  };
}

}  // namespace ampguard::harness
