// internal/epoch_loop.cc has the order of a run from one epoch to the next, and internal/batch_loop.cc that within one.
#include "ampguard/train/trainer.h"

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/distributed/ranks.h"
#include "ampguard/train/internal/epoch_loop.h"
#include "ampguard/train/internal/fixed_options.h"

namespace ampguard {
namespace {

using internal::Entry;
using internal::Part;

// An option that only one rank refuses has to stop the others too.
template <class Thing, class... Arguments>
std::unique_ptr<Thing> made_on_all_ranks(const TrainerOptions& options, Arguments&&... arguments) {
  std::unique_ptr<Thing> made;
  internal::ControlPlane alone;
  (options.ranks ? options.ranks->control_plane() : alone).run_on_all(internal::SyncPoint::kStart, [&] {
    made = std::make_unique<Thing>(std::forward<Arguments>(arguments)..., options);
  });
  return made;
}

// The option `plateau` may be null, in the file's run or in this one.
std::shared_ptr<Part> plateau_state(ReduceOnPlateau* plateau) {
  return std::make_shared<internal::FunctionPart>(
      [plateau](const internal::StateWriter& out) {
        out.add(plateau != nullptr ? plateau->state_dict() : NamedTensors());
      },
      [plateau](const internal::StateReader& in) -> Part::Restore {
        if (plateau != nullptr && !in.is_empty()) return internal::StatefulState(*plateau).check(in);
        if (plateau != nullptr)
          in.accept_difference(&LoadOptions::other_rates, "it was saved with no plateau", "this one starts afresh");
        if (!in.deferred_tensors().is_empty())
          in.accept_difference(&LoadOptions::other_rates, "it was saved with a plateau", "that is passed over");
        return [] {};
      });
}

}  // namespace

struct Trainer::Impl {
  Impl(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options)
      : owned_context(made_on_all_ranks<internal::TrainerContext>(options, model, optimizer, std::move(loss))),
        reporter(made_on_all_ranks<internal::Reporter>(options)) {
    list_state();
    internal::Entries::generators_of(checkpoint).remember_loads();
  }

  // Whatever shapes a run is listed here, and is saved and loaded by being listed. The names are part of the format.
  void list_state() {
    using internal::always;
    using internal::borrowed;
    const auto add = [&](const char* name, const Entry& entry) {
      const internal::SharedEntry shared = std::make_shared<Entry>(entry);
      checkpoint.add(name, shared);
    };
    const auto add_own = [&](const char* name, const std::shared_ptr<Part>& part) {
      add(name, {.kind = "a part of a Trainer", .part_for = always(part)});
    };
    const auto outside = [this] {
      NamedTensors numbered;
      internal::StateWriter(numbered).add(internal::parameters_outside(context.model, context.optimizer));
      return numbered;
    };
    add("options", {.kind = "a part of a Trainer",
                    .part_for = always(std::make_shared<internal::FixedOptions>(context)),
                    .prepare =
                        [this](const char* call) {
                          std::string_view(call) == "save" ? prepare_to_save() : context.check_ready_for_a_load();
                        },
                    .control_plane = &context.control_plane});
    add("model", {.kind = "a model", .model = &context.model, .flags = flags});
    checkpoint.add("optimizer", context.optimizer).add("scaler", context.scaler);
    add("scheduler", {.kind = "a scheduler",
                      .part_for = always(std::make_shared<internal::SchedulerState>(context.options.scheduler))});
    add_own("plateau", plateau_state(context.options.plateau));
    add_own("extra",
            std::make_shared<internal::WeightsState>(outside, [] { return NamedTensors(); }, context.adapter.get()));
    add_own("swa", borrowed(loop.averages));
    add_own("position", borrowed(loop.progress));
    add_own("epoch", borrowed(loop.epoch));
    add_own("data", borrowed(fit.data));
    add_own("window", borrowed(loop.window));
    add_own("buffers", borrowed(loop.buffers));
    add_own("draws", borrowed(loop.rollback));
    add_own("pending", borrowed(loop.pending));
    checkpoint.add("best", fit.best).add("patience", fit.patience);
    add("user", {.kind = "a Checkpoint", .part_for = nested(context.options.also_saved)});
  }

  static internal::PartFor nested(const Checkpoint& inner) {
    return [&inner](internal::ControlPlane& control_plane) {
      return std::make_shared<internal::Entries>(inner, &control_plane);
    };
  }

  void prepare_to_save() {
    context.check_ready_for("save");
    flags->begin_training();
    loop.step_scheduler();
    loop.consistency.compare_weights();
  }

  void begin_training() {
    flags->begin_training();
    internal::Entries::generators_of(checkpoint).begin_training();
  }

  std::unique_ptr<internal::TrainerContext> owned_context;
  internal::TrainerContext& context = *owned_context;
  std::unique_ptr<internal::Reporter> reporter;
  internal::BatchLoop loop{context, *reporter, [this] { begin_training(); }};
  internal::FitState fit{.data = {context.device, context.control_plane}};
  std::shared_ptr<internal::ModelFlags> flags =
      std::make_shared<internal::ModelFlags>(context.model, &context.optimizer);
  Checkpoint checkpoint;
  internal::TrainerFiles files{context, checkpoint, loop.progress};
};

Trainer::Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                 const TrainerOptions& options)
    : impl_(std::make_unique<Impl>(model, optimizer, std::move(loss), options)) {}

Trainer::Trainer(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options)
    : Trainer(*model, optimizer, std::move(loss), options) {}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

BatchResult Trainer::train_batch(const Batch& batch) { return impl_->loop.train_batch(batch); }
std::optional<StepResult> Trainer::finish_window() { return impl_->loop.finish_window(); }
void Trainer::finish_data() {
  while (impl_->loop.train_without_batch()) {
  }
}

std::vector<EpochResult> Trainer::fit(const Batches& batches, const FitOptions& options) {
  internal::EpochLoop epochs(impl_->context, impl_->loop, impl_->fit, impl_->files, *impl_->reporter, batches, options);
  internal::Entries::generators_of(impl_->checkpoint).restore_loaded_state();
  impl_->begin_training();
  return epochs.fit();
}

void Trainer::stop() noexcept { impl_->fit.stop_requested = true; }

void Trainer::restart_epoch() {
  TORCH_CHECK(!impl_->context.is_fitting, "ampguard: restart_epoch() from inside fit(); call stop() first");
  impl_->fit.data.restart_epoch();
}

std::optional<double> Trainer::validate(const Batches& batches) {
  const Metrics metrics = validate(batches, {}).metrics;
  return metrics.empty() ? std::nullopt : std::optional(metrics.at("loss"));
}

ValidationResult Trainer::validate(const Batches& batches, const ValidationOptions& options) {
  return internal::Evaluator(impl_->context, impl_->loop).validate(batches, options);
}

void Trainer::set_max_grad_norm(std::optional<double> threshold) {
  internal::OptimizerAdapter& adapter = *impl_->context.adapter;
  adapter.set_clipping({.max_norm = threshold, .max_value = adapter.clipping().max_value});
}

void Trainer::set_max_grad_value(std::optional<double> threshold) {
  internal::OptimizerAdapter& adapter = *impl_->context.adapter;
  adapter.set_clipping({.max_norm = adapter.clipping().max_norm, .max_value = threshold});
}

void Trainer::save(const std::filesystem::path& path) const { impl_->files.save(path); }

LoadReport Trainer::load(const std::filesystem::path& path, const LoadOptions& options) {
  return impl_->files.load(path, options);
}

internal::SharedEntry Trainer::as_entry() {
  return std::make_shared<Entry>(Entry{.kind = "a Trainer",
                                       .part_for = Impl::nested(impl_->checkpoint),
                                       .control_plane = &impl_->context.control_plane,
                                       .device = impl_->context.device});
}

Diagnoser Trainer::diagnoser() const {
  const internal::TrainerContext& context = impl_->context;
  const double scale = impl_->loop.progress.overflowed_scale.value_or(context.scaler.get_scale());
  return {context.model, context.loss_function, {.precision = context.options.precision, .scale = scale}};
}

int64_t Trainer::applied_steps() const { return impl_->loop.progress.applied_steps; }
int64_t Trainer::epochs_done() const { return impl_->loop.epoch.number(); }
const GradScaler& Trainer::scaler() const { return impl_->context.scaler; }
const WeightAverage& Trainer::average() const { return impl_->loop.averages.average(); }
NamedTensors Trainer::weights(Weights kind) const {
  return internal::Evaluator(impl_->context, impl_->loop).weights_of(kind);
}
const std::optional<ValidationResult>& Trainer::best() const { return impl_->fit.best.best(); }

}  // namespace ampguard
