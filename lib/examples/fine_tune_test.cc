#include "lib/examples/fine_tune.h"

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

// These tests use a tiny BERT that Python wrote. check_fine_tune.py does the same with a published model.
class FineTuning : public LibraryTest {
 protected:
  examples::Recipe recipe(const std::string& out) const {
    const std::filesystem::path folder = std::filesystem::path(kFromPython) / "bert";
    return {.model = folder,
            .training = folder / "training.safetensors",
            .validation = folder / "validation.safetensors",
            .out = scratch / out,
            .steps = 10,
            .batch_size = 4,
            .device = device(),
            .shuffle = false};
  }
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(FineTuning);

TEST_P(FineTuning, FollowsPythonStepByStep) {
  const Json python = load_reference("bert.json", kFromPython);
  const std::optional<ValidationResult> best = examples::fine_tune(recipe("out"));
  EXPECT_NEAR(best->metrics.at("loss"), python["validation_loss"].get<double>(), 1e-6);
  std::istringstream log(contents_of(scratch / "out/log.jsonl"));
  size_t step = 0;
  for (std::string line; std::getline(log, line);) {
    const Json ours = Json::parse(line);
    if (ours["event"] != "step") continue;
    for (const auto& [key, theirs] : python["steps"].at(step++).items())
      EXPECT_NEAR(ours[key].get<double>() / theirs.get<double>(), 1, 1e-5) << key << " of step " << step;
  }
  EXPECT_EQ(step, 10);
  EXPECT_EQ(read_safetensors(scratch / "out").size(), read_safetensors(recipe("").model).size() + 2);
}

TEST_P(FineTuning, ResumesByteForByteInFp16) {
  for (const auto& [out, pause_at, resume] :
       {std::tuple("unbroken", 10, false), std::tuple("resumed", 5, false), std::tuple("resumed", 10, true)}) {
    examples::Recipe mixed = recipe(out);
    std::tie(mixed.precision, mixed.shuffle, mixed.validate_every, mixed.pause_at, mixed.resume) =
        std::tuple(at::kHalf, true, 2, pause_at, resume);
    examples::fine_tune(mixed);
  }
  for (const char* name : {"run.safetensors", "model.safetensors"})
    EXPECT_TRUE(contents_of(scratch / "resumed" / name) == contents_of(scratch / "unbroken" / name)) << name;
  EXPECT_ERROR("neither loaded nor written", examples::fine_tune(recipe("resumed")));
}

}  // namespace
}  // namespace ampguard::testing
