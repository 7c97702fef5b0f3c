#include "ampguard/train/internal/fixed_options.h"

#include <iomanip>
#include <sstream>
#include "ampguard/train/internal/rank_consistency.h"

namespace ampguard::internal {
namespace {

// An option that is unset has the value -1.
struct Binding {
  Binding(const char* its_name, double now, bool LoadOptions::* option = nullptr)
      : name(its_name), value(now), loosened_by(option) {}
  std::string name;
  double value;
  bool LoadOptions::* loosened_by;
};

std::vector<Binding> binding_options(const TrainerContext& context) {
  const TrainerOptions& options = context.options;
  constexpr auto kPrecision = &LoadOptions::other_precision;
  constexpr auto kRates = &LoadOptions::other_rates;
  const GradScalerOptions& scaling = context.scaler.options();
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

}  // namespace

void FixedOptions::save(const StateWriter& out) {
  for (const Binding& option : binding_options(context_)) out.add(option.name, option.value);
}

Part::Restore FixedOptions::check(const StateReader& in) {
  for (const auto& [name, value, loosened_by] : binding_options(context_)) {
    if (in.number(name) == value) continue;
    const std::string how =
        c10::str("it was saved with the option ", name, " at ", in.number(name), ", and this Trainer has ", value);
    TORCH_CHECK_VALUE(loosened_by != nullptr, how);
    in.accept_difference(loosened_by, how, "the latter holds");
  }
  in.context().incomplete_flags.insert(in.context().incomplete_flags.end(),
                                       {&context_.load_was_torn, &context_.adapter->step_failed_midway()});
  return [] {};
}

std::string describe_run(const TrainerContext& context) {
  const auto& [model, optimizer, options] = std::tie(context.model, context.optimizer, context.options);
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
  out << describe_optimizer(*context.adapter);
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
      out << "group " << group << " with '" << names[identity_of(parameter)] << "', " << parameter.scalar_type()
          << parameter.sizes() << '\n';
    }
  }
  for (const auto& [name, rule] : options.buffers)
    out << "rule " << static_cast<int>(rule) << " for buffer '" << name << "'\n";
  std::vector<std::pair<std::string, double>> settings;
  for (const Binding& option : binding_options(context)) settings.emplace_back(option.name, option.value);
  settings.insert(settings.end(), {{"scaler.init_scale", context.scaler.options().init_scale},
                                   {"scaler.max_overflows_at_floor", context.scaler.options().max_overflows_at_floor},
                                   {"on_bad_batch (stop)", options.on_bad_batch == BadBatchPolicy::kStop},
                                   {"max_non_finite_losses", options.max_non_finite_losses},
                                   {"a SyncBatchNorm", context.shares_statistics},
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
