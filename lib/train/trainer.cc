// Assembles a Trainer from its components. internal/batch_loop.cc has the order of a step, and internal/epoch_loop.cc
// that of fit().
#include "ampguard/train/trainer.h"

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/checkpoint/internal/saved_order.h"
#include "ampguard/distributed/ranks.h"
#include "ampguard/train/internal/epoch_loop.h"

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

void save_trainer_options(const internal::TrainerContext& context, const internal::StateWriter& out) {
  for (const internal::SavedOption& option : context.saved_options()) out.add(option.name, option.value);
}

Part::Restore check_trainer_options(internal::TrainerContext& context, const internal::StateReader& in) {
  for (const auto& [name, value, may_differ_with] : context.saved_options()) {
    if (in.number(name) == value) continue;
    const std::string how =
        c10::str("it was saved with the option ", name, " at ", in.number(name), ", and this Trainer has ", value);
    TORCH_CHECK_VALUE(may_differ_with != nullptr, how);
    in.accept_difference(may_differ_with, how, "the latter holds");
  }
  in.context().incomplete_flags.insert(in.context().incomplete_flags.end(),
                                       {&context.load_failed_midway, &context.adapter->step_failed_midway()});
  return [] {};
}

void save_plateau(ReduceOnPlateau* plateau, const internal::StateWriter& out) {
  if (plateau != nullptr) out.add(plateau->state_dict());
}

// The run that was saved may have had no plateau, and this one may have none.
Part::Restore check_plateau_state(ReduceOnPlateau* plateau, const internal::StateReader& in) {
  if (plateau != nullptr && !in.is_empty()) return internal::check_stateful(*plateau, in);
  if (plateau != nullptr)
    in.accept_difference(&LoadOptions::other_rates, "it was saved with no plateau", "this one starts afresh");
  if (!in.deferred_tensors().is_empty())
    in.accept_difference(&LoadOptions::other_rates, "it was saved with a plateau", "that is passed over");
  return [] {};
}

}  // namespace

struct Trainer::Impl {
  Impl(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options)
      : owned_context(made_on_all_ranks<internal::TrainerContext>(options, model, optimizer, std::move(loss))),
        reporter(made_on_all_ranks<internal::Reporter>(options)) {
    const std::vector<int> each =
        context.control_plane.exchange(internal::SyncPoint::kStart, int{options.leave_out_frozen});
    TORCH_CHECK_VALUE(std::ranges::count(each, each.front()) == std::ssize(each),
                      "ampguard: leave_out_frozen has to be the same on all ranks");
    list_state();
    internal::Entries::generators_of(checkpoint).remember_loads();
  }

  // Whatever shapes a run is listed here, and is saved and loaded by being listed. The names are part of the format.
  void list_state() {
    using internal::borrowed;
    using internal::keyed_by_position;
    using internal::make_part;
    const auto add = [&](const char* name, const Entry& entry) {
      const internal::SharedEntry shared = std::make_shared<Entry>(entry);
      checkpoint.add(name, shared);
    };
    const auto add_own = [&](const char* name, const internal::SharedPart& part) {
      add(name, {.kind = "a part of a Trainer", .part = part});
    };
    const auto outside = [this] {
      NamedTensors by_number;
      internal::StateWriter(by_number).add(internal::parameters_outside(context.model, context.optimizer));
      return by_number;
    };
    const auto numbered = [this] { return internal::numbered_parameters(*context.adapter, model_parameters()); };
    const auto unnamed = [this] { return internal::unnamed_parameters(*context.adapter, model_parameters()); };
    const auto buffers = [this] {
      internal::NamedPositions places;
      for (const std::string& name : context.model.named_buffers().keys())
        places.push_back({.position = std::to_string(places.size()), .name = "model/" + name});
      return places;
    };
    add("options", {.kind = "a part of a Trainer",
                    .part = make_part(save_trainer_options, check_trainer_options, std::ref(context)),
                    .prepare =
                        [this](const char* call) {
                          std::string_view(call) == "save" ? prepare_to_save() : context.check_ready_for_a_load();
                        },
                    .control_plane = &context.control_plane});
    add("model", {.kind = "a model", .model = &context.model, .flags = flags});
    checkpoint.add("optimizer", context.optimizer).add("scaler", context.scaler);
    add("scheduler",
        {.kind = "a scheduler",
         .part = make_part(internal::save_scheduler, internal::check_scheduler, context.options.scheduler)});
    add_own("plateau", make_part(save_plateau, check_plateau_state, context.options.plateau));
    add_own("extra",
            std::make_shared<internal::WeightsState>(outside, [] { return NamedTensors(); }, context.adapter.get()));
    const internal::SharedPart swa =
        keyed_by_position(borrowed(loop.swa), {.stems = {"average/", "live/"}, .places = unnamed});
    add_own("swa", keyed_by_position(swa, {.stems = {"live_buffer/"}, .places = buffers, .order_key = "buffer_order"}));
    add_own("position", make_part(&Impl::save_position, &Impl::check_position, this));
    add_own("epoch", borrowed(loop.epoch));
    add_own("data", borrowed(fit.data));
    add_own("window", keyed_by_position(make_part(&Impl::save_window, &Impl::check_window, this),
                                        {.stems = {"sum/", "rows/"}, .places = numbered}));
    add_own("buffers",
            keyed_by_position(borrowed(loop.buffers), {.stems = {"at_start/", "merged/"}, .places = buffers}));
    add_own("draws", borrowed(loop.rollback));
    add_own("pending", borrowed(loop.pending));
    checkpoint.add("best", fit.best).add("patience", fit.patience);
    add("user", {.kind = "a Checkpoint", .part_for_ranks = nested(context.options.also_saved)});
  }

  NamedTensors model_parameters() const {
    NamedTensors named;
    internal::StateWriter(named).in("model").add(context.model.named_parameters());
    return named;
  }

  // The history of spikes is no part of its own, because a checkpoint has one only if the option was set.
  void save_position(const internal::StateWriter& out) {
    loop.progress.save(out);
    loop.spikes.save(out.in("spikes"));
  }
  Part::Restore check_position(const internal::StateReader& in) {
    return [progress = loop.progress.check(in), spikes = loop.spikes.check(in.in("spikes"))] {
      progress();
      spikes();
    };
  }

  void save_window(const internal::StateWriter& out) { loop.window.save(context, out); }
  Part::Restore check_window(const internal::StateReader& in) {
    return [this, restore = loop.window.check(context, in)] {
      restore();
      loop.failures.forget_window(/*has_begun=*/loop.window.batches > 0);
    };
  }

  static decltype(Entry::part_for_ranks) nested(const Checkpoint& inner) {
    return [&inner](internal::ControlPlane& control_plane) {
      return std::make_shared<internal::Entries>(inner, &control_plane);
    };
  }

  void prepare_to_save() {
    context.check_ready_for("save");
    flags->begin_training();
    loop.step_scheduler_if_pending();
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
  Checkpoint checkpoint{CheckpointOptions{.leave_out_frozen = context.options.leave_out_frozen}};
  internal::TrainerFiles files{context, checkpoint, loop.progress};
};

Trainer::Trainer(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options)
    : impl_(std::make_unique<Impl>(*model, optimizer, std::move(loss), options)) {}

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
  internal::EpochLoop epochs(impl_->loop, impl_->fit, impl_->files, batches, options);
  internal::Entries::generators_of(impl_->checkpoint).restore_loaded_state();
  impl_->begin_training();
  return epochs.fit();
}

void Trainer::stop() noexcept { impl_->fit.stop_requested = true; }

void Trainer::restart_epoch() {
  TORCH_CHECK(!impl_->context.is_fitting, "ampguard: restart_epoch() from inside fit(); call stop() first");
  impl_->fit.data.restart_epoch();
}

ValidationResult Trainer::validate(const Batches& batches, const ValidationOptions& options) {
  return internal::Evaluator(impl_->loop).validate(batches, options);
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
                                       .part_for_ranks = Impl::nested(impl_->checkpoint),
                                       .control_plane = &impl_->context.control_plane,
                                       .device = impl_->context.device,
                                       .holds_frozen = !impl_->context.options.leave_out_frozen});
}

Diagnoser Trainer::diagnoser() const {
  const internal::TrainerContext& context = impl_->context;
  const double scale = impl_->loop.progress.overflowed_scale.value_or(context.scaler.get_scale());
  return {context.model,
          context.loss_function,
          {.precision = context.options.precision, .scale = scale, .optimizer = &context.optimizer},
          impl_->loop.failures.failed()};
}

int64_t Trainer::applied_steps() const { return impl_->loop.progress.applied_steps; }
int64_t Trainer::epochs_done() const { return impl_->loop.epoch.number(); }
bool Trainer::was_stopped() const { return impl_->fit.was_stopped; }
const GradScaler& Trainer::scaler() const { return impl_->context.scaler; }
const WeightAverage& Trainer::average() const { return impl_->loop.swa.average(); }
NamedTensors Trainer::weights(Weights kind) const { return internal::Evaluator(impl_->loop).weights_of(kind); }
const std::optional<ValidationResult>& Trainer::best() const { return impl_->fit.best.best(); }

}  // namespace ampguard
