// Trains a character-level LSTM on a text file, alone or under mpiexec.
#include <iomanip>

#include "lib/examples/char_model.h"
#include "lib/examples/flags.h"

namespace {

constexpr const char* kUsage = R"(usage: char_lstm TEXT_FILE [options]
  --precision fp32|fp16|bf16   for autocast (fp32)
  --epochs N                   in all, counting those before a resume (5)
  --accumulate N               micro-batches a step (1)
  --swa-from N                 average the weights from this epoch on, counted from 0
  --checkpoint FILE            save here every 100 batches and after each epoch
  --resume                     go on from that file
  --log FILE                   append JSON Lines
  --hidden N                   the LSTM's size (128)
  --device cpu|cuda            (cpu)
  --sharded                    under mpiexec, split the optimizer's state and the LSTM over the ranks
)";

using examples::number;

void train(examples::Flags flags) {
  TORCH_CHECK(!flags.contains("resume") || flags.contains("checkpoint"), "--resume needs --checkpoint");
  const torch::ScalarType precision = examples::precision(flags);
  const std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks({.device = torch::Device(flags["device"])});
  torch::manual_seed(1);
  const char_lstm::Text text(flags["text"]);
  char_lstm::Model model(number(flags, "hidden"));
  model.to(ranks->device());
  ampguard::AdamW optimizer(model.named_parameters(), {.lr = 1e-2, .max_grad_norm = 1.0});

  std::optional<ampguard::Trainer> trainer;
  const auto save = [&] {
    if (flags.contains("checkpoint")) trainer->save(flags["checkpoint"]);
  };
  ampguard::TrainerOptions options{.precision = precision,
                                   .accumulate = number(flags, "accumulate"),
                                   .log = flags["log"],
                                   .ranks = ranks,
                                   .sharded = flags.contains("sharded")};
  if (options.sharded) options.wrapped = {model.lstm.get()};
  if (flags.contains("swa-from")) options.swa = {.start_epoch = number(flags, "swa-from")};
  options.callbacks.on_batch = [&](const ampguard::Batch& /*batch*/, const ampguard::BatchResult& result) {
    if (result.index % 100 == 99) save();
  };
  options.callbacks.on_epoch = [&](const ampguard::EpochResult& /*result*/) { save(); };
  trainer.emplace(model, optimizer, [&](const ampguard::Batch& batch) { return model.loss(batch); }, options);

  if (flags.contains("resume")) {
    trainer->load(flags["checkpoint"]);
  } else if (flags.contains("checkpoint")) {
    TORCH_CHECK(!std::filesystem::exists(flags["checkpoint"]), flags["checkpoint"],
                " exists; add --resume, or remove it");
  }
  trainer->fit(text.training(ranks), {.epochs = number(flags, "epochs"), .validation = text.validation(ranks)});
  save();
  const double loss = trainer->validate(text.validation(ranks)).value_or(NAN);
  if (ranks->rank() == 0) std::cout << "validation loss " << std::setprecision(9) << loss << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const examples::Flags options = {{"precision", "fp32"}, {"epochs", "5"}, {"accumulate", "1"}, {"swa-from", ""},
                                   {"checkpoint", ""},    {"log", ""},     {"hidden", "128"},   {"device", "cpu"}};
  return examples::run({.usage = kUsage, .arguments = {"text"}, .switches = {"resume", "sharded"}, .options = options},
                       argc, argv, train);
}
