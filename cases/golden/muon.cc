#include "cases/golden/counter.h"
#include "cases/golden/recipe.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report.symptom = "A small transformer in bf16 with compact Muon and AdamW no longer trains as it did.";
  const auto optimizer_for = [](Counter& model) {
    const auto [matrices, rest] = split_for_muon(model, {"positions"});
    return combine(Muon(matrices, {.lr = 0.02, .compact = true}),
                   AdamW(rest, {.lr = 0.005, .weight_decay = 0.1, .compact = true}));
  };
  const auto in_bf16 = [=](Run& run) {
    train_and_resume<Counter>(run, optimizer_for, {.precision = at::kBFloat16, .max_grad_norm = 0.5}, at::kBFloat16);
  };
  // Other instruction sets and other rounding noise move the loss by up to 0.27%, and the norm by up to 0.53%. The
  // tolerances are about three times those. Muon without Nesterov moves each by 2.4%.
  add_golden_run(failure, "bf16", in_bf16, {.loss = 0.008, .grad_norm = 0.015});
}

}  // namespace ampguard::harness
