#include "ampguard/train/internal/setup.h"

#include <torch/optim/schedulers/lr_scheduler.h>

#include <iomanip>
#include <sstream>

#include "ampguard/base/internal/precision.h"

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
      scaler(device, scaler_options(trained, given)),
      stepper(stepper_for(stepped, ScalerAccess::supplies(scaler))),
      meetings(given.ranks ? given.ranks->meetings() : alone) {
  TORCH_CHECK_VALUE(loss_function, "ampguard: the Trainer's loss function is empty");
  ScalerAccess::trust_gradients(scaler);
  if (!model.parameters().empty() && parameters_outside(model, optimizer).size() == parameters_of(optimizer).size()) {
    TORCH_WARN("ampguard: none of the optimizer's parameters is the model's; was it built for another model?");
  }
  if (options.scheduler != nullptr && !schedules(*options.scheduler, optimizer)) {
    TORCH_WARN("ampguard: the scheduler was built for another optimizer, so it does not change this one's rates");
  }
}

std::vector<std::pair<std::string, double>> Setup::binding_options() const {
  const GradScalerOptions& scaling = scaler.options();
  const SwaOptions swa = options.swa.value_or(SwaOptions{.start_epoch = -1});
  return {{"precision (fp16)", options.precision == at::kHalf},
          {"precision (bf16)", options.precision == at::kBFloat16},
          {"accumulate", options.accumulate},
          {"retry_overflow", options.retry_overflow},
          {"scheduler", options.scheduler != nullptr},
          {"schedule_by", options.schedule_by == ScheduleBy::kEpoch},
          {"swa.start_epoch", swa.start_epoch},
          {"swa.lr", swa.lr.value_or(-1)},
          {"swa.anneal_epochs", swa.anneal_epochs},
          {"swa.annealing", swa.annealing == Annealing::kLinear},
          {"scaler.enabled", scaling.enabled},
          {"scaler.dynamic", scaling.dynamic},
          {"scaler.growth_factor", scaling.growth_factor},
          {"scaler.backoff_factor", scaling.backoff_factor},
          {"scaler.growth_interval", scaling.growth_interval},
          {"scaler.hysteresis", scaling.hysteresis},
          {"scaler.min_scale", scaling.min_scale},
          {"scaler.max_scale", scaling.max_scale},
          {"give_back_random_numbers", options.give_back_random_numbers}};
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
  auto settings = binding_options();
  settings.insert(settings.end(), {{"scaler.init_scale", scaler.options().init_scale},
                                   {"scaler.max_overflows_at_floor", scaler.options().max_overflows_at_floor},
                                   {"on_bad_batch (stop)", options.on_bad_batch == BadBatchPolicy::kStop},
                                   {"max_non_finite_losses", options.max_non_finite_losses},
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
