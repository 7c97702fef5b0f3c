#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/6299",
                    .symptom = "The replicas' outputs cannot be joined when the model packs and unpacks sequences.",
                    .cause = "Each replica pads only up to the longest sequence that it was given."};
  const auto forward = [](nn::Module& gru, const Tensors& inputs) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(inputs[0], inputs[1], /*batch_first=*/true);
    const auto output = std::get<0>(gru.as<nn::GRU>()->forward_with_packed_input(packed));
    return Tensors{std::get<0>(nn::utils::rnn::pad_packed_sequence(output, /*batch_first=*/true))};
  };
  const auto run_through = [](Run& run, const std::function<Tensors(nn::Module&, const Tensors&)>& pass) {
    nn::GRU gru(nn::GRUOptions(2, 3).batch_first(true));
    gru->to(run.device());
    const at::Tensor lengths = torch::tensor({5, 4, 2, 1});
    const at::Tensor output = pass(*gru, {torch::randn({4, 5, 2}).to(run.device()), lengths})[0].cpu();
    run.observe("shape", torch::tensor(output.sizes()));
    run.observe("output", output);
    run.observe("padding", output.index({torch::arange(5) >= lengths.unsqueeze(1)}));
  };

  Check& check = failure.add("outputs_are_padded_to_the_longest", Recipe::kModelled);
  check.runs_an_rnn = true;
  check.reference = [=](Run& run) { run_through(run, forward); };
  check.expect = [](Expect& expect) {
    expect.values("shape", {4, 5, 3});
    expect.equal("padding", torch::zeros({8, 3}));
    expect.as_in_reference("output", {.absolute = 1e-6});
  };
  check.reported = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) { return upstream::naive_parallel(gru, 2, forward, in); });
  };
  check.symptom = {.error = "Expected size 5 but got size 2"};
  check.fixed = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) {
      return replicas_of(run, gru, 2, forward, {.inputs = {{}, {.stays = true}}, .outputs = {{.pad = true}}})
          .forward(in);
    });
  };
  const auto with_no_padding = [=](Run& run) {
    run_through(run, [&](nn::Module& gru, const Tensors& in) {
      return replicas_of(run, gru, 2, forward, {.inputs = {{}, {.stays = true}}}).forward(in);
    });
  };
  check.also.push_back(
      {.name = "the report's own calls", .arm = with_no_padding, .refusal = "sequences of different lengths"});
}

}  // namespace ampguard::harness
