#include "harness/case.h"

namespace ampguard::harness {
namespace {

// The slower of two rotary frequencies under dynamic scaling by 2, for a model that was trained on 4 positions.
struct Rotary : nn::Module {
  explicit Rotary(const Run& run) : sines(register_buffer("sines", table(4, run.device()))) {}

  static at::Tensor table(int64_t length, at::Device device) {
    const double period = 100 * ((2 * static_cast<double>(length) / 4) - 1);
    return (torch::arange(length, torch::kFloat) / period).sin().to(device);
  }

  double last_sine(int64_t length) const {
    // The table's length is read from the buffer. A copy of it in a plain member would not be put back with it.
    if (length > sines.size(0)) sines.set_data(table(length, sines.device()));
    return sines[length - 1].item<double>();
  }

  at::Tensor sines;
};

Arm short_then_long_twice(const std::function<double(Rotary&, int64_t length)>& evaluate) {
  return [=](Run& run) {
    Rotary model(run);
    for (const std::string time : {"first", "second"}) {
      run.observe(time + " short answer", evaluate(model, 3));
      run.observe(time + " long answer", evaluate(model, 8));
    }
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/huggingface/transformers/issues/25306",
                    .symptom = "A model answers the same short input differently after it has had one long input.",
                    .cause = "The long input rebuilds the position table at another frequency, and that outlasts it."};
  Check& check = failure.add("an_evaluation_leaves_no_trace", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    for (const std::string time : {"first", "second"}) {
      expect.equal(time + " short answer", std::sin(2.0 / 100), {.relative = 1e-5});
      expect.equal(time + " long answer", std::sin(7.0 / 300), {.relative = 1e-5});
    }
  };
  check.reported = short_then_long_twice([](Rotary& model, int64_t length) {
    model.eval();
    return model.last_sine(length);
  });
  check.symptom = {.violates = {"second short answer"}, .shows = [](Expect& shown) {
                     shown.equal("second short answer", std::sin(2.0 / 300), {.relative = 1e-5});
                   }};
  // Each input has a validation of its own, because buffers are put back only when one ends.
  check.fixed = short_then_long_twice([](Rotary& model, int64_t length) {
    const auto score = [&](const Batch&) { return Scores(Metrics{{"answer", model.last_sine(length)}}); };
    return validate(model, std::vector<Batch>(1), score).metrics.at("answer");
  });
}

}  // namespace ampguard::harness
