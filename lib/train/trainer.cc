// internal/epoch_loop.cc has the order of a run from one epoch to the next, and internal/batch_loop.cc that within one.
#include "ampguard/train/trainer.h"

#include "ampguard/checkpoint/internal/safetensors_file.h"
#include "ampguard/state/internal/file.h"
#include "ampguard/train/internal/epoch_loop.h"

namespace ampguard {

struct Trainer::Impl : internal::Run {
  using Run::Run;
  internal::BatchLoop loop{*this};
};

Trainer::Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                 const TrainerOptions& options) {
  // An option that only one rank refuses has to stop the others too.
  internal::Meetings alone;
  (options.ranks ? options.ranks->meetings() : alone).together(internal::Call::kStart, [&] {
    impl_ = std::make_unique<Impl>(model, optimizer, std::move(loss), options);
  });
  impl_->peers->start();
}

Trainer::Trainer(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss, const TrainerOptions& options)
    : Trainer(*model, optimizer, std::move(loss), options) {}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

BatchResult Trainer::train_batch(const Batch& batch) { return impl_->loop.train_batch(batch); }
void Trainer::finish_data() {
  impl_->loop.finish_data([] { return true; });
}
std::optional<StepResult> Trainer::finish_window() { return impl_->loop.finish_window(); }

std::vector<EpochResult> Trainer::fit(const Batches& batches, const FitOptions& options) {
  return internal::EpochLoop(*impl_, impl_->loop, batches, options).fit();
}

void Trainer::stop() noexcept { impl_->stop_requested = true; }

std::optional<double> Trainer::validate(const Batches& batches) {
  const Metrics metrics = validate(batches, {}).metrics;
  return metrics.empty() ? std::nullopt : std::optional(metrics.at("loss"));
}

ValidationResult Trainer::validate(const Batches& batches, const ValidationOptions& options) {
  return impl_->validate(batches, options);
}

void Trainer::set_max_grad_norm(std::optional<double> threshold) {
  impl_->stepper->set_clipping({.max_norm = threshold, .max_value = impl_->stepper->clipping().max_value});
}

void Trainer::set_max_grad_value(std::optional<double> threshold) {
  impl_->stepper->set_clipping({.max_norm = impl_->stepper->clipping().max_norm, .max_value = threshold});
}

void Trainer::save(const std::filesystem::path& path) const { internal::save_file(path, impl_->meetings, *impl_); }

void Trainer::load(const std::filesystem::path& path) { load(path, {}); }

LoadReport Trainer::load(const std::filesystem::path& path, const LoadOptions& options) {
  internal::naming_the_file("load", path, [&] { impl_->check_ready_for_a_load(); });
  return internal::load_file(path, impl_->meetings, *impl_, options);
}

// Other Trainers may draw random numbers before this one's next fit(), so that must not go back to the load.
internal::SharedMember Trainer::as_member() {
  internal::Run& run = *impl_;
  const auto part = std::make_shared<internal::PartFrom>([&run](const internal::StateWriter& out) { run.save(out); },
                                                         [&run](const internal::StateReader& in) {
                                                           return [&run, restore = run.check(in)] {
                                                             restore();
                                                             run.random.go_on_from_here();
                                                           };
                                                         });
  return std::make_shared<internal::Member>(
      internal::Member{.kind = "a Trainer", .part = part, .meetings = &run.meetings, .device = run.device});
}

Diagnoser Trainer::diagnoser() const {
  const double scale = impl_->overflowed_scale.value_or(impl_->scaler.get_scale());
  return {impl_->model, impl_->loss_function, {.precision = impl_->options.precision, .scale = scale}};
}

int64_t Trainer::applied_steps() const { return impl_->position.applied_steps; }
int64_t Trainer::epochs_done() const { return impl_->epoch.so_far.epoch; }
const GradScaler& Trainer::scaler() const { return impl_->scaler; }
const WeightAverage& Trainer::average() const { return impl_->averages.average(); }
NamedTensors Trainer::weights(Weights kind) const { return impl_->weights_of(kind); }
const std::optional<ValidationResult>& Trainer::best() const { return impl_->best.best(); }

}  // namespace ampguard
