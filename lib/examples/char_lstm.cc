// This program trains a character-level LSTM on a text file, alone or under mpiexec.
#include <iomanip>

#include "lib/examples/char_model.h"
#include "lib/examples/flags.h"

namespace {

struct Flags {
  std::filesystem::path text;
  torch::ScalarType precision = torch::kFloat;
  int64_t epochs = 5;
  int64_t accumulate = 1;
  std::optional<int64_t> swa_from;
  std::string checkpoint;
  bool resume = false;
  std::string log;
  int64_t hidden = 128;
  torch::Device device = torch::kCPU;
  bool sharded = false;
};

void train(const Flags& flags) {
  TORCH_CHECK(!flags.resume || !flags.checkpoint.empty(), "--resume needs --checkpoint");
  const std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks({.device = flags.device});
  torch::manual_seed(1);
  const examples::Text text(flags.text);
  char_lstm::Model model(flags.hidden);
  model.to(ranks->device());
  ampguard::AdamW optimizer(model.named_parameters(), {.lr = 1e-2, .max_grad_norm = 1.0});

  std::optional<ampguard::Trainer> trainer;
  const auto save = [&] {
    if (!flags.checkpoint.empty()) trainer->save(flags.checkpoint);
  };
  ampguard::TrainerOptions options{.precision = flags.precision,
                                   .accumulate = flags.accumulate,
                                   .log = flags.log,
                                   .ranks = ranks,
                                   .sharded = flags.sharded};
  if (options.sharded) options.wrapped = {model.lstm.get()};
  if (flags.swa_from) options.swa = {.start_epoch = *flags.swa_from};
  options.callbacks.on_batch = [&](const ampguard::Batch& /*batch*/, const ampguard::BatchResult& result) {
    if (result.index % 100 == 99) save();
  };
  options.callbacks.on_epoch = [&](const ampguard::EpochResult& /*result*/) { save(); };
  trainer.emplace(model, optimizer, [&](const ampguard::Batch& batch) { return model.loss(batch); }, options);

  if (flags.resume) {
    trainer->load(flags.checkpoint);
  } else if (!flags.checkpoint.empty()) {
    TORCH_CHECK(!std::filesystem::exists(flags.checkpoint), flags.checkpoint, " exists; add --resume, or remove it");
  }
  trainer->fit(text.training(ranks), {.epochs = flags.epochs, .validation = text.validation(ranks)});
  save();
  const ampguard::Metrics metrics = trainer->validate(text.validation(ranks)).metrics;
  const double loss = metrics.empty() ? NAN : metrics.at("loss");
  if (ranks->rank() == 0) std::cout << "validation loss " << std::setprecision(9) << loss << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Trains a character-level LSTM on a text file, alone or under mpiexec.", "char_lstm");
  app.add_option("TEXT_FILE", flags.text, "Any file, in any encoding")->required();
  examples::add_precision(app, flags.precision);
  examples::add_count(app, "--epochs", flags.epochs, "Train this many epochs, counting those before a resume");
  examples::add_count(app, "--accumulate", flags.accumulate, "Take a step after this many micro-batches");
  examples::add_count(app, "--swa-from", flags.swa_from, "Average the weights from this epoch on, counted from 0");
  app.add_option("--checkpoint", flags.checkpoint, "Save to this file every 100 batches and after each epoch");
  app.add_flag("--resume", flags.resume, "Go on from the checkpoint");
  app.add_option("--log", flags.log, "Append JSON Lines to this file");
  examples::add_count(app, "--hidden", flags.hidden, "Give the LSTM this hidden size");
  examples::add_device(app, flags.device);
  app.add_flag("--sharded", flags.sharded, "Under mpiexec, split the optimizer's state and the LSTM over the ranks");
  return examples::run(app, argc, argv, [&] { train(flags); });
}
