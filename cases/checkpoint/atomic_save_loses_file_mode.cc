#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/safetensors/safetensors/issues/782",
      .symptom = "Saved weights can be read by their owner alone, so a server that runs as another user fails.",
      .cause = "The save renames a private temporary file into place, whatever the umask or the old file's mode."};
  const auto scenario = [](Run& run, const auto& save) {
    const std::string path = run.path("weights");
    const auto mode_after_a_save = [&] {
      const std::shared_ptr<void> restore(nullptr, [before = umask(022)](void*) { umask(before); });
      save(path, run.tensor({1}));
      return static_cast<int>(std::filesystem::status(path).permissions());
    };
    run.observe("mode of a new file", mode_after_a_save());
    // The umask would not give this mode, so it can only be kept on purpose.
    std::filesystem::permissions(path, std::filesystem::perms{0640});
    run.observe("mode of a replaced file", mode_after_a_save());
  };

  Check& check = failure.add("the_modes_are_those_of_a_plain_write", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("mode of a new file", 0644);
    expect.equal("mode of a replaced file", 0640);
  };
  check.reported = [=](Run& run) {
    scenario(run, [](const std::string& path, const at::Tensor& weight) {
      std::string temporary = path + "XXXXXX";
      close(mkstemp(temporary.data()));
      torch::save(weight, temporary);
      std::filesystem::rename(temporary, path);
    });
  };
  check.symptom = {.violates = {"mode of a new file", "mode of a replaced file"},
                   .shows = [](Expect& shown) { shown.equal("mode of a new file", 0600); }};
  check.fixed = [=](Run& run) {
    scenario(run, [](const std::string& path, const at::Tensor& weight) { write_safetensors(path, {{"w", weight}}); });
  };
  const auto as_a_checkpoint = [=](Run& run) {
    scenario(run, [](const std::string& path, at::Tensor weight) { Checkpoint().add("w", weight).save(path); });
  };
  check.also.push_back({.name = "a Checkpoint", .arm = as_a_checkpoint});
}

}  // namespace ampguard::harness
