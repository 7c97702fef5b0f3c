#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/7890",
                    .symptom = "A batch-first RNN refuses its initial state on each replica.",
                    .cause = "Every input is split on axis 0, which in a hidden state is the layer and not the batch."};
  const auto forward = [](nn::Module& lstm, const Tensors& in) {
    const auto [output, state] = lstm.as<nn::LSTM>()->forward(in[0], std::tuple(in[1], in[2]));
    return Tensors{output, std::get<0>(state), std::get<1>(state)};
  };
  const auto run_through = [](Run& run, const std::function<Tensors(nn::Module&, const Tensors&)>& pass) {
    nn::LSTM lstm(nn::LSTMOptions(2, 3).num_layers(2).batch_first(true));
    lstm->to(run.device());
    const auto random = [&](at::IntArrayRef shape) { return torch::randn(shape).to(run.device()); };
    const Tensors out = pass(*lstm, {random({4, 5, 2}), random({2, 4, 3}), random({2, 4, 3})});
    (out[0].mean() + out[1].mean() + out[2].mean()).backward();
    run.observe("shape of the state", torch::tensor(out[1].sizes()));
    run.observe("outputs", NamedTensors{{"output", out[0]}, {"hidden", out[1]}, {"cell", out[2]}});
    run.observe("gradients", gradients_of(*lstm));
  };

  Check& check = failure.add("each_input_has_its_own_batch_axis", Recipe::kModelled);
  check.runs_an_rnn = true;
  check.reference = [=](Run& run) { run_through(run, forward); };
  check.expect = [](Expect& expect) {
    expect.values("shape of the state", {2, 4, 3});
    expect.as_in_reference("outputs", {.absolute = 1e-6});
    expect.as_in_reference("gradients", {.absolute = 1e-6});
  };
  check.reported = [=](Run& run) {
    run_through(run, [&](nn::Module& rnn, const Tensors& in) { return upstream::naive_parallel(rnn, 2, forward, in); });
  };
  check.symptom = {.error = "Expected hidden[0] size"};
  check.fixed = [=](Run& run) {
    const DataParallelOptions axes = {.inputs = {{}, {.axis = 1}, {.axis = 1}},
                                      .outputs = {{}, {.axis = 1}, {.axis = 1}}};
    run_through(
        run, [&](nn::Module& rnn, const Tensors& in) { return replicas_of(run, rnn, 2, forward, axes).forward(in); });
  };
  const auto with_no_axes = [=](Run& run) {
    run_through(run, [&](nn::Module& rnn, const Tensors& in) { return replicas_of(run, rnn, 2, forward).forward(in); });
  };
  check.also.push_back(
      {.name = "the report's own calls", .arm = with_no_axes, .refusal = "input 1 has 2 rows on axis 0"});
}

}  // namespace ampguard::harness
