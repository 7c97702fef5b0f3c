#include "harness/case.h"
#include "harness/upstream/broadcast.h"

namespace ampguard::harness {
namespace {

// Each pass takes one step of the power iteration, towards the first singular vector of diag(4, 1).
struct SpectralNorm : nn::Cloneable<SpectralNorm> {
  SpectralNorm() { SpectralNorm::reset(); }

  void reset() override {
    weight = register_parameter("weight", torch::tensor({4.0, 1.0}).diag());
    u = register_buffer("u", torch::tensor({0.6, 0.8}));
  }

  at::Tensor forward(const at::Tensor& rows) const {
    const at::Tensor product = weight.detach().mv(u);
    // Python's assignment to a buffer gives the name other memory, and so does this.
    u.set_data(product / product.norm());
    return rows.mm(weight) / product.norm();
  }

  at::Tensor weight;
  at::Tensor u;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/11476",
                    .symptom = "Spectral norm does not converge under DataParallel.",
                    .cause = "Its vector is assigned on replicas, and even the first device's is thrown away."};
  constexpr int kPasses = 12;
  const auto rows = [](const Run& run) { return torch::ones({2, 2}, run.device()); };

  Check& check = failure.add("each_pass_goes_on_from_the_last", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("vector", {1, 0}, {.absolute = 1e-5}); };
  check.reported = [=](Run& run) {
    SpectralNorm layer;
    layer.to(run.device());
    for (int pass = 0; pass < kPasses; ++pass) upstream::pass_on_replicas(layer, forward_of<SpectralNorm>, rows(run));
    run.observe("vector", layer.u);
  };
  check.symptom = {.violates = {"vector"},
                   .shows = [](Expect& shown) { shown.values("vector", {0.6, 0.8}, {.absolute = 1e-6}); }};
  check.fixed = [=](Run& run) {
    SpectralNorm layer;
    layer.to(run.device());
    DataParallel parallel = replicas_of(run, layer, 2, forward_of<SpectralNorm>);
    for (int pass = 0; pass < kPasses; ++pass) parallel.forward({rows(run)});
    run.observe("vector", layer.u);
  };
}

}  // namespace ampguard::harness
