// This program times the Trainer against a hand-written loop on char_lstm's model, in turns on the same batches.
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

double median_ratio(const char_lstm::Text& text, torch::ScalarType precision) {
  // Both loops train one model, so that they meet the same values and the same memory.
  char_lstm::Model model(128);
  ampguard::AdamW optimizer(model.named_parameters(), {.max_grad_norm = 1.0});
  ampguard::GradScaler scaler(torch::kCPU, {.enabled = false});
  ampguard::Trainer trainer(model, optimizer, [&](const ampguard::Batch& batch) { return model.loss(batch); },
                            {.precision = precision});
  std::vector<double> ratios;
  const auto both = [&](const ampguard::Batch& batch) {
    const auto by_trainer = [&] { trainer.train_batch(batch); };
    const auto by_hand = [&] {
      torch::Tensor loss;
      {
        const ampguard::Autocast autocast(torch::kCPU, precision);
        loss = model.loss(batch).mean;
      }
      scaler.scale(loss).backward();
      scaler.step(optimizer);
      scaler.update();
      optimizer.zero_grad();
    };
    const double before = seconds_for(by_hand);
    const double trained = seconds_for(by_trainer) + seconds_for(by_trainer);
    ratios.push_back(trained / (before + seconds_for(by_hand)));
  };
  while (ratios.size() < 100) text.training().for_each(both);
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path file;
  CLI::App app("Times the Trainer against a hand-written loop.", "trainer_overhead");
  app.add_option("TEXT_FILE", file, "Any file, in any encoding")->required();
  return examples::run(app, argc, argv, [&] {
    const char_lstm::Text text(file);
    for (const torch::ScalarType precision : {torch::kFloat, torch::kBFloat16}) {
      std::cout << precision << ": the Trainer takes " << median_ratio(text, precision)
                << " of a hand-written loop's time\n";
    }
  });
}
