// Scores a model on held-out batches, and keeps track of the best result. A Trainer's fit() does both by itself.
//
//   ampguard::BestSoFar best({.metric = "error", .patience = 3});
//   ampguard::ValidationResult result = ampguard::validate(*model, batches, [&](const ampguard::Batch& batch) {
//     const double error = torch::l1_loss(model->forward(batch[0]), batch[1]).item<double>();
//     return ampguard::Scores({{"error", error}}, batch[0].size(0));
//   });
//   if (best.note(result)) ampguard::export_weights(*model, "best.safetensors");
//   const bool done = best.is_out_of_patience();
#pragma once

#include <map>
#include <optional>

#include "ampguard/core/batches.h"
#include "ampguard/core/module_ref.h"
#include "ampguard/core/stateful.h"

namespace ampguard {

using Metrics = std::map<std::string, double>;

// Scores are one batch's means, over `count` rows or tokens.
struct Scores {
  // Bare metrics are taken for means over the rows of the batch's first tensor.
  // NOLINTNEXTLINE(google-explicit-constructor): a function may return bare metrics
  Scores(Metrics batch_means) : means(std::move(batch_means)) {}
  template <class Number>
  Scores(Metrics batch_means, Number items) : means(std::move(batch_means)), count(static_cast<double>(items)) {}

  Metrics means;
  std::optional<double> count = std::nullopt;
};

// Returning no scores, or a count of 0, leaves the batch out. A score that is not finite enters its metric's mean,
// unless the model is not to blame: the batch holds +inf, or the score is NaN and the batch holds a NaN or has a finite
// "loss" (as beside a ratio of 0 to 0). It is then dropped from that metric alone.
using ValidationFunction = std::function<std::optional<Scores>(const Batch&)>;

// In a Trainer, a result covers all ranks and is the same on each.
struct ValidationResult {
  Metrics metrics = {};  // Each metric is the mean, by count, over the batches that had it.
  int64_t batches = 0;
  int64_t batches_left_out = 0;
  // This counts the left-out batches for which the function gave no scores although they hold no NaN or +inf.
  std::optional<int64_t> batches_without_scores = std::nullopt;
  int64_t applied_steps = 0;  // Only a Trainer sets this.
  bool is_best = false;       // Only fit() sets this.
};

// Scores the model in eval mode and with no gradients, and changes no mode, buffer or random state. For mixed
// precision, open an Autocast around the call.
ValidationResult validate(ModuleRef model, const Batches& batches, const ValidationFunction& function);

struct MonitorOptions {
  std::string metric = "loss";
  bool higher_is_better = false;
  double min_improvement = 0;
  // Training ends after this many validations in a row that are not the best.
  std::optional<int64_t> patience = std::nullopt;
};

// A result is the new best if its metric is finite and beats the best so far by more than `min_improvement`. One
// exception keeps a model from winning by skipping hard batches: of two results over equally many batches, the one with
// fewer `batches_without_scores` wins, whatever the metric says.
class BestSoFar final : public Stateful {
 public:
  explicit BestSoFar(const MonitorOptions& options = {});
  // The best result is kept, unless the metric or its direction changes.
  void set_options(const MonitorOptions& options);

  // Records `result`, and returns whether it is the new best. Throws if it has metrics, but not the monitored one.
  bool note(const ValidationResult& result);
  // Returns the monitored metric, or NaN if `result` has no metrics or has skipped more batches than the best.
  double comparable_value(const ValidationResult& result) const;
  // Tells whether any finite value makes `result` the best, as it is the first or has skipped fewer batches.
  bool is_more_complete(const ValidationResult& result) const;

  const std::optional<ValidationResult>& best() const { return best_; }
  bool is_out_of_patience() const;

  NamedTensors state_dict() const override;
  void load_state_dict(const NamedTensors& state) override;

 private:
  // Returns how many more batches `result` has skipped than the best, or 0 if the two cannot be compared that way.
  int64_t more_without_scores(const ValidationResult& result) const;
  bool knows_this_metric() const { return best_by_ == goal(); }
  std::string goal() const { return (options_.higher_is_better ? "highest " : "lowest ") + options_.metric; }

  MonitorOptions options_;
  std::optional<ValidationResult> best_;
  std::string best_by_;
  int64_t since_best_ = 0;
};

}  // namespace ampguard
