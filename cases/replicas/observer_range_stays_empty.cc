#include "harness/case.h"
#include "harness/upstream/broadcast.h"

namespace ampguard::harness {
namespace {

// Its buffer has no elements until the first pass, so that pass cannot write in place.
struct Observer : nn::Cloneable<Observer> {
  Observer() { Observer::reset(); }

  void reset() override { maximum = register_buffer("maximum", torch::empty({0})); }

  at::Tensor forward(const at::Tensor& rows) const {
    maximum.set_data(torch::cat({maximum.flatten(), rows.flatten()}).max());
    return rows;
  }

  at::Tensor maximum;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/pull/37032",
                    .symptom = "After passes under DataParallel, quantization's observers still have no range.",
                    .cause = "They replace their empty buffers on the replicas, and that never reaches the model."};
  const auto run_through = [](Run& run, const std::function<void(nn::Module&, const at::Tensor&)>& pass) {
    Observer observer;
    observer.to(run.device());
    pass(observer, column(run, {10, 2}));
    run.observe("elements of the maximum", static_cast<double>(observer.maximum.numel()));
    run.observe("maximum", observer.maximum);
  };

  Check& check = failure.add("the_model_learns_the_range", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("elements of the maximum", 1);
    expect.values("maximum", {10});
  };
  check.reported = [=](Run& run) {
    run_through(run, [](nn::Module& observer, const at::Tensor& rows) {
      upstream::pass_on_replicas(observer, forward_of<Observer>, rows);
    });
  };
  check.symptom = {.violates = {"elements of the maximum", "maximum"},
                   .shows = [](Expect& shown) { shown.equal("elements of the maximum", 0); }};
  const auto on_replicas = [=](Run& run, const BufferRules& rules) {
    run_through(run, [&](nn::Module& observer, const at::Tensor& rows) {
      replicas_of(run, observer, 2, forward_of<Observer>, {.buffers = rules}).forward({rows});
    });
  };
  check.fixed = [=](Run& run) { on_replicas(run, {{"maximum", BufferRule::kMax}}); };
  check.also.push_back(
      {.name = "the report's own calls", .arm = [=](Run& run) { on_replicas(run, {}); }, .refusal = "has no rule"});
}

}  // namespace ampguard::harness
