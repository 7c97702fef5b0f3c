#include "harness/case.h"

#include <array>
#include <bit>
#include <fstream>
#include <sstream>

namespace ampguard::harness {
namespace {

// The bytes of this number stand nowhere else in either kind of file.
constexpr float kWeight = 1234.5;

void flip_the_weights_sign_bit(const std::string& path) {
  std::ostringstream read;
  read << std::ifstream(path, std::ios::binary).rdbuf();
  std::string bytes = read.str();
  const auto sound = std::bit_cast<std::array<char, sizeof(float)>>(kWeight);
  const auto flipped = std::bit_cast<std::array<char, sizeof(float)>>(-kWeight);
  const size_t place = bytes.find(sound.data(), 0, sound.size());
  TORCH_CHECK(place != std::string::npos, "the weight is not in ", path);
  std::ofstream(path, std::ios::binary) << bytes.replace(place, sound.size(), flipped.data(), flipped.size());
}

using FileCall = std::function<void(nn::Linear& layer, const std::string& path)>;

Arm save_damage_and_load(const FileCall& save, const FileCall& load) {
  return [=](Run& run) {
    nn::Linear saved = scalar_layer(run, kWeight);
    nn::Linear loaded = scalar_layer(run, 1);
    const std::string path = run.path("model");
    save(saved, path);
    flip_the_weights_sign_bit(path);
    run.observe("refused", throws<CheckpointError>([&] { load(loaded, path); }));
    run.observe("weight", loaded->weight);
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/126952",
                    .symptom = "Nothing tells a checkpoint whose values have been damaged from a sound one.",
                    .cause = "The archive has checksums, but LibTorch is built not to compare them when it reads."};

  Check& check = failure.add("one_flipped_bit_is_noticed", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("weight", {1});
  };
  check.reported = save_damage_and_load([](nn::Linear& layer, const std::string& path) { torch::save(layer, path); },
                                        [](nn::Linear& layer, const std::string& path) { torch::load(layer, path); });
  check.symptom = {.violates = {"refused", "weight"},
                   .shows = [](Expect& shown) { shown.values("weight", {-kWeight}); }};
  check.fixed = save_damage_and_load(
      [](nn::Linear& layer, const std::string& path) { Checkpoint().add("model", layer).save(path); },
      [](nn::Linear& layer, const std::string& path) { Checkpoint().add("model", layer).load(path); });
}

}  // namespace ampguard::harness
