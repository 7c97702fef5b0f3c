#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/43227",
                    .symptom = "From PyTorch 1.7 on, packing sequences refuses lengths that are on a GPU.",
                    .cause = "They have to be on the CPU, and DataParallel moves every input to a replica's device."};
  const auto forward = [](nn::Module& lstm, const Tensors& in) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(in[0], in[1], true, /*enforce_sorted=*/false);
    return Tensors{std::get<0>(std::get<1>(lstm.as<nn::LSTM>()->forward_with_packed_input(packed)))[0]};
  };
  // The caller has both inputs on the CPU.
  const auto run_through = [](Run& run, const ReplicaForward& pass) {
    nn::LSTM lstm(2, 3);
    lstm->to(run.device());
    run.observe("last states", pass(*lstm, {torch::randn({4, 5, 2}), torch::tensor({2, 5, 1, 4})})[0]);
  };
  const auto on_replicas = [=](const DataParallelOptions& options) {
    return [=](Run& run) {
      run_through(run, [&](nn::Module& lstm, const Tensors& in) {
        return replicas_of(run, lstm, 2, forward, options).forward(in);
      });
    };
  };

  Check& check = failure.add("lengths_stay_on_the_cpu", Recipe::kModelled);
  check.no_witness = "the lengths have to be moved to a GPU";
  check.needs_cuda_tensors = true;
  check.runs_an_rnn = true;
  check.reference = [=](Run& run) {
    run_through(run,
                [&](nn::Module& lstm, const Tensors& in) { return forward(lstm, {in[0].to(run.device()), in[1]}); });
  };
  // cuDNN may use TF32 for one batch size and not for another.
  check.expect = [](Expect& expect) { expect.as_in_reference("last states", {.absolute = 2e-3}); };
  check.reported = [=](Run& run) {
    run_through(run, [&](nn::Module& lstm, Tensors in) {
      for (at::Tensor& input : in) input = input.to(run.device());
      return upstream::naive_parallel(lstm, 2, forward, in);
    });
  };
  check.symptom = {.error = "'lengths' argument should be a 1D CPU int64 tensor"};
  check.fixed = on_replicas({.inputs = {{}, {.stays = true}}});
  check.also.push_back({.name = "the report's own calls", .arm = on_replicas({}), .refusal = check.symptom.error});
}

}  // namespace ampguard::harness
