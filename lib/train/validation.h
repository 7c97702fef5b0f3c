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

// One batch's means, over `count` rows or tokens.
struct Scores {
  // Bare metrics are taken for means over the rows of the batch's first tensor.
  // NOLINTNEXTLINE(google-explicit-constructor): a function may return bare metrics
  Scores(Metrics batch_means) : means(std::move(batch_means)) {}
  template <class Number>
  Scores(Metrics batch_means, Number items) : means(std::move(batch_means)), count(static_cast<double>(items)) {}

  Metrics means;
  std::optional<double> count = std::nullopt;
};

// No scores and a count of 0 leave the batch out. A score that is not finite is the model's own and counts, with two
// exceptions that leave it out of that metric alone: the batch itself holds a NaN or +inf that explains it, or the
// score is NaN beside a finite "loss", as a ratio of 0 to 0 is.
using ValidationFunction = std::function<std::optional<Scores>(const Batch&)>;

// In a Trainer, over all ranks and the same on each.
struct ValidationResult {
  Metrics metrics = {};  // each the mean, by count, over the batches that had it
  int64_t batches = 0;
  int64_t batches_left_out = 0;
  std::optional<int64_t> batches_without_scores = std::nullopt;  // those that the function itself left out
  int64_t applied_steps = 0;                                     // from a Trainer
  bool is_best = false;                                          // from fit()
};

// In eval mode and with no gradients. It changes no mode, buffer or random state. Open any Autocast around it.
ValidationResult validate(ModuleRef model, const Batches& batches, const ValidationFunction& function);

struct MonitorOptions {
  std::string metric = "loss";
  bool higher_is_better = false;
  double min_improvement = 0;
  std::optional<int64_t> patience = std::nullopt;  // validations in a row that are not the best
};

// A result cannot win because the function gave no scores for the hard batches. Of as many batches, one that has more
// such than the best is never better, and one that has fewer always is.
class BestSoFar final : public Stateful {
 public:
  explicit BestSoFar(const MonitorOptions& options = {});
  // What it knows is kept, unless the metric or its direction is another.
  void set_options(const MonitorOptions& options);

  // Whether `result` is the new best. Throws if it has metrics, but not the monitored one.
  bool note(const ValidationResult& result);
  // The monitored metric, or NaN if `result` has none that could count against the best.
  double comparable_value(const ValidationResult& result) const;
  // Whether `result` is the best whatever its value, as long as that is finite.
  bool is_more_complete(const ValidationResult& result) const;

  const std::optional<ValidationResult>& best() const { return best_; }
  bool is_out_of_patience() const;

  NamedTensors state_dict() const override;
  void load_state_dict(const NamedTensors& state) override;

 private:
  // How many more batches than in the best result the function left out, or 0 if the two cannot be compared so.
  int64_t more_without_scores(const ValidationResult& result) const;
  bool knows_this_metric() const { return best_by_ == goal(); }
  std::string goal() const { return (options_.higher_is_better ? "highest " : "lowest ") + options_.metric; }

  MonitorOptions options_;
  std::optional<ValidationResult> best_;
  std::string best_by_;
  int64_t since_best_ = 0;
};

}  // namespace ampguard
