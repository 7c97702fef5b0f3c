// The step of these SGD, Adam and AdamW is a transaction: it is applied whole, or skipped with nothing changed.
//
//   ampguard::AdamW optimizer(model->named_parameters(), {.lr = 1e-3, .weight_decay = 0.01, .max_grad_norm = 1.0});
//   optimizer.add_group(head->named_parameters(), {.weight_decay = 0});  // the rest is inherited
//
// The options mean what PyTorch's do, and LibTorch's schedulers work on them. Parameters are fp32, fp16 or bf16 and on
// one device. Narrow ones (fp16 and bf16) get fp32 master weights, and moments are always fp32. Weights that are
// changed from outside between steps, by loading or clamping, win over their masters. A narrow gradient becomes an fp32
// one when a second backward pass adds to it. A gradient that a step has used is spent, and counts as absent until it
// is written again.
//
// A group's options can be cast to those of torch::optim's class of the same name. The entries of state() hold nothing,
// but erasing one, or clearing all, starts those parameters' moments and step counts afresh.
//
// Once a Trainer has sharded an optimizer, master_weights(), ema_weights(), state_dict() and save() still give whole
// tensors, and every rank has to call them.
#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <optional>
#include <utility>

#include "ampguard/core/module_ref.h"
#include "ampguard/core/types.h"
#include "ampguard/optim/step_result.h"

namespace ampguard {

namespace internal {
class FusedOptimizer;
// Names each parameter after its group and its position in that group.
NamedTensors with_positional_names(const Tensors& parameters, size_t group);
}  // namespace internal

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  std::optional<double> max_grad_norm = std::nullopt;   // The norm is over all groups, after unscaling.
  std::optional<double> max_grad_value = std::nullopt;  // Each element is clamped after the norm is clipped.
};

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  std::optional<double> max_grad_norm = std::nullopt;
  std::optional<double> max_grad_value = std::nullopt;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  std::optional<double> max_grad_norm = std::nullopt;
  std::optional<double> max_grad_value = std::nullopt;
};

// A group sets the options in which it differs from its optimizer. An option that the optimizer lacks is refused.
struct GroupOptions {
  std::optional<double> lr = std::nullopt;
  std::optional<double> momentum = std::nullopt;
  std::optional<double> dampening = std::nullopt;
  std::optional<std::pair<double, double>> betas = std::nullopt;
  std::optional<double> eps = std::nullopt;
  std::optional<double> weight_decay = std::nullopt;
  std::optional<bool> nesterov = std::nullopt;
  std::optional<bool> amsgrad = std::nullopt;
  std::optional<bool> maximize = std::nullopt;
};

class Optimizer : public torch::optim::Optimizer {
 public:
  ~Optimizer() override;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  // State is keyed by name, so names must be new. `prefix` goes in front of them, as in "head.".
  void add_group(const NamedTensors& parameters, const GroupOptions& options = {}, const std::string& prefix = "");
  template <std::same_as<Tensors> Unnamed>
  void add_group(const Unnamed& parameters, const GroupOptions& options = {}) {
    add_group(internal::with_positional_names(parameters, param_groups().size()), options);
  }
  // This is LibTorch's form of add_group(), for parameters that have no names.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's method is not virtual.
  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  // Changes the options that are set and leaves the others.
  void set_group_options(size_t group, const GroupOptions& options);
  // A threshold holds from the next step on, and std::nullopt ends that kind of clipping.
  void set_max_grad_norm(std::optional<double> threshold);
  void set_max_grad_value(std::optional<double> threshold);

  // Non-finite gradients skip the step, and last_step() says whether they did. If a GradScaler made the gradients, the
  // step also moves its scale. The call throws StalledError if training has stalled.
  at::Tensor step(LossClosure closure = nullptr) override;
  StepResult last_step() const;

  // Returns fp32 copies of the weights, at the masters' precision.
  NamedTensors master_weights() const;
  // Returns the master weights of `model`, under the model's names and on the CPU.
  NamedTensors master_weights(ModuleRef model) const;
  // Sets the weights and the masters of the parameters that are named.
  void load_weights(const NamedTensors& weights);

  // After this call each applied step also moves an fp32 average towards the weights by 1 - decay, in the same pass.
  void enable_ema(double decay);
  NamedTensors ema_weights() const;
  NamedTensors ema_weights(ModuleRef model) const;

  // The state holds CPU copies of masters, moments, step counts, averages and options. A load checks all of it first.
  NamedTensors state_dict() const;
  void load_state_dict(const NamedTensors& state);
  // torch::save and torch::load reach the same state through these.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Optimizer(const NamedTensors& parameters, std::unique_ptr<torch::optim::OptimizerOptions> defaults,
            std::optional<double> max_grad_norm, std::optional<double> max_grad_value);

 private:
  friend class internal::FusedOptimizer;
  std::unique_ptr<internal::FusedOptimizer> fused_;
};

// Given parameters() in place of named_parameters(), these optimizers key their state by position.
class SGD : public Optimizer {
 public:
  explicit SGD(const NamedTensors& parameters, const SGDOptions& options = {});
  template <std::same_as<Tensors> Unnamed>
  explicit SGD(const Unnamed& parameters, const SGDOptions& options = {})
      : SGD(internal::with_positional_names(parameters, 0), options) {}
};

class Adam : public Optimizer {
 public:
  explicit Adam(const NamedTensors& parameters, const AdamOptions& options = {});
  template <std::same_as<Tensors> Unnamed>
  explicit Adam(const Unnamed& parameters, const AdamOptions& options = {})
      : Adam(internal::with_positional_names(parameters, 0), options) {}
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const NamedTensors& parameters, const AdamWOptions& options = {});
  template <std::same_as<Tensors> Unnamed>
  explicit AdamW(const Unnamed& parameters, const AdamWOptions& options = {})
      : AdamW(internal::with_positional_names(parameters, 0), options) {}
};

}  // namespace ampguard
