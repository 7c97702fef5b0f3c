#include "cases/golden/counter.h"
#include "cases/golden/recipe.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report.symptom = "A small transformer under fp16 with AdamW and clipping no longer trains as it did.";
  add_golden_run(failure, "fp16", [](Run& run) {
    train_and_resume<Counter, AdamW>(run, AdamWOptions{.lr = 0.005, .weight_decay = 0.1, .max_grad_norm = 0.5});
  });
}

}  // namespace ampguard::harness
