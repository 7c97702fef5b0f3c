#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {
namespace {

// Two gains, each sharded on its own. The second is frozen.
struct Block : nn::Module {
  explicit Block(const Run& run)
      : adapter(register_module("adapter", std::make_shared<Scripted>(run, Values(4, 1)))),
        base(register_module("base", std::make_shared<Scripted>(run, Values(4, 2)))) {
    base->w.set_requires_grad(false);
  }

  // `gain` multiplies by a layer's weight, which it has to gather.
  at::Tensor forward(const at::Tensor& x, const std::function<at::Tensor(const at::Tensor&, Scripted&)>& gain) const {
    return gain(gain(x, *adapter), *base).relu();
  }

  std::shared_ptr<Scripted> adapter;
  std::shared_ptr<Scripted> base;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/deepspeedai/DeepSpeed/pull/8148",
      .symptom = "With sharded parameters and activation checkpointing, backward finds a frozen weight to be empty.",
      .cause = "The replay keeps the frozen parameter itself, and releasing its layer then empties it in place."};

  Check& check = failure.add("the_replay_has_whole_weights", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.values("adapter", Values(4, 0.5));
    expect.values("frozen weight", Values(4, 2));
  };
  check.reported = [](Run& run) {
    const Block block(run);
    std::map<const Scripted*, at::Tensor> shards;
    for (const auto& layer : {block.adapter, block.base}) {
      shards[layer.get()] = upstream::own_shard(*run.ranks(), layer->w).detach();
    }
    // A layer is whole only during its own forward.
    const auto pass = [&](const std::function<void(const at::Tensor&)>& save) {
      block.forward(run.tensor(Values(4, 1)), [&](const at::Tensor& x, Scripted& layer) {
        layer.w.set_data(upstream::gather_shards(run, shards.at(&layer)));
        save(layer.w);
        at::Tensor y = x * layer.w;
        layer.w.set_data(run.tensor({}));
        return y;
      });
    };
    // Checkpointing notes the sizes of what the first pass saves, and holds what the replay saves to them.
    std::vector<int64_t> sizes;
    Tensors replayed;
    pass([&](const at::Tensor& saved) { sizes.push_back(saved.numel()); });
    pass([&](const at::Tensor& saved) { replayed.push_back(saved.requires_grad() ? saved.detach() : saved); });
    TORCH_CHECK(std::ranges::equal(sizes, replayed, {}, {}, &at::Tensor::numel), "the passes have different metadata");
  };
  check.symptom = {.error = "have different metadata"};
  check.fixed = [](Run& run) {
    Block block(run);
    SGD optimizer({{"adapter.w", block.adapter->w}}, {.lr = 0.125});
    const auto gain = [](const at::Tensor& x, Scripted& layer) {
      const Gathered weights(layer);
      return x * layer.w;
    };
    const auto forward = [&](const Tensors& inputs) { return Tensors{block.forward(inputs[0], gain)}; };
    const auto loss = [&](const Batch& batch) { return recompute(block, forward, batch)[0].sum(); };
    Trainer trainer =
        trainer_for(run, block, optimizer, loss, {.sharded = true, .wrapped = {block.adapter.get(), block.base.get()}});
    trainer.fit(std::vector<Batch>(2, {run.tensor(Values(4, 1))}));
    const Gathered whole(block);
    run.observe("adapter", block.adapter->w);
    run.observe("frozen weight", block.base->w);
  };
}

}  // namespace ampguard::harness
