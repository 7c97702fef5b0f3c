#include "ampguard/train/internal/setup.h"

#include <torch/optim/schedulers/lr_scheduler.h>

#include <iomanip>
#include <sstream>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/optim/internal/stock_optimizer.h"
#include "ampguard/ranks/sync_batch_norm.h"
#include "ampguard/train/internal/heap.h"

namespace ampguard::internal {
namespace {

TrainerOptions checked(const TrainerOptions& options) {
  AMPGUARD_CHECK_OPTION(options.precision == at::kFloat || is_narrow(options.precision), "precision", options.precision,
                        "Half, BFloat16 or Float");
  check_at_least("accumulate", options.accumulate, 1);
  check_at_least("max_non_finite_losses", options.max_non_finite_losses, 1);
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

// A scheduler does not say whose it is, but it sees a change of that one's rate.
bool schedules(const torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer) {
  const std::vector<double> before = rates_seen_by(scheduler);
  torch::optim::OptimizerOptions& first = optimizer.param_groups().front().options();
  const OnExit put_back([&first, rate = first.get_lr()] { first.set_lr(rate); });
  first.set_lr((2 * first.get_lr()) + 1);
  return rates_seen_by(scheduler) != before;
}

}  // namespace

Setup::Setup(torch::nn::Module& trained, torch::optim::Optimizer& stepped, LossFunction loss,
             const TrainerOptions& given)
    : model(trained),
      optimizer(stepped),
      loss_function(std::move(loss)),
      options(checked(given)),
      device(device_of(stepped)),
      loss_scale(std::make_shared<LossScale>(device, scaler_options(trained, given))),
      stepper(stepper_for(stepped)),
      buffer_rules(trained, given.buffers),
      meetings(given.ranks ? given.ranks->meetings() : alone) {
  TORCH_CHECK_VALUE(loss_function, "ampguard: the Trainer's loss function is empty");
  stepper->step_was_torn() = false;
  if (device.is_cpu()) keep_heap_between_steps();
  if (!model.parameters().empty() && parameters_outside(model, optimizer).size() == parameters_of(optimizer).size()) {
    TORCH_WARN("ampguard: none of the optimizer's parameters is the model's; was it built for another model?");
  }
  for (const torch::optim::LRScheduler* each :
       {options.scheduler, static_cast<torch::optim::LRScheduler*>(options.plateau)}) {
    TORCH_CHECK_VALUE(
        each == nullptr || schedules(*each, optimizer),
        "ampguard: the scheduler was built for another optimizer, so it would not change this one's rates");
  }
  TORCH_CHECK_VALUE(options.plateau == nullptr || dynamic_cast<ReduceOnPlateau*>(options.scheduler) == nullptr,
                    "ampguard: a Trainer takes one ReduceOnPlateau, but has one as `plateau` and one as `scheduler`");
  for (int64_t number = 0; torch::nn::Module* module : all_modules(model)) {
    auto* norm = module->as<SyncBatchNorm>();
    if (norm == nullptr) continue;
    TORCH_CHECK_VALUE(norm->ranks() == options.ranks, "ampguard: a SyncBatchNorm needs the same ranks as its Trainer");
    norm->set_number(number++);
    shares_statistics = true;
  }
  const Clipping clipping = stepper->clipping();
  stepper->set_clipping({.max_norm = options.max_grad_norm ? options.max_grad_norm : clipping.max_norm,
                         .max_value = options.max_grad_value ? options.max_grad_value : clipping.max_value});
}

StepResult Setup::step(double count, const at::Tensor& only_if_finite) {
  Scaling scaling = loss_scale->scaling();
  scaling.already_unscaled = options.callbacks.before_step != nullptr;
  scaling.divisor = scaling.already_unscaled ? 1 : count;
  scaling.only_if_finite = only_if_finite;
  const SharedVerdict verdict = stepper->step(scaling);
  loss_scale->note(verdict);
  return StepResult(verdict);
}

void Setup::show_gradients(const Tensors& holders, double count, const at::Tensor& only_if_finite) {
  if (!options.callbacks.before_step) return;
  const at::NoGradGuard no_grad;
  const double factor = 1 / (scaler.get_scale() * count);
  const auto in_model = names_in(model);
  const Tensors parameters = parameters_of(optimizer);
  const Names in_optimizer = stepper->names();
  NamedTensors gradients;
  Bulk unscaling(factor);
  for (size_t index = 0; index < holders.size(); ++index) {
    at::Tensor& gradient = holders[index].mutable_grad();
    if (!gradient.defined()) continue;
    gradient = unscaling.product(gradient.is_sparse() ? widened(gradient).coalesce() : gradient);
    const auto name = in_model.find(identity_of(parameters[index]));
    std::string key = name != in_model.end() ? name->second : in_optimizer->at(index);
    while (gradients.contains(key)) key += '\'';
    gradients.insert(key, gradient);
  }
  unscaling.launch();
  const Scaling as_they_are{.device = device,
                            .scale = std::make_shared<const VerdictCell>(device, kernels::Verdict{}),
                            .only_if_finite = only_if_finite};
  const bool are_finite =
      judge_gradients(holders, in_optimizer, inspection, as_they_are)->read().outcome == kernels::Outcome::kApplied;
  if (meetings.on_any_rank(Call::kStep, !are_finite)) return;
  const OnExit guard = inside("before_step");
  meetings.together(Call::kCallback, [&] { options.callbacks.before_step(gradients); });
}

std::vector<double> Setup::rates() const {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  return rates;
}

NamedTensors Setup::local_buffers() const {
  NamedTensors local;
  for (const RuledBuffer& buffer : buffer_rules.buffers()) {
    if (buffer.rule == BufferRule::kLocal) local.insert(buffer.name, buffer.tensor);
  }
  return local;
}

std::vector<Setup::Binding> Setup::binding_options() const {
  constexpr auto kPrecision = &LoadOptions::other_precision;
  constexpr auto kRates = &LoadOptions::other_rates;
  const GradScalerOptions& scaling = scaler.options();
  const SwaOptions swa = options.swa.value_or(SwaOptions{.start_epoch = -1});
  const auto flag = [](bool set) { return set ? 1.0 : 0.0; };
  return {Binding("precision (fp16)", flag(options.precision == at::kHalf), kPrecision),
          Binding("precision (bf16)", flag(options.precision == at::kBFloat16), kPrecision),
          Binding("accumulate", options.accumulate, &LoadOptions::other_accumulation),
          Binding("retry_overflow", flag(options.retry_overflow)),
          Binding("scheduler", flag(options.scheduler != nullptr), kRates),
          Binding("schedule_by", flag(options.schedule_by == ScheduleBy::kEpoch)),
          Binding("swa.start_epoch", swa.start_epoch),
          Binding("swa.lr", swa.lr.value_or(-1), kRates),
          Binding("swa.anneal_epochs", swa.anneal_epochs, kRates),
          Binding("swa.annealing", flag(swa.annealing == Annealing::kLinear), kRates),
          Binding("scaler.enabled", flag(scaling.enabled), kPrecision),
          Binding("scaler.dynamic", flag(scaling.dynamic), kPrecision),
          Binding("scaler.growth_factor", scaling.growth_factor, kPrecision),
          Binding("scaler.backoff_factor", scaling.backoff_factor, kPrecision),
          Binding("scaler.growth_interval", scaling.growth_interval, kPrecision),
          Binding("scaler.hysteresis", scaling.hysteresis, kPrecision),
          Binding("scaler.min_scale", scaling.min_scale, kPrecision),
          Binding("scaler.max_scale", scaling.max_scale, kPrecision),
          Binding("give_back_random_numbers", flag(options.give_back_random_numbers))};
}

std::string Setup::description() const {
  std::ostringstream out;
  out << std::setprecision(kDigitsCompared);
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : model.named_parameters()) {
    names.emplace(identity_of(*item), item.key());
    out << "parameter '" << item.key() << "', " << item->scalar_type() << item->sizes()
        << (item->requires_grad() ? "\n" : ", frozen\n");
  }
  for (const auto& item : model.named_buffers()) {
    out << "buffer '" << item.key() << "', " << item->scalar_type() << item->sizes() << '\n';
  }
  out << "the optimizer " << c10::demangle(typeid(optimizer).name()) << '\n';
  stepper->describe(out);
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
      out << "group " << group << " with '" << names[identity_of(parameter)] << "', " << parameter.scalar_type()
          << parameter.sizes() << '\n';
    }
  }
  for (const auto& [name, rule] : options.buffers)
    out << "rule " << static_cast<int>(rule) << " for buffer '" << name << "'\n";
  std::vector<std::pair<std::string, double>> settings;
  for (const Binding& option : binding_options()) settings.emplace_back(option.name, option.value);
  settings.insert(settings.end(), {{"scaler.init_scale", scaler.options().init_scale},
                                   {"scaler.max_overflows_at_floor", scaler.options().max_overflows_at_floor},
                                   {"on_bad_batch (stop)", options.on_bad_batch == BadBatchPolicy::kStop},
                                   {"max_non_finite_losses", options.max_non_finite_losses},
                                   {"a SyncBatchNorm", shares_statistics},
                                   {"before_step", options.callbacks.before_step != nullptr},
                                   {"sharded", options.sharded},
                                   {"bucket_bytes", options.bucket_bytes}});
  for (const auto& [name, value] : settings) out << name << " = " << value << '\n';
  const auto submodules = model.named_modules("", /*include_self=*/false);
  for (const torch::nn::Module* wrapped : options.wrapped) {
    const auto found = std::ranges::find_if(submodules, [&](const auto& item) { return item->get() == wrapped; });
    out << "the wrapped module '" << (found != submodules.end() ? found->key() : "") << "'\n";
  }
  return out.str();
}

}  // namespace ampguard::internal
