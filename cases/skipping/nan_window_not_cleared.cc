#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/espnet/espnet/pull/3283",
                    .symptom = "Under accumulation, one NaN gradient has every later window skipped as well.",
                    .cause = "Gradients are cleared after an update, and not after a skip."};
  for (const bool finite_loss : {true, false}) {
    const std::vector<Batch> batches = {finite_loss ? gradient({NAN}) : nan_loss(), gradient({1}), gradient({2}),
                                        gradient({2})};

    Check& check = failure.add(finite_loss ? "after_a_nan_gradient" : "after_a_nan_loss", Recipe::kModelled);
    check.no_witness = "ESPnet 0.9 cannot be installed without compiling several of the packages that it needs";
    // A NaN loss is seen before backward, so the other half of its window still counts.
    check.expect = [=](Expect& expect) { expect.values("weight", {finite_loss ? -2.0 : -3.0}); };
    check.reported = [=](Run& run) {
      const Scripted model(run, {0});
      torch::optim::SGD optimizer(model.parameters(), 1);
      for (size_t index = 0; index < batches.size(); ++index) {
        (model.loss_function()(batches[index]).value().mean / 2).backward();
        if (index % 2 == 0) continue;
        const bool finite = model.w.grad().isfinite().all().item<bool>();
        run.record({.loss = std::nullopt, .applied = finite});
        if (!finite) continue;
        optimizer.step();
        optimizer.zero_grad();
      }
      run.observe("weight", model.w);
    };
    check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {0}); }};
    check.fixed = [=](Run& run) {
      Scripted model(run, {0});
      SGD optimizer(model.named_parameters(), {.lr = 1});
      train(run, model, optimizer, batches, {.accumulate = 2});
      run.observe("weight", model.w);
    };
    // In a loop of one's own a NaN loss costs its whole window, because only a Trainer can leave one batch out.
    if (!finite_loss) continue;
    const auto own_calls = [=](Run& run) {
      const Scripted model(run, {0});
      SGD optimizer(model.named_parameters(), {.lr = 1});
      for (size_t index = 0; index < batches.size(); ++index) {
        (model.loss_function()(batches[index]).value().mean / 2).backward();
        if (index % 2 == 0) continue;
        optimizer.step();
        const bool applied = optimizer.last_step().applied();
        run.record({.loss = std::nullopt, .applied = applied});
        if (applied) optimizer.zero_grad();
      }
      run.observe("weight", model.w);
    };
    check.also.push_back({.name = "the report's own calls", .arm = own_calls});
  }
}

}  // namespace ampguard::harness
