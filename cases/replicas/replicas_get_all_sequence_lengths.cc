#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/2312",
                    .symptom = "Packing sequences fails on two devices, because there are more lengths than rows.",
                    .cause = "The rows are split, but the lengths are a list, which each replica gets whole."};
  const auto forward = [](nn::Module& gru, const Tensors& in) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(in[0], in[1], /*batch_first=*/true);
    return Tensors{std::get<1>(gru.as<nn::GRU>()->forward_with_packed_input(packed))[0]};
  };
  const auto with_all = [=](const at::Tensor& lengths) {
    return [=](nn::Module& gru, const Tensors& rows) { return forward(gru, {rows[0], lengths}); };
  };
  const auto run_through = [](Run& run, const ReplicaForward& pass) {
    nn::GRU gru(2, 3);
    gru->to(run.device());
    const at::Tensor states = pass(*gru, {torch::randn({4, 5, 2}).to(run.device()), torch::tensor({5, 4, 2, 1})})[0];
    states.mean().backward();
    run.observe("last states", states);
    run.observe("gradients", gradients_of(*gru));
  };

  Check& check = failure.add("lengths_are_split_with_their_rows", Recipe::kModelled);
  check.runs_an_rnn = true;
  check.reference = [=](Run& run) { run_through(run, forward); };
  check.expect = [](Expect& expect) {
    // cuDNN may use TF32 for one batch size and not for another.
    const Tolerance tolerance = {.absolute = expect.run().device().is_cuda() ? 2e-3 : 1e-6};
    expect.as_in_reference("last states", tolerance);
    expect.as_in_reference("gradients", tolerance);
  };
  check.reported = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) {
      return upstream::naive_parallel(gru, 2, with_all(in[1]), {in[0]});
    });
  };
  check.symptom = {.error = "Expected `len(lengths)` to be equal to batch_size"};
  check.fixed = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) {
      return replicas_of(run, gru, 2, forward, {.inputs = {{}, {.stays = true}}}).forward(in);
    });
  };
  const auto as_reported = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) {
      return replicas_of(run, gru, 2, with_all(in[1])).forward({in[0]});
    });
  };
  check.also.push_back({.name = "the report's own calls", .arm = as_reported, .refusal = check.symptom.error});
}

}  // namespace ampguard::harness
