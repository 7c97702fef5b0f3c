#include "lib/examples/fine_tune.h"

#include "lib/examples/flags.h"

namespace {

constexpr const char* kUsage = R"(usage: fine_tune MODEL_FOLDER TRAINING VALIDATION OUT_FOLDER [options]
TRAINING and VALIDATION are safetensors files with input_ids, attention_mask and labels.
  --steps N                    in all (1000)
  --validate-every N           steps; the run is saved as often (100)
  --batch-size N               (32)
  --precision fp32|fp16|bf16   for autocast (fp32)
  --device cpu|cuda            (cpu)
  --in-order                   do not shuffle
  --pause-at N                 stop after this step
  --resume                     go on from OUT_FOLDER/run.safetensors
)";

void train(const examples::Flags& flags) {
  using examples::number;
  const auto best = examples::fine_tune(
      {.model = flags.at("model"),
       .training = flags.at("training"),
       .validation = flags.at("validation"),
       .out = flags.at("out"),
       .steps = number(flags, "steps"),
       .validate_every = number(flags, "validate-every"),
       .batch_size = number(flags, "batch-size"),
       .precision = examples::precision(flags),
       .device = torch::Device(flags.at("device")),
       .shuffle = !flags.contains("in-order"),
       .resume = flags.contains("resume"),
       .pause_at = flags.contains("pause-at") ? std::optional(number(flags, "pause-at")) : std::nullopt});
  if (!best) return;
  std::cout << "model.safetensors is the average at step " << best->applied_steps << ", with loss "
            << best->metrics.at("loss") << " and accuracy " << best->metrics.at("accuracy") << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const examples::Flags options = {{"steps", "1000"},     {"validate-every", "100"}, {"batch-size", "32"},
                                   {"precision", "fp32"}, {"device", "cpu"},         {"pause-at", ""}};
  return examples::run({.usage = kUsage,
                        .arguments = {"model", "training", "validation", "out"},
                        .switches = {"in-order", "resume"},
                        .options = options},
                       argc, argv, train);
}
