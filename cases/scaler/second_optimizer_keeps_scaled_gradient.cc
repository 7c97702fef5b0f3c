#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {
namespace {

// Every gradient is 1 and passes through fp16, so the first batch overflows at a scale of 65536 and the second fits.
template <class TableSgd, class Scaler>
void two_batches(Run& run, Scaler& scaler, const Scripted& model, torch::optim::Optimizer& of_model,
                 const std::function<void(torch::optim::Optimizer&)>& step_table) {
  const at::Tensor table = column(run, {1, 1}).requires_grad_();
  TableSgd of_table(Tensors{table}, {0.25});
  for (const double row : {0, 1}) {
    of_model.zero_grad();
    of_table.zero_grad();
    const at::Tensor found = torch::embedding(table, run.tensor({row}, at::kLong), /*padding_idx=*/-1,
                                              /*scale_grad_by_freq=*/false, /*sparse=*/true);
    scaler.scale((model.w * found.to(at::kHalf)).to(at::kFloat).sum()).backward();
    scaler.step(of_model);
    step_table(of_table);
    scaler.update();
  }
  run.observe("weight", model.w);
  run.observe("table", table);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/NVIDIA/apex/issues/264",
      .symptom = "Beside an fp16 model, a sparse fp32 table would step on scaled gradients and miss overflows.",
      .cause =
          "The scaler takes no sparse gradients, so the table has an optimizer that it neither unscales nor checks."};

  Check& check = failure.add("the_table_is_unscaled_and_checked", Recipe::kModelled);
  check.no_witness = "Apex runs only on a GPU";
  check.expect = [](Expect& expect) {
    expect.values("weight", {0.75});
    expect.values("table", {1, 0.75});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1}, at::kHalf);
    torch::optim::SGD optimizer(model.parameters(), 0.25);
    upstream::PythonScaler scaler(run, {.unscale_fp16_in_place = true});
    two_batches<torch::optim::SGD>(run, scaler, model, optimizer, [](auto& of_table) { of_table.step(); });
  };
  check.symptom = {.violates = {"table"}, .shows = [](Expect& shown) { shown.values("table", {-HUGE_VAL, 1 - 8192}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1}, at::kHalf);
    SGD optimizer(model.named_parameters(), {.lr = 0.25});
    GradScaler scaler(run.device());
    two_batches<torch::optim::SGD>(run, scaler, model, optimizer, [&](auto& of_table) {
      record_last_step(run, optimizer);
      scaler.step(of_table);
    });
  };
  const auto own_calls = [](Run& run) {
    const Scripted model(run, {1}, at::kHalf);
    SGD optimizer(model.named_parameters(), {.lr = 0.25});
    GradScaler scaler(run.device());
    two_batches<SGD>(run, scaler, model, optimizer, [](auto& of_table) { of_table.step(); });
  };
  check.also.push_back({.name = "the report's own calls", .arm = own_calls});
}

}  // namespace ampguard::harness
