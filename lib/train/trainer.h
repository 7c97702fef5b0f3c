// Owns the order of a training step: autocast, scaling, accumulation, skipping, schedule and averaging.
//
//   ampguard::Trainer trainer(*model, optimizer, [&](const ampguard::Batch& batch) -> std::optional<ampguard::Loss> {
//     if (is_dirty(batch)) return std::nullopt;
//     return ampguard::Loss(torch::mse_loss(model->forward(batch[0]), batch[1]), batch[0].size(0));
//   }, {.precision = torch::kHalf, .accumulate = 4});
//   trainer.fit(batches, {.epochs = 10});
//
// Weights, moments, schedule, averages and module buffers advance together or not at all. A micro-batch with no
// loss, a non-finite loss or a veto is left out, with its buffer updates and the random numbers it drew; the rest
// of its window counts. A window whose gradients overflow is skipped whole.
//
// With TrainerOptions::ranks, every rank builds a Trainer and makes the same calls on it, each with its own batches.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "ampguard/amp/grad_scaler.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/core/loss.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/distributed/buffer_rules.h"
#include "ampguard/optim/plateau.h"
#include "ampguard/optim/weight_average.h"
#include "ampguard/train/validation.h"

namespace ampguard {

// From BadBatchPolicy::kStop and from anomaly detection. The batch has been left out, and training can go on.
class BadBatchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Ranks;

// kNoData is the turn of a rank whose data has run out while others still have some.
// kNonFiniteStatistics is a finite loss that overflowed BatchNorm's statistics, and is treated as a non-finite one.
enum class BatchStatus { kUsed, kNoLoss, kNonFiniteLoss, kVetoed, kAnomalous, kNoData, kNonFiniteStatistics };

struct BatchResult {
  int64_t index = 0;  // among all batches that this Trainer has been given, from 0
  BatchStatus status = BatchStatus::kNoLoss;
  std::optional<double> loss = std::nullopt;
  int64_t count = 0;                              // rounded up
  std::optional<StepResult> step = std::nullopt;  // if this batch ended a window
};

// Over all ranks, and the same on each. The batches that the ranks take at one time count as one in `batches`.
struct EpochResult {
  int64_t epoch = 0;
  std::optional<double> loss = std::nullopt;  // the mean over the batches that were used, by count
  std::optional<double> validation_loss = std::nullopt;
  int64_t batches = 0;
  int64_t batches_left_out = 0;
  int64_t steps_applied = 0;
  int64_t steps_skipped = 0;
  std::optional<ValidationResult> validation = std::nullopt;  // the last in this epoch
  bool complete = true;                                       // false if fit() ended inside it
};

struct Callbacks {
  // Sees each finite loss before backward, and returns true to leave the batch out.
  std::function<bool(const Batch&, double loss)> veto = nullptr;
  // These three are called once the state is whole again, on every rank. With kNoData the batch has no rows.
  // An on_step that an exception or a save came before is called when the run goes on.
  std::function<void(const Batch&, const BatchResult&)> on_batch = nullptr;
  std::function<void(const StepResult&)> on_step = nullptr;
  std::function<void(const EpochResult&)> on_epoch = nullptr;
  // After each of fit()'s validations, and after the best checkpoint has been written.
  std::function<void(const ValidationResult&)> on_validation = nullptr;
  // Gets the window's mean gradients, unscaled, unclipped and in fp32 or wider, unless they have overflowed. It may
  // change them in place. If the optimizer is sharded they are this rank's shards, flattened, and one may be empty.
  std::function<void(const NamedTensors& gradients)> before_step = nullptr;
};

enum class BadBatchPolicy {
  kWarn,    // leave it out and warn, through LibTorch's warning handler
  kSilent,  // leave it out
  kStop,    // throw BadBatchError at the first non-finite loss; warn of the others
};

enum class ScheduleBy { kAppliedStep, kEpoch };

struct TrainerOptions {
  at::ScalarType precision = at::kFloat;  // for autocast: kHalf, kBFloat16, or kFloat for none
  int64_t accumulate = 1;                 // micro-batches a window, left-out ones included
  // Unset: the defaults if the precision or any weight is fp16, and otherwise no scaling.
  std::optional<GradScalerOptions> scaler = std::nullopt;
  torch::optim::LRScheduler* scheduler = nullptr;
  ScheduleBy schedule_by = ScheduleBy::kAppliedStep;
  std::optional<SwaOptions> swa = std::nullopt;
  BadBatchPolicy on_bad_batch = BadBatchPolicy::kWarn;
  int64_t max_non_finite_losses = 50;  // in a row, before StalledError
  // Replays a non-finite backward pass at scale 1 and throws BadBatchError only if it is still non-finite, so a
  // routine overflow passes and a NaN of the model's own does not. LibTorch's anomaly mode turns this on too,
  // and adds the forward pass's traceback at its usual, large cost.
  bool detect_anomaly = false;
  Callbacks callbacks = {};
  // Runs a window that overflowed again at each lower scale until it fits, so that its data is not lost. For that
  // it keeps a copy of the window's batches. If no scale helps, it is an ordinary skip, with one backoff.
  bool retry_overflow = false;
  bool progress_bar = true;        // on standard error, during fit(), if that is a terminal
  std::filesystem::path log = {};  // JSON Lines, appended to

  // Null for one process, which ignores the three below. Rank 0 alone draws the bar and writes the log.
  std::shared_ptr<Ranks> ranks = nullptr;
  // Splits masters, moments and averages over the ranks, and reduce-scatters the gradients. For our optimizers only.
  bool sharded = false;
  // Parts of the model whose parameters are split as well. Each is then used under a Gathered guard.
  std::vector<torch::nn::Module*> wrapped = {};
  int64_t bucket_bytes = int64_t{8} << 20;  // how much goes into one collective

  // A batch that is left out gives back the random numbers that it drew, so that the run is the one without it. If the
  // next batch fails on those same numbers, it is tried once more on fresh ones. With false, no batch gives any back.
  // Nor does any once another thread, such as a loader's worker, has been seen to draw from the CPU's generator.
  bool give_back_random_numbers = true;

  // Clipping for any optimizer, which keeps it after the Trainer is gone.
  std::optional<double> max_grad_norm = std::nullopt;
  std::optional<double> max_grad_value = std::nullopt;
  BufferRules buffers = {};    // between ranks
  Checkpoint also_saved = {};  // state of your own, which goes into each of this Trainer's checkpoints
  // fit() gives it the monitored metric after each validation. It works beside `scheduler`.
  ReduceOnPlateau* plateau = nullptr;
  // A model that is wholly in eval mode is refused without this, because it has most likely been left so by mistake.
  bool train_in_eval_mode = false;
};

// Until there is an average, the averaged ones are the live ones. kFinal are those that fit() leaves in the model: kSwa
// with the option `swa`, and otherwise kLive.
enum class Weights { kLive, kEma, kSwa, kFinal };

struct ValidationOptions {
  // Runs under the Trainer's autocast. Unset, the loss function gives the metric "loss".
  ValidationFunction function = nullptr;
  // Gets the means over all batches, and may add metrics that are not means, such as a perplexity or an F1.
  std::function<void(Metrics&)> summarize = nullptr;
  Weights weights = Weights::kFinal;  // outside fit(), that is the model as it is
  // BatchNorm's statistics are made anew from these, for this validation alone. For kSwa, fit() takes its own batches.
  std::optional<Batches> refresh_batch_norm_on = std::nullopt;
};

struct FitOptions {
  // In all, counting those that this Trainer has already done. Unset, it is 1, or with `max_steps` as many as that
  // needs.
  std::optional<int64_t> epochs = std::nullopt;
  std::optional<Batches> validation = std::nullopt;
  // Applied steps, in all. The run ends at whichever limit comes first.
  std::optional<int64_t> max_steps = std::nullopt;
  int64_t validate_every = 0;  // applied steps; with 0, after each epoch; and also when fit() ends
  ValidationOptions validate_with = {};
  MonitorOptions monitor = {};  // what makes a validation the best, and how long to wait for a better one
  // A file at either of these paths is refused, unless this run has loaded or written it.
  std::filesystem::path save_best_to = {};
  std::filesystem::path save_to = {};  // also when fit() ends
  int64_t save_every = 0;              // applied steps; with 0, after each epoch
  bool resume = false;                 // loads `save_to` first, if it is there
};

class Trainer {
 public:
  // `model`, `optimizer` and the scheduler must outlive the Trainer. It works on the optimizer's device.
  Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
          const TrainerOptions& options = {});
  Trainer(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options = {});
  ~Trainer();
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;

  // One micro-batch, and the step if it fills the window. If the loss function, the veto or backward throws, it is
  // as if this call had not been made. An exception from the step, or from a retry, skips the window.
  // A scheduler that throws is stepped again by the next call. If one of torch::optim's optimizers throws after it has
  // begun to write, the Trainer goes no further until a load(). With several ranks all of that holds for each of them
  // if it throws on one; the others throw RankError.
  BatchResult train_batch(const Batch& batch);

  // Steps on a window that is not full, at full weight. Nothing if no window is open.
  std::optional<StepResult> finish_window();

  // For a loop of your own on several ranks whose data may differ in length. Each rank calls it after its last
  // batch, and takes part in the others' remaining ones.
  void finish_data();

  // Each epoch ends its last window. With SwaOptions the run ends by loading the average into the model and
  // refreshing BatchNorm over `batches`, in a pass that has no backward and no step. It throws if the run is at its
  // limit already, and throws StalledError if it has applied no step.
  std::vector<EpochResult> fit(const Batches& batches, const FitOptions& options = {});
  // Ends the fit() that is under way, or else the next, after its current batch and on every rank. A later fit() goes
  // on from there. Call it from a callback, another thread or a signal handler.
  void stop() noexcept;
  // Forgets the place in an epoch that was broken off, so that the next fit() begins it with the first batch of its
  // data.
  void restart_epoch();

  // The mean loss by count, in eval mode. Changes nothing.
  std::optional<double> validate(const Batches& batches);
  ValidationResult validate(const Batches& batches, const ValidationOptions& options);

  // From the next step on, or from this one in before_step. std::nullopt ends that kind of clipping.
  void set_max_grad_norm(std::optional<double> threshold);
  void set_max_grad_value(std::optional<double> threshold);

  // Everything, between any two batches: from outside, or from on_batch, on_step or on_epoch. After load(), the same
  // calls and data give the unbroken run bit for bit, on a GPU under a Repeatable; fit() passes over the batches that
  // the epoch has already had. Both throw CheckpointError, and then have changed nothing. The options that shape the
  // run must be the same, but for what the LoadOptions allow. A rate, a threshold, a frozen layer or a seed that this
  // program has set differently from the saved run's start stays, and the report says so.
  void save(const std::filesystem::path& path) const;
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options = {});

  // At this Trainer's precision, and at the scale of the last step if that overflowed.
  Diagnoser diagnoser() const;

  int64_t applied_steps() const;
  int64_t epochs_done() const;
  const GradScaler& scaler() const;
  // It leaves out what has been frozen all along. If the optimizer is sharded, it has this rank's shards, flattened.
  const WeightAverage& average() const;
  // The trained parameters, whole and on the CPU, under the model's names: for export_weights(). Every rank calls it.
  NamedTensors weights(Weights kind) const;
  // Of fit()'s validations.
  const std::optional<ValidationResult>& best() const;

 private:
  friend class Checkpoint;
  internal::SharedEntry as_entry();

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
