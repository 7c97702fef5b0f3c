#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/bytedeco/javacpp-presets/issues/1514",
      .symptom = "Loading a model that was put on one device silently takes it to another.",
      .cause =
          "Unless it is told a device, LibTorch's archive hands each tensor over on the one that it was saved from. "
          "The report's is the first GPU; here it is the CPU, so that one GPU is enough."};
  using Transfer = std::function<void(nn::Linear & from, nn::Linear & to, const std::string& path)>;
  const auto through = [](const Transfer& save_and_load) {
    return [=](Run& run) {
      const at::Device chosen = run.devices(2).back();
      nn::Linear saved = scalar_layer(run, 3);
      nn::Linear loaded = scalar_layer(run, 0);
      saved->to(at::kCPU);
      loaded->to(chosen);
      save_and_load(saved, loaded, run.path("model"));
      run.observe("weight", loaded->weight);
      run.observe("is on the chosen device", loaded->weight.device() == chosen);
    };
  };

  Check& check = failure.add("a_model_stays_where_it_was_put", Recipe::kStock);
  check.needs_cuda_tensors = true;
  check.expect = [](Expect& expect) {
    expect.values("weight", {3});
    expect.equal("is on the chosen device", 1);
  };
  check.reported = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
    torch::save(from, path);
    torch::load(to, path);
  });
  check.symptom = {.violates = {"is on the chosen device"}};
  check.fixed = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
    Checkpoint().add("model", from).save(path);
    Checkpoint().add("model", to).load(path);
  });
  check.also.push_back(
      {.name = "a file of weights", .arm = through([](nn::Linear& from, nn::Linear& to, const std::string& path) {
                                      export_weights(*from, path);
                                      load_weights(*to, read_safetensors(path));
                                    })});
}

}  // namespace ampguard::harness
