#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/pull/36786",
      .symptom = "A sparse fp16 gradient passes the finite check and still puts inf into its embedding.",
      .cause = "A row that was looked up twice is stored twice. Each entry fits fp16, and their sum does not."};
  // At scale 1024 each lookup of row 3 leaves a gradient of 40000.
  const auto loss_of = [](const Run& run, const Scripted& table) {
    const at::Tensor rows = torch::embedding(table.w, run.tensor({3, 3}, at::kLong), /*padding_idx=*/-1,
                                             /*scale_grad_by_freq=*/false, /*sparse=*/true);
    return rows.to(at::kFloat).sum() * 39.0625;
  };

  Check& check = failure.add("rows_are_merged_in_fp32", Recipe::kModelled);
  check.no_witness = "the pull request that describes the trap also avoids it, so no release of PyTorch had it";
  check.expect = [](Expect& expect) { expect.values("table", {0, 0, 0, -78.125}); };
  check.reported = [=](Run& run) {
    const Scripted table(run, {0, 0, 0, 0}, at::kHalf);
    table.w.set_data(table.w.detach().unsqueeze(1));
    (loss_of(run, table) * 1024).backward();
    const at::Tensor gradient = table.w.grad();
    if (gradient._values().isfinite().all().item<bool>()) table.w.detach().sub_(gradient.to_dense() / 1024);
    run.observe("table", table.w);
  };
  check.symptom = {.violates = {"table"}, .shows = [](Expect& shown) { shown.values("table", {0, 0, 0, -HUGE_VAL}); }};
  check.fixed = [=](Run& run) {
    const Scripted table(run, {0, 0, 0, 0}, at::kHalf);
    table.w.set_data(table.w.detach().unsqueeze(1));
    SGD optimizer(table.named_parameters(), {.lr = 1});
    GradScaler scaler(run.device(), {.init_scale = 1024});
    scaled_step(run, scaler, optimizer, loss_of(run, table));
    run.observe("table", table.w);
  };
  // Without a scaled backward pass, the rows are still in fp16 when they reach the step.
  const auto with_no_scale = [=](Run& run) {
    const Scripted table(run, {0, 0, 0, 0}, at::kHalf);
    table.w.set_data(table.w.detach().unsqueeze(1));
    SGD optimizer(table.named_parameters(), {.lr = 1.0 / 1024});
    (loss_of(run, table) * 1024).backward();
    GradScaler(run.device(), {.enabled = false}).step(optimizer);
    run.observe("table", table.w);
  };
  check.also.push_back({.name = "a gradient that is this large with no scale", .arm = with_no_scale});
}

}  // namespace ampguard::harness
