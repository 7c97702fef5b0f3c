#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/8282",
      .symptom = "Weights that were saved from a layer with one output load into a wider layer with no error.",
      .cause =
          "Nothing compares the shapes. Python repeated the saved values, and has been mended; torch::load shrinks the "
          "model's tensor to the saved shape."};
  using Transfer = std::function<void(nn::Linear & from, nn::Linear & to, const std::string& path)>;
  const auto through = [](const Transfer& save_and_load) {
    return [=](Run& run) {
      nn::Linear saved = scalar_layer(run, 3);
      nn::Linear wider(nn::LinearOptions(1, 2).bias(false));
      wider->to(run.device());
      nn::init::ones_(wider->weight);
      run.observe("refused", throws<CheckpointError>([&] { save_and_load(saved, wider, run.path("model")); }));
      run.observe("outputs", wider(column(run, {1})));
    };
  };

  Check& check = failure.add("the_load_is_refused_and_changes_nothing", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("outputs", {1, 1});
  };
  check.reported = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
    torch::save(from, path);
    torch::load(to, path);
  });
  check.symptom = {.violates = {"refused", "outputs"}, .shows = [](Expect& shown) { shown.values("outputs", {3}); }};
  check.fixed = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
    Checkpoint().add("model", from).save(path);
    Checkpoint().add("model", to).load(path);
  });
  const auto as_weights = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
    export_weights(*from, path);
    load_weights(*to, read_safetensors(path));
  });
  check.also.push_back({.name = "a file of weights", .arm = as_weights, .refusal = "Skip it to keep the model's"});
}

}  // namespace ampguard::harness
