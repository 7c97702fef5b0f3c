// This program times the Trainer, and the recording of failures, against a hand-written loop on char_lstm's model. The
// two take turns on the same batches.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "lib/examples/char_model.h"
#include "lib/examples/flags.h"

namespace {

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

using Step = std::function<void(const ampguard::Batch&)>;

double median_ratio(const examples::Text& text, const Step& timed, const Step& base) {
  std::vector<double> ratios;
  const auto both = [&](const ampguard::Batch& batch) {
    const auto seconds_of = [&](const Step& step) { return seconds_for([&] { step(batch); }); };
    const double before = seconds_of(base);
    const double twice = seconds_of(timed) + seconds_of(timed);
    ratios.push_back(twice / (before + seconds_of(base)));
  };
  while (ratios.size() < 400) text.training().for_each(both);
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 2];
}

void compare(const examples::Text& text, torch::ScalarType precision) {
  // All loops train one model, so that they meet the same values and the same memory.
  char_lstm::Model model(128);
  ampguard::AdamW optimizer(model.named_parameters(), {.max_grad_norm = 1.0});
  ampguard::GradScaler scaler(torch::kCPU, {.enabled = false});
  const auto loss = [&](const ampguard::Batch& batch) { return model.loss(batch); };
  const auto step_on = [&](const torch::Tensor& mean) {
    scaler.scale(mean).backward();
    scaler.step(optimizer);
    scaler.update();
    optimizer.zero_grad();
  };
  const Step by_hand = [&](const ampguard::Batch& batch) {
    torch::Tensor mean;
    {
      const ampguard::Autocast autocast(torch::kCPU, precision);
      mean = loss(batch).mean;
    }
    step_on(mean);
  };
  const auto report = [&](const char* what, const Step& timed) {
    std::cout << precision << ": " << what << " takes " << median_ratio(text, timed, by_hand)
              << " of a hand-written loop's time\n";
  };

  ampguard::Trainer plain(model, optimizer, loss, {.precision = precision});
  report("the Trainer", [&](const ampguard::Batch& batch) { plain.train_batch(batch); });
  // A healthy run never makes this folder. The limit for spikes is so high that each step is still applied.
  const std::filesystem::path folder = "failures";
  ampguard::Trainer recording(
      model, optimizer, loss,
      {.precision = precision, .record_failures_to = folder, .skip_spikes = ampguard::SpikeOptions{.deviations = 1e6}});
  report("the Trainer that records failures and skips spikes",
         [&](const ampguard::Batch& batch) { recording.train_batch(batch); });
  ampguard::FailureRecorder recorder(model, optimizer, loss, folder, {.precision = precision});
  report("that loop with a FailureGuard", [&](const ampguard::Batch& batch) {
    ampguard::FailureGuard guard(recorder, batch);
    step_on(guard.loss());
  });
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path file;
  CLI::App app("Times the Trainer and the recording of failures against a hand-written loop.", "trainer_overhead");
  app.add_option("TEXT_FILE", file, "Any file, in any encoding")->required();
  return examples::run(app, argc, argv, [&] {
    const examples::Text text(file);
    for (const torch::ScalarType precision : {torch::kFloat, torch::kBFloat16}) compare(text, precision);
  });
}
