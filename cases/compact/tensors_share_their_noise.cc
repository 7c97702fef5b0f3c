#include "cases/compact/stochastic_adam.h"
#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {
namespace {

// The result is the largest correlation between the values and a rotation of them. It is 1 if they repeat.
double largest_correlation(const at::Tensor& values) {
  const at::Tensor wide = values.cpu().to(at::kDouble);
  const at::Tensor by_shift = torch::fft::irfft(torch::fft::rfft(wide - wide.mean()).abs().square());
  return (by_shift.slice(0, 1).abs().max() / by_shift[0]).item<double>();
}

}  // namespace

// The reported kernel needs a GPU, so the witness is another package, adv_optm. It gives every rank the same seed, and
// therefore has this fault once the ranks round different tensors, as they do under ZeroRedundancyOptimizer.
AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/karpathy/llm.c/pull/597",
                    .symptom = "Stochastic rounding uses one random number for many parameters, so they err together.",
                    .cause = "The noise depends on the place within a tensor, but not on which tensor that is."};
  // Two tensors of this size get the gradient 1 everywhere, so their first moments differ only by their rounding.
  static constexpr int64_t kSize = 1 << 14;
  const auto ours = [](bool sharded) {
    return [=](Run& run) {
      nn::Module model;
      const at::Tensor left = model.register_parameter("left", run.tensor(Values(kSize, 1), at::kBFloat16));
      const at::Tensor right = model.register_parameter("right", run.tensor(Values(kSize, 1), at::kBFloat16));
      AdamW optimizer(model.named_parameters(), {.compact = true});
      const auto loss = [&](const Batch&) { return (left + right).sum(at::kFloat); };
      trainer_for(run, model, optimizer, loss, {.sharded = sharded}).fit(std::vector<Batch>(1));
      const NamedTensors state = optimizer.state_dict();
      const at::Tensor moments = at::cat({state["parameter/left/first_moment"], state["parameter/right/first_moment"]});
      run.observe("mean moment", moments.mean(at::kDouble));
      run.observe("largest correlation", largest_correlation(moments));
    };
  };

  Check& check = failure.add("each_element_has_its_own_noise", Recipe::kModelled);
  check.ranks = 2;
  // With independent noise, the mean has a standard deviation of 1.1e-6, and a correlation one of at most 0.008.
  // Rounding to nearest would put the mean off by 1e-4.
  check.expect = [](Expect& expect) {
    expect.equal("mean moment", 0.1, {.absolute = 1e-5});
    expect.below("largest correlation", 0.05);
  };
  check.reported = [](Run& run) {
    upstream::StochasticAdam of_own_tensor(run.tensor(Values(kSize, 1), at::kBFloat16), 1e-3);
    of_own_tensor.step(1);
    const at::Tensor moments = upstream::gather_shards(run, of_own_tensor.state.first_moment);
    run.observe("mean moment", moments.mean(at::kDouble));
    run.observe("largest correlation", largest_correlation(moments));
  };
  check.symptom = {.violates = {"largest correlation"},
                   .shows = [](Expect& shown) { shown.equal("largest correlation", 1, {.absolute = 1e-9}); }};
  check.fixed = ours(/*sharded=*/true);
  check.also.push_back({.name = "with whole state on each rank", .arm = ours(/*sharded=*/false)});
}

}  // namespace ampguard::harness
