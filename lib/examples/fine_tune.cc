// This program is the command line of the recipe in fine_tune.h.
#include "lib/examples/fine_tune.h"

#include "lib/examples/flags.h"

int main(int argc, char** argv) {
  examples::Recipe recipe;
  CLI::App app("Fine-tunes a published BERT to classify texts.", "fine_tune");
  app.add_option("MODEL_FOLDER", recipe.model, "A folder with config.json and the weights")->required();
  app.add_option("TRAINING", recipe.training, "A safetensors file with input_ids, attention_mask and labels")
      ->required();
  app.add_option("VALIDATION", recipe.validation, "Another such file")->required();
  app.add_option("OUT_FOLDER", recipe.out, "Where the model, the checkpoint and the log go")->required();
  examples::add_count(app, "--steps", recipe.steps, "Take this many steps in all");
  examples::add_count(app, "--validate-every", recipe.validate_every, "Validate and save after this many steps");
  examples::add_count(app, "--batch-size", recipe.batch_size, "Put this many texts into a batch");
  examples::add_precision(app, recipe.precision);
  examples::add_device(app, recipe.device);
  app.add_flag_callback("--in-order", [&] { recipe.shuffle = false; }, "Do not shuffle");
  examples::add_count(app, "--pause-at", recipe.pause_at, "Stop after this step");
  app.add_flag("--resume", recipe.resume, "Go on from OUT_FOLDER/run.safetensors");

  return examples::run(app, argc, argv, [&] {
    const std::optional<ampguard::ValidationResult> best = examples::fine_tune(recipe);
    if (!best) return;
    std::cout << "model.safetensors is the average at step " << best->applied_steps << ", with loss "
              << best->metrics.at("loss") << " and accuracy " << best->metrics.at("accuracy") << '\n';
  });
}
