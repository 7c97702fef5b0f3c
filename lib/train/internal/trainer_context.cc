#include "ampguard/train/internal/trainer_context.h"

#include <torch/optim/schedulers/lr_scheduler.h>

#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/nn/sync_batch_norm.h"

namespace ampguard::internal {
namespace {

TrainerOptions checked(const TrainerOptions& options) {
  AMPGUARD_CHECK_OPTION(options.precision == at::kFloat || is_narrow(options.precision), "precision", options.precision,
                        "Half, BFloat16 or Float");
  check_at_least("accumulate", options.accumulate, 1);
  check_at_least("max_non_finite_losses", options.max_non_finite_losses, 1);
  if (options.skip_spikes) {
    constexpr int64_t kLongestHistory = 4096;  // One thread of the decide kernel goes through the history.
    const int64_t history = options.skip_spikes->history;
    check_positive("skip_spikes.deviations", options.skip_spikes->deviations);
    AMPGUARD_CHECK_OPTION(history >= 2 && history <= kLongestHistory, "skip_spikes.history", history,
                          c10::str("from 2 to ", kLongestHistory));
  }
  if (options.swa) {
    check_at_least("swa.start_epoch", options.swa->start_epoch, 0);
    check_at_least("swa.anneal_epochs", options.swa->anneal_epochs, 0);
    check_non_negative("swa.lr", options.swa->lr.value_or(0));
  }
  return options;
}

at::Device device_of(const torch::optim::Optimizer& optimizer) {
  const Tensors parameters = parameters_of(optimizer);
  TORCH_CHECK_VALUE(!parameters.empty(), "ampguard: the Trainer's optimizer has no parameters");
  return parameters.front().device();
}

GradScalerOptions scaler_options(const torch::nn::Module& model, const TrainerOptions& options) {
  const auto is_fp16 = [](const at::Tensor& weight) { return weight.scalar_type() == at::kHalf; };
  return options.scaler.value_or(
      GradScalerOptions{.enabled = options.precision == at::kHalf || std::ranges::any_of(model.parameters(), is_fp16)});
}

// A SyncBatchNorm's buffers are taken from one rank, because each rank that runs the layer has the statistics of all. A
// mean would include a rank that has missed a batch.
BufferRules rules_for(const torch::nn::Module& model, const BufferRules& given) {
  BufferRules rules = given;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    if ((*item)->as<SyncBatchNorm>() == nullptr) continue;
    for (const std::string& buffer : (*item)->named_buffers().keys()) {
      const std::string name = item.key() + "." + buffer;
      if (std::ranges::none_of(given, [&](const auto& rule) { return name.ends_with(rule.first); }))
        rules[name] = BufferRule::kFirst;
    }
  }
  return rules;
}

// A scheduler does not expose its optimizer, so this changes a rate for a moment and looks whether the scheduler sees
// it.
bool is_scheduler_of(const torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer) {
  const std::vector<double> before = rates_seen_by(scheduler);
  torch::optim::OptimizerOptions& first = optimizer.param_groups().front().options();
  const ScopeGuard put_back([&first, rate = first.get_lr()] { first.set_lr(rate); });
  first.set_lr((2 * first.get_lr()) + 1);
  return rates_seen_by(scheduler) != before;
}

}  // namespace

TrainerContext::TrainerContext(torch::nn::Module& trained, torch::optim::Optimizer& stepped, LossFunction loss,
                               const TrainerOptions& given)
    : model(trained),
      optimizer(stepped),
      loss_function(std::move(loss)),
      options(checked(given)),
      device(device_of(stepped)),
      loss_scale(std::make_shared<LossScale>(device, scaler_options(trained, given))),
      adapter(steppable_adapter_of(stepped)),
      buffer_rules(trained, rules_for(trained, given.buffers)),
      control_plane(given.ranks ? given.ranks->control_plane() : alone) {
  TORCH_CHECK_VALUE(loss_function, "ampguard: the Trainer's loss function is empty");
  if (options.swa && options.swa->lr) adapter->check_takes_one_rate("swa.lr");
  adapter->step_failed_midway() = false;
  for (const torch::optim::LRScheduler* each :
       {options.scheduler, static_cast<torch::optim::LRScheduler*>(options.plateau)}) {
    TORCH_CHECK_VALUE(
        each == nullptr || is_scheduler_of(*each, optimizer),
        "ampguard: the scheduler was built for another optimizer, so it would not change this one's rates");
  }
  TORCH_CHECK_VALUE(options.plateau == nullptr || dynamic_cast<ReduceOnPlateau*>(options.scheduler) == nullptr,
                    "ampguard: a Trainer takes one ReduceOnPlateau, but has one as `plateau` and one as `scheduler`");
  for (const SyncBatchNormImpl* norm : number_sync_batch_norms(model)) {
    TORCH_CHECK_VALUE(norm->ranks() == options.ranks, "ampguard: a SyncBatchNorm needs the same ranks as its Trainer");
    has_sync_batch_norm = true;
  }
  if (!options.record_failures_to.empty()) {
    failure_folder = std::make_unique<FailureFolder>(options.record_failures_to, options.recording);
    if (control_plane.rank() == 0) failure_folder->warn_unless_writable(model);
  }
  const Clipping clipping = adapter->clipping();
  adapter->set_clipping({.max_norm = options.max_grad_norm ? options.max_grad_norm : clipping.max_norm,
                         .max_value = options.max_grad_value ? options.max_grad_value : clipping.max_value});
}

std::vector<double> TrainerContext::rates() const {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  return rates;
}

std::vector<SavedOption> TrainerContext::saved_options() const {
  constexpr auto kPrecision = &LoadOptions::other_precision;
  constexpr auto kRates = &LoadOptions::other_rates;
  const GradScalerOptions& scaling = scaler.options();
  const SwaOptions swa = options.swa.value_or(SwaOptions{.start_epoch = -1});
  const auto flag = [](bool set) { return set ? 1.0 : 0.0; };
  return {SavedOption("precision (fp16)", flag(options.precision == at::kHalf), kPrecision),
          SavedOption("precision (bf16)", flag(options.precision == at::kBFloat16), kPrecision),
          SavedOption("accumulate", options.accumulate, &LoadOptions::other_accumulation),
          SavedOption("retry_overflow", flag(options.retry_overflow)),
          SavedOption("scheduler", flag(options.scheduler != nullptr), kRates),
          SavedOption("schedule_by", flag(options.schedule_by == ScheduleBy::kEpoch)),
          SavedOption("swa.start_epoch", swa.start_epoch),
          SavedOption("swa.lr", swa.lr.value_or(-1), kRates),
          SavedOption("swa.anneal_epochs", swa.anneal_epochs, kRates),
          SavedOption("swa.annealing", flag(swa.annealing == Annealing::kLinear), kRates),
          SavedOption("scaler.enabled", flag(scaling.enabled), kPrecision),
          SavedOption("scaler.dynamic", flag(scaling.dynamic), kPrecision),
          SavedOption("scaler.growth_factor", scaling.growth_factor, kPrecision),
          SavedOption("scaler.backoff_factor", scaling.backoff_factor, kPrecision),
          SavedOption("scaler.growth_interval", scaling.growth_interval, kPrecision),
          SavedOption("scaler.hysteresis", scaling.hysteresis, kPrecision),
          SavedOption("scaler.min_scale", scaling.min_scale, kPrecision),
          SavedOption("scaler.max_scale", scaling.max_scale, kPrecision),
          SavedOption("give_back_random_numbers", flag(options.give_back_random_numbers))};
}

bool TrainerContext::is_wrapped(const at::Tensor& parameter) const {
  const std::shared_ptr<WrappedModules>& wrapped = adapter->sharding().wrapped;
  return wrapped && wrapped->owns(parameter);
}

ReduceOnPlateau* TrainerContext::plateau() const {
  return options.plateau != nullptr ? options.plateau : dynamic_cast<ReduceOnPlateau*>(options.scheduler);
}

void TrainerContext::check_ready_for(const char* call) const {
  refuse_capture(device, "a Trainer's work",
                 "The host decides whether each batch is used. Capture a loop of your own, with a GradScaler.");
  TORCH_CHECK(busy_with == nullptr, "ampguard: ", call, "() from ", busy_with, "; call it from on_batch instead");
  TORCH_CHECK(!adapter->step_failed_midway() && !load_failed_midway, "ampguard: ", call, "() after ",
              load_failed_midway ? "load()" : "the optimizer's step()",
              " failed halfway, so that some weights may have changed and others not. "
              "The Trainer goes no further until it has loaded a checkpoint.");
  check_not_swapped(model, call);
}

void TrainerContext::check_ready_for_a_load() const {
  TORCH_CHECK(busy_with == nullptr && !is_fitting,
              "training is under way; call stop(), or throw from the callback, to leave fit() first");
}

}  // namespace ampguard::internal
