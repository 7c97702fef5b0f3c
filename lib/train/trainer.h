// A Trainer owns the order of a training step: autocast, scaling, accumulation, skipping, schedule and averaging.
//
//   ampguard::Trainer trainer(*model, optimizer, [&](const ampguard::Batch& batch) -> std::optional<ampguard::Loss> {
//     if (is_dirty(batch)) return std::nullopt;
//     return ampguard::Loss(torch::mse_loss(model->forward(batch[0]), batch[1]), batch[0].size(0));
//   }, {.precision = torch::kHalf, .accumulate = 4});
//   trainer.fit(batches, {.epochs = 10});
//
// A window is the micro-batches that make up one step. Weights, moments, schedule, averages and module buffers advance
// together or not at all. A micro-batch with no loss, a non-finite loss or a veto is left out, with its buffer updates
// and the random numbers it drew, and the rest of its window counts. A window whose gradients overflow is skipped
// whole.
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
#include "ampguard/diagnose/recording.h"
#include "ampguard/distributed/buffer_rules.h"
#include "ampguard/optim/plateau.h"
#include "ampguard/optim/weight_average.h"
#include "ampguard/train/validation.h"

namespace ampguard {

// BadBatchPolicy::kStop and anomaly detection throw this. The batch has been left out, and training can go on.
class BadBatchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Ranks;

// kNoData means that this rank's data has run out while other ranks still have some. kNonFiniteStatistics means that
// the loss was finite but BatchNorm's statistics overflowed, which is treated like a non-finite loss.
enum class BatchStatus { kUsed, kNoLoss, kNonFiniteLoss, kVetoed, kAnomalous, kNoData, kNonFiniteStatistics };

struct BatchResult {
  int64_t index = 0;  // The index counts all batches that this Trainer has been given, from 0.
  BatchStatus status = BatchStatus::kNoLoss;
  std::optional<double> loss = std::nullopt;
  int64_t count = 0;                              // The loss's count is rounded up here.
  std::optional<StepResult> step = std::nullopt;  // This is set if the batch ended a window.
};

// An EpochResult covers all ranks and is the same on each. The batches that the ranks take at one time count as one.
struct EpochResult {
  int64_t epoch = 0;
  std::optional<double> loss = std::nullopt;  // The loss is the mean, by count, over the batches that were used.
  int64_t batches = 0;
  int64_t batches_left_out = 0;
  int64_t steps_applied = 0;
  int64_t steps_skipped = 0;
  std::optional<ValidationResult> validation = std::nullopt;  // This is the epoch's last validation.
  bool complete = true;                                       // This is false if fit() ended inside the epoch.
};

struct Callbacks {
  // The veto sees each finite loss before backward, and returns true to leave the batch out.
  std::function<bool(const Batch&, double loss)> veto = nullptr;
  // The on_ callbacks are called on every rank, when the state is consistent and may be saved. With kNoData, on_batch
  // gets a batch with no rows. If an exception or a save comes before an on_step, that is called when training goes on.
  std::function<void(const Batch&, const BatchResult&)> on_batch = nullptr;
  std::function<void(const StepResult&)> on_step = nullptr;
  std::function<void(const EpochResult&)> on_epoch = nullptr;
  // on_validation follows each of fit()'s validations, after the best checkpoint has been written.
  std::function<void(const ValidationResult&)> on_validation = nullptr;
  // before_step gets the window's mean gradients, unscaled, unclipped and in fp32 or wider, unless they have
  // overflowed. It may change them in place. If the optimizer is sharded, they are this rank's shards, flattened, and
  // one may be empty.
  std::function<void(const NamedTensors& gradients)> before_step = nullptr;
};

enum class BadBatchPolicy {
  kWarn,    // The batch is left out, with a warning through LibTorch's warning handler.
  kSilent,  // The batch is left out.
  kStop,    // The first non-finite loss throws BadBatchError, and other bad batches warn.
};

enum class ScheduleBy { kAppliedStep, kEpoch };

// A step is a spike if its loss or its gradient norm is more than `deviations` standard deviations above the mean of
// the last `history` steps. No step is one until half of that history is there.
struct SpikeOptions {
  double deviations = 6;
  int64_t history = 128;
};

struct TrainerOptions {
  at::ScalarType precision = at::kFloat;  // Autocast uses kHalf or kBFloat16, and kFloat turns it off.
  int64_t accumulate = 1;                 // A window has this many micro-batches, left-out ones included.
  // If `scaler` is unset, the loss is scaled with the default options when the precision or any weight is fp16, and
  // otherwise not at all.
  std::optional<GradScalerOptions> scaler = std::nullopt;
  torch::optim::LRScheduler* scheduler = nullptr;
  ScheduleBy schedule_by = ScheduleBy::kAppliedStep;
  std::optional<SwaOptions> swa = std::nullopt;
  BadBatchPolicy on_bad_batch = BadBatchPolicy::kWarn;
  int64_t max_non_finite_losses = 50;  // This many non-finite losses in a row throw StalledError.
  // Anomaly detection replays a non-finite backward pass at scale 1 and throws BadBatchError only if it is still
  // non-finite, so a routine overflow passes and a NaN of the model's own does not. LibTorch's anomaly mode turns this
  // on too, and adds the forward pass's traceback at its usual, large cost.
  bool detect_anomaly = false;
  Callbacks callbacks = {};
  // With this option, a window that overflowed runs again at each lower scale until it fits, so that its data is not
  // lost. For that the Trainer keeps a copy of the window's batches. If no scale helps, the window is an ordinary skip,
  // with one backoff.
  bool retry_overflow = false;
  bool progress_bar = true;        // fit() draws the bar on standard error, if that is a terminal.
  std::filesystem::path log = {};  // The Trainer appends JSON Lines to this file.

  // `ranks` is null for one process, which ignores the next three options. Rank 0 alone draws the bar and writes the
  // log.
  std::shared_ptr<Ranks> ranks = nullptr;
  // Sharding splits masters, moments and averages over the ranks, and reduce-scatters the gradients. It needs one of
  // ampguard's optimizers.
  bool sharded = false;
  // These parts of the model have their parameters split as well. Each is then used under a Gathered guard.
  std::vector<torch::nn::Module*> wrapped = {};
  int64_t bucket_bytes = int64_t{8} << 20;  // One collective carries this many bytes.

  // A batch that is left out gives back the random numbers that it drew, so that training goes on as if it had never
  // been there. If the next batch fails on those same numbers, it is tried once more on fresh ones. Nothing is given
  // back if this option is false, or once another thread, such as a loader's worker, has been seen to draw from the
  // CPU's generator.
  bool give_back_random_numbers = true;

  // Clipping works with any optimizer, which keeps these thresholds after the Trainer is gone.
  std::optional<double> max_grad_norm = std::nullopt;
  std::optional<double> max_grad_value = std::nullopt;
  BufferRules buffers = {};    // These rules say how the ranks' buffers are merged.
  Checkpoint also_saved = {};  // This state of your own goes into each of the Trainer's checkpoints.
  // fit() gives the plateau the monitored metric after each validation. It works beside `scheduler`.
  ReduceOnPlateau* plateau = nullptr;
  // A model that is wholly in eval mode is refused without this, because it has most likely been left so by mistake.
  bool train_in_eval_mode = false;

  // Each failed window is written to this folder as a Recording, which holds your weights and data. To tell a failure
  // from a routine overflow, and to shrink it, the Trainer calls the loss function again.
  std::filesystem::path record_failures_to = {};
  RecordingOptions recording = {};
  // With this option a spike is skipped like an overflow, but the scale does not move.
  std::optional<SpikeOptions> skip_spikes = std::nullopt;
  // Checkpoints leave out the frozen weights that this run has not changed, such as the base under an adapter, and hold
  // their hash instead. A load refuses a model that has other values in them.
  bool leave_out_frozen = false;
};

// Until there is an average, kEma and kSwa give the live weights. kFinal stands for the weights that fit() leaves in
// the model: kSwa with the option `swa`, and otherwise kLive.
enum class Weights { kLive, kEma, kSwa, kFinal };

struct ValidationOptions {
  // The function runs under the Trainer's autocast. If it is unset, the loss function gives the metric "loss".
  ValidationFunction function = nullptr;
  // `summarize` gets the means over all batches, and may add metrics that are not means, such as a perplexity or an F1.
  std::function<void(Metrics&)> summarize = nullptr;
  Weights weights = Weights::kFinal;  // Outside fit(), kFinal is the model as it is.
  // BatchNorm's statistics are recomputed from these batches, for this validation alone. If they are unset, fit() takes
  // its training batches for kSwa.
  std::optional<Batches> refresh_batch_norm_on = std::nullopt;
};

struct FitOptions {
  // The limit includes the epochs that this Trainer has already done. If it is unset, it is 1, or with `max_steps` as
  // many as that needs.
  std::optional<int64_t> epochs = std::nullopt;
  std::optional<Batches> validation = std::nullopt;
  // This limit counts all applied steps of the run, which ends at whichever limit comes first.
  std::optional<int64_t> max_steps = std::nullopt;
  // fit() validates after this many applied steps, or with 0 after each epoch, and also when it ends.
  int64_t validate_every = 0;
  ValidationOptions validate_with = {};
  // The monitor says which validation is the best, and how long to wait for a better one.
  MonitorOptions monitor = {};
  // A file at either of these paths is refused, unless this run has loaded or written it.
  std::filesystem::path save_best_to = {};
  std::filesystem::path save_to = {};  // This checkpoint is also written when fit() ends.
  int64_t save_every = 0;              // fit() saves after this many applied steps, or with 0 after each epoch.
  bool resume = false;                 // With this, fit() first loads `save_to` if it is there.
  // This many of the latest checkpoints are kept beside `save_to`, each with its applied steps in its name.
  int64_t keep_last = 0;
  // While fit() runs, each of these signals, such as SIGTERM, acts as stop(). Their handlers are put back afterwards.
  std::vector<int> stop_on_signals = {};
};

class Trainer {
 public:
  // `model`, `optimizer` and the scheduler must outlive the Trainer, which works on the optimizer's device.
  Trainer(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options = {});
  ~Trainer();
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;

  // Runs one micro-batch, and takes the step if that fills the window. If the loss function, the veto or backward
  // throws, it is as if this call had not been made. An exception from the step, or from a retry, skips the window. A
  // scheduler that throws is stepped again by the next call. If one of torch::optim's optimizers throws after it has
  // begun to write, the Trainer goes no further until a load(). With several ranks, an exception on one has these
  // effects on all, and the others throw RankError.
  BatchResult train_batch(const Batch& batch);

  // Steps on a window that is not full, at full weight. Returns nothing if no window is open.
  std::optional<StepResult> finish_window();

  // In a loop of your own on several ranks whose data may differ in length, each rank calls this after its last batch,
  // and so takes part in the others' remaining ones.
  void finish_data();

  // Trains by epochs, each of which ends its last window. With SwaOptions, fit() ends by loading the average into the
  // model and refreshing BatchNorm over `batches`, in a pass that has no backward and no step. It throws if the run is
  // at its limit already, and throws StalledError if it has applied no step.
  std::vector<EpochResult> fit(const Batches& batches, const FitOptions& options = {});
  // Ends the fit() that is under way, or else the next, after its current batch and on every rank. A later fit() goes
  // on from there. Call it from a callback, another thread or a signal handler.
  void stop() noexcept;
  // Forgets the place in an epoch that was broken off, so that the next fit() begins it with the first batch of its
  // data.
  void restart_epoch();

  // Scores the batches in eval mode, and changes nothing. By default the one metric is "loss", the mean loss by count.
  ValidationResult validate(const Batches& batches, const ValidationOptions& options = {});

  // A new threshold holds from the next step on, or from this one if before_step sets it. std::nullopt turns it off.
  void set_max_grad_norm(std::optional<double> threshold);
  void set_max_grad_value(std::optional<double> threshold);

  // A checkpoint holds everything, and can be saved between any two batches, also from on_batch, on_step or on_epoch.
  // After load(), the same calls and data give the unbroken run bit for bit, on a GPU under a Repeatable, and fit()
  // skips the batches that the epoch has already had. A call that throws CheckpointError has changed nothing. The
  // options that shape the run must be the same, except as the LoadOptions allow. If this program has set a rate, a
  // threshold, a frozen layer or a seed differently from the saved run's start, that stays, and the report says so.
  void save(const std::filesystem::path& path) const;
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options = {});

  // The Diagnoser works at this Trainer's precision, and at the scale of the last step if that overflowed. It has this
  // rank's part of the latest window, if that has failed or overflowed.
  Diagnoser diagnoser() const;

  int64_t applied_steps() const;
  int64_t epochs_done() const;
  // Says whether stop() or a signal ended the last fit(), and not a limit or the patience.
  bool was_stopped() const;
  const GradScaler& scaler() const;
  // The SWA average leaves out parameters that have been frozen all along. If the optimizer is sharded, it has this
  // rank's shards, flattened.
  const WeightAverage& average() const;
  // Returns the trained parameters, whole and on the CPU, under the model's names, as export_weights() takes them.
  // Every rank has to call it.
  NamedTensors weights(Weights kind) const;
  // Returns the best of fit()'s validations.
  const std::optional<ValidationResult>& best() const;

 private:
  friend class Checkpoint;
  internal::SharedEntry as_entry();

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
