#include "ampguard/optim/internal/stock_optimizer.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include <sstream>

#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/base/internal/write_watch.h"
#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/optim/internal/fused_optimizer.h"

namespace ampguard::internal {
namespace {

// Its values as one dense block of a type that the measure kernel reads. Their order does not matter.
at::Tensor measurable(const at::Tensor& gradient) {
  at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  if (values.is_complex()) values = at::view_as_real(values.resolve_conj());
  values = values.to(at::kFloat);
  return values.is_non_overlapping_and_dense() ? values : values.contiguous();
}

at::Tensor tensor_of(const std::string& text) {
  return at::tensor(std::vector<uint8_t>(text.begin(), text.end()), at::kByte);
}

std::string text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

// Adagrad makes its state when it is built, and any other may have been stepped or loaded before it met a master.
std::vector<at::Tensor*> arrays_in(torch::optim::OptimizerParamState* state) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::AdagradParamState*>(state)) return {&its->sum()};
  if (auto* its = dynamic_cast<optim::SGDParamState*>(state)) return {&its->momentum_buffer()};
  if (auto* its = dynamic_cast<optim::AdamParamState*>(state))
    return {&its->exp_avg(), &its->exp_avg_sq(), &its->max_exp_avg_sq()};
  if (auto* its = dynamic_cast<optim::AdamWParamState*>(state))
    return {&its->exp_avg(), &its->exp_avg_sq(), &its->max_exp_avg_sq()};
  if (auto* its = dynamic_cast<optim::RMSpropParamState*>(state))
    return {&its->square_avg(), &its->momentum_buffer(), &its->grad_avg()};
  return {};
}

class StockOptimizer final : public Stepper {
 public:
  StockOptimizer(torch::optim::Optimizer& optimizer, StockSupplies& supplies)
      : Stepper(optimizer), supplies_(supplies) {
    TORCH_CHECK_VALUE(dynamic_cast<torch::optim::LBFGS*>(&optimizer) == nullptr,
                      "ampguard: LBFGS steps with a closure, which neither a GradScaler nor a Trainer takes");
  }

  bool is_fused() const override { return false; }

  Names names() override {
    std::vector<std::string> names;
    std::unordered_set<const void*> seen;
    for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
      const Tensors& parameters = optimizer().param_groups()[group].params();
      for (size_t index = 0; index < parameters.size(); ++index) {
        if (seen.insert(identity_of(parameters[index])).second) names.push_back(positional_name(group, index));
      }
    }
    return std::make_shared<const std::vector<std::string>>(std::move(names));
  }

  SharedVerdict step(const Scaling& scaling) override {
    const auto is_fp64 = [](const at::Tensor& parameter) { return parameter.scalar_type() == at::kDouble; };
    Scaling strict = scaling;
    strict.keeps_squares = dynamic_cast<torch::optim::SGD*>(&optimizer()) == nullptr &&
                           !std::ranges::all_of(parameters_of(optimizer()), is_fp64);
    SharedVerdict verdict = judge_gradients(*this, supplies_.inspection, strict);
    if (verdict->read().outcome == kernels::Outcome::kApplied) step_on_masters();
    return verdict;
  }

  NamedTensors averaged_parameters(const torch::nn::Module& model) override {
    NamedTensors weights;
    for (const auto& item : model.named_parameters()) {
      if (item->is_floating_point()) weights.insert(item.key(), item.value());
    }
    return weights;
  }
  NamedTensors own_weights(const torch::nn::Module& model) override { return averaged_parameters(model); }
  void load_own_weights(const torch::nn::Module& model, const NamedTensors& own) override {
    const NamedTensors weights = model.named_parameters();
    for (const auto& item : own) shards().load(weights[item.key()], *item);
  }

  NamedTensors state_dict(bool keep) override {
    if (!keep) return NamedTensors();
    torch::serialize::OutputArchive archive;
    optimizer().save(archive);
    std::ostringstream stream;
    archive.save_to(stream);
    std::vector<double> rates;
    for (const auto& group : optimizer().param_groups()) rates.push_back(group.options().get_lr());
    NamedTensors state = {{"stock/layout", tensor_of(layout())},
                          {"stock/archive", tensor_of(stream.str())},
                          {"stock/rates", at::tensor(rates, at::kDouble)}};
    for (int index = 0; const at::Tensor& parameter : parameters_of(optimizer())) {
      const std::string key = c10::str("stock/master/", index++);
      const auto master = supplies_.masters.find(identity_of(parameter));
      if (master != supplies_.masters.end()) state.insert(key, master->second.values);
    }
    return state;
  }

  void load_state_dict(const NamedTensors& state) override {
    const StateReader reader = StateReader(state, "the optimizer's saved state").in("stock");
    TORCH_CHECK_VALUE(reader.has("layout") && text_of(reader.any("layout")) == layout(),
                      "it was saved with another kind of optimizer, or with other parameter groups");
    auto& groups = optimizer().param_groups();
    const at::Tensor rates = reader.required("rates", {std::ssize(groups)}, at::kDouble);
    const Tensors parameters = parameters_of(optimizer());
    decltype(supplies_.masters) masters;
    for (int index = 0; const at::Tensor& parameter : parameters) {
      const at::Tensor master = reader.optional(c10::str("master/", index++), parameter.sizes(), at::kFloat);
      if (master.defined()) masters[identity_of(parameter)] = {.parameter = parameter, .values = master};
    }
    torch::serialize::InputArchive archive;
    std::istringstream stream(text_of(reader.any("archive")));
    archive.load_from(stream, parameters.front().device());
    reader.check_all_used();

    load_whole(archive);
    // Some releases of LibTorch do not load a group's options.
    for (int64_t index = 0; auto& group : groups) group.options().set_lr(rates[index++].item<double>());
    supplies_.masters = std::move(masters);
  }

  void describe(std::ostream& out) const override {
    for (int index = 0; const auto& group : optimizer().param_groups()) {
      out << "group " << index++ << " with lr = " << group.options().get_lr() << '\n';
    }
  }

 private:
  // LibTorch's own load checks neither the class nor the shapes.
  std::string layout() const {
    const torch::optim::Optimizer& stock = optimizer();
    std::string layout = c10::demangle(typeid(stock).name());
    for (const auto& group : stock.param_groups()) {
      layout += " |";
      for (const at::Tensor& parameter : group.params()) layout += c10::str(" ", parameter.sizes());
    }
    return layout;
  }

  void load_whole(torch::serialize::InputArchive& archive) {
    auto& groups = optimizer().param_groups();
    auto previous_state = std::exchange(optimizer().state(), {});
    std::vector<torch::optim::OptimizerParamGroup> previous_groups = groups;
    OnExit on_error([&] {
      optimizer().state() = std::move(previous_state);
      groups = std::move(previous_groups);
    });
    // LibTorch moves a tied parameter's state out of the archive once for each listing, and ends up with a null. So
    // the later listings go to stand-ins.
    std::unordered_set<const void*> seen;
    for (auto& group : groups) {
      for (at::Tensor& parameter : group.params()) {
        if (!seen.insert(identity_of(parameter)).second) parameter = parameter.detach();
      }
    }
    optimizer().load(archive);
    on_error.release();
    for (size_t group = 0; group < groups.size(); ++group) groups[group].params() = previous_groups[group].params();
    for (auto entry = optimizer().state().begin(); entry != optimizer().state().end();) {
      entry = seen.contains(entry->first) ? std::next(entry) : optimizer().state().erase(entry);
    }
  }

  // With the masters standing in for the parameters, so that the optimizer's state is fp32 too.
  void step_on_masters() {
    const at::NoGradGuard no_grad;
    std::vector<std::pair<at::Tensor, at::Tensor>> swapped;  // each parameter, and its narrow storage
    const OnExit swap_back([&] {
      for (const auto& [parameter, narrow] : swapped)
        parameter.set_data(narrow.copy_(narrowed(parameter, narrow.scalar_type())));
    });
    for (const at::Tensor& parameter : parameters_of(optimizer())) {
      if (!is_narrow(parameter.scalar_type()) || !parameter.grad().defined()) continue;
      StockSupplies::Master& master = supplies_.masters[identity_of(parameter)];
      const bool known = master.values.defined() && master.values.sizes() == parameter.sizes();
      master = {
          .parameter = parameter,
          .values = known ? reconciled(master.values.to(parameter.device()), parameter) : widened(parameter.detach())};
      swapped.emplace_back(parameter, unversioned(parameter));
      parameter.set_data(master.values);
      const auto state = optimizer().state().find(key_in_state(parameter));
      if (state == optimizer().state().end()) continue;
      for (at::Tensor* array : arrays_in(state->second.get())) {
        if (array->defined()) *array = widened(*array);
      }
    }
    WriteWatch::Memories written;
    OnExit on_error([&] { supplies_.step_was_torn = supplies_.step_was_torn || !written.empty(); });
    const WriteWatch watch(written);
    optimizer().step();
    on_error.release();
  }

  StockSupplies& supplies_;
};

}  // namespace

std::shared_ptr<Stepper> stepper_for(torch::optim::Optimizer& optimizer, StockSupplies& supplies) {
  auto* ours = dynamic_cast<Optimizer*>(&optimizer);
  if (ours == nullptr) return std::make_shared<StockOptimizer>(optimizer, supplies);
  return {std::shared_ptr<void>(), &FusedOptimizer::behind(*ours)};
}

SharedVerdict judge_gradients(Stepper& stepper, Transaction& transaction, const Scaling& scaling) {
  const at::NoGradGuard no_grad;
  const c10::Stream stream = current_stream(scaling.device);
  Tensors alive;
  transaction.names = stepper.names();
  transaction.tensors.clear();
  for (const at::Tensor& parameter : parameters_of(stepper.optimizer())) {
    kernels::TensorSlot& slot = transaction.tensors.emplace_back();
    if (!parameter.grad().defined()) continue;
    const at::Tensor& values = alive.emplace_back(measurable(parameter.grad()).to(scaling.device));
    keep_for_stream(values, stream);
    slot.gradient = values.const_data_ptr();
    slot.size = values.numel();
  }
  return transaction.run(scaling, std::nullopt);
}

}  // namespace ampguard::internal
