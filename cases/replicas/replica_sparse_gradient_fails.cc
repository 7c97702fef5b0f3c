#include "harness/case.h"
#include "harness/upstream/broadcast.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/1456",
                    .symptom = "Backward throws for a sparse embedding under DataParallel.",
                    .cause = "The replicas' gradients go to code that packs dense tensors for adding them."};
  // Both replicas look up row 1, and neither the last.
  const auto run_through = [](Run& run, const std::function<at::Tensor(nn::Embedding, const at::Tensor&)>& look_up) {
    nn::Embedding table(nn::EmbeddingOptions(3, 1).sparse(true));
    table->to(run.device());
    look_up(table, run.tensor({0, 1, 1, 1}, at::kLong)).sum().backward();
    run.observe("gradient", table->weight.grad().to_dense());
    run.observe("is sparse", table->weight.grad().is_sparse() ? 1 : 0);
  };

  Check& check = failure.add("sparse_gradients_are_added", Recipe::kModelled);
  check.no_witness =
      "PyTorch mended it in 2017, and the releases before that need an older Python than a witness can have";
  check.expect = [](Expect& expect) {
    expect.values("gradient", {1, 3, 0});
    expect.equal("is sparse", 1);
  };
  check.reported = [=](Run& run) { run_through(run, upstream::embed_on_replicas); };
  check.symptom = {.error = "not implemented for sparse tensors"};
  check.fixed = [=](Run& run) {
    run_through(run, [&](nn::Embedding table, const at::Tensor& indices) {
      return replicas_of(run, *table, 2, forward_of<nn::Embedding>).forward({indices})[0];
    });
  };
}

}  // namespace ampguard::harness
