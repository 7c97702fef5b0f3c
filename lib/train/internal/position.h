// How far a run has come: in all, in the epoch under way, and in telling of the last step.
#pragma once

#include "ampguard/state/internal/random_state.h"
#include "ampguard/step/internal/verdict_cell.h"
#include "ampguard/train/trainer.h"
#include "ampguard/validation/internal/tally.h"

namespace ampguard::internal {

struct Position final : Part {
  Counts counts() {
    return {
        {"batches_seen", &batches_seen}, {"applied_steps", &applied_steps}, {"non_finite_streak", &non_finite_streak}};
  }
  Counts newer_counts() { return {{"idle_windows", &idle_windows}, {"validated_at", &validated_at}}; }
  void save(const StateWriter& out) override {
    out.add(counts());
    out.add(newer_counts());
  }
  Restore check(const StateReader& in) override {
    Position loaded;
    in.read(loaded.counts());
    in.read_if_there(loaded.newer_counts());
    return [this, loaded] { *this = loaded; };
  }

  int64_t batches_seen = 0;
  int64_t applied_steps = 0;
  int64_t non_finite_streak = 0;
  int64_t idle_windows = 0;  // in a row with no applied step
  int64_t validated_at = 0;  // the applied steps at fit()'s last validation
};

struct Epoch final : Part {
  Epoch(at::Device where, int64_t number) : device(where), so_far{.epoch = number}, source_draws(where) {}

  Counts counts() {
    return {{"number", &so_far.epoch},
            {"batches", &so_far.batches},
            {"batches_left_out", &so_far.batches_left_out},
            {"steps_applied", &so_far.steps_applied},
            {"steps_skipped", &so_far.steps_skipped}};
  }
  Counts newer_counts() {
    return {{"batch_rows", &batch_rows}, {"order", &order},         {"scheduled", &scheduled},
            {"averaged", &averaged},     {"validated", &validated}, {"untold_validation", &untold_validation}};
  }
  void save(const StateWriter& out) override {
    out.add(counts());
    out.add(newer_counts());
    out.add("loss_sum", loss_sum);
    out.add_weight("loss_count", loss_count);
    if (random_at_start) out.in("random").add(random_at_start->saved());
    if (so_far.validation) save_result(*so_far.validation, out.in("validation"));
    source_draws.save(out.in("random/source"));
  }
  Restore check(const StateReader& in) override {
    Epoch loaded(device, 0);
    in.read(loaded.counts());
    in.read_if_there(loaded.newer_counts());
    loaded.loss_sum = in.number("loss_sum");
    loaded.loss_count = in.weight("loss_count");
    if (in.has("random/0")) loaded.random_at_start.emplace(device, in.in("random").numbered());
    loaded.so_far.validation = saved_result(in.in("validation"));
    loaded.source_draws.check(in.in("random/source"))();
    return [this, loaded] { *this = loaded; };
  }

  EpochResult result() const {
    EpochResult now = so_far;
    if (loss_count > 0) now.loss = loss_sum / loss_count;
    if (now.validation && now.validation->metrics.contains("loss"))
      now.validation_loss = now.validation->metrics.at("loss");
    return now;
  }

  at::Device device;
  EpochResult so_far;
  double loss_sum = 0;
  double loss_count = 0;
  int64_t batch_rows = 0;                         // over all ranks, if every batch so far had as many; otherwise 0
  int64_t order = 0;                              // Batches::order()
  int64_t scheduled = 0;                          // whether the scheduler has been told that it is over
  int64_t averaged = 0;                           // whether its final weights have joined the average
  int64_t validated = 0;                          // at its end
  int64_t untold_validation = 0;                  // whether on_validation has yet to get the last one
  std::optional<RandomSnapshot> random_at_start;  // from which a loader drew this epoch's order
  SourceDraws source_draws;
};

// A step that on_step has not been told of yet.
struct UntoldStep final : Part {
  void save(const StateWriter& out) override {
    if (!step) return;
    auto outcome = static_cast<int64_t>(step->outcome());
    int64_t non_finite = step->non_finite_elements();
    StepProgress progress = step->progress();
    out.add(Counts{{"outcome", &outcome}, {"non_finite", &non_finite}, {"number", &progress.number}});
    out.add_numbers("rates", progress.rates);
    if (progress.loss) out.add("loss", *progress.loss);
    out.add("norm", step->grad_norm());
    out.add("scale", step->scale());
    out.add_text("first_non_finite", step->first_non_finite_parameter());
  }
  Restore check(const StateReader& in) override {
    if (!in.has("outcome")) return [this] { step.reset(); };
    int64_t outcome = 0;
    kernels::Verdict verdict{
        .next = {}, .norm = in.number("norm"), .first_non_finite = 0, .scale = static_cast<float>(in.number("scale"))};
    in.read({{"outcome", &outcome}, {"non_finite", &verdict.non_finite}});
    verdict.outcome = static_cast<kernels::Outcome>(outcome);
    const auto names = std::make_shared<const std::vector<std::string>>(1, in.text("first_non_finite"));
    // Times are not saved, so that equal runs write equal files.
    StepProgress progress{.loss = in.has("loss") ? std::optional(in.number("loss")) : std::nullopt,
                          .rates = in.numbers("rates")};
    in.read({{"number", &progress.number}});
    progress.rate = progress.rates.at(0);
    const StepResult loaded(StepResult(std::make_shared<const VerdictCell>(at::kCPU, verdict, names)), progress);
    return [this, loaded] { step = loaded; };
  }

  std::optional<StepResult> step;
};

}  // namespace ampguard::internal
