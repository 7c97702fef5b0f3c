#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/pull/451",
      .symptom = "A file that holds more weights than the model has loads with no error, and gives another model.",
      .cause =
          "The load looks only for the model's own names. Python has been mended; torch::load still passes over the "
          "rest."};
  // The saved model multiplies by 2 and then by 3. The one that loads it has only a first layer.
  using Transfer = std::function<void(nn::Sequential & from, nn::Sequential & to, const std::string& path)>;
  const auto through = [](const Transfer& save_and_load) {
    return [=](Run& run) {
      nn::Sequential saved{scalar_layer(run, 2), scalar_layer(run, 3)};
      nn::Sequential shorter{scalar_layer(run, 1)};
      run.observe("refused", throws<CheckpointError>([&] { save_and_load(saved, shorter, run.path("model")); }));
      run.observe("output", shorter->forward(column(run, {1})));
    };
  };

  Check& check = failure.add("the_load_is_refused_and_changes_nothing", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("output", {1});
  };
  check.reported = through([](nn::Sequential& from, nn::Sequential& to, const std::string& path) {
    torch::save(from, path);
    torch::load(to, path);
  });
  check.symptom = {.violates = {"refused", "output"}, .shows = [](Expect& shown) { shown.values("output", {2}); }};
  check.fixed = through([](nn::Sequential& from, nn::Sequential& to, const std::string& path) {
    Checkpoint().add("model", from).save(path);
    Checkpoint().add("model", to).load(path);
  });
  const auto as_weights = through([](nn::Sequential& from, nn::Sequential& to, const std::string& path) {
    export_weights(*from, path);
    load_weights(*to, read_safetensors(path));
  });
  check.also.push_back({.name = "a file of weights", .arm = as_weights, .refusal = "1.weight"});
}

}  // namespace ampguard::harness
