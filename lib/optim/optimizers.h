// The step of these optimizers is a transaction: it is applied whole, or skipped with nothing changed.
//
//   ampguard::AdamW optimizer(model->named_parameters(), {.lr = 1e-3, .weight_decay = 0.01, .max_grad_norm = 1.0});
//   optimizer.add_group(head->named_parameters(), {.weight_decay = 0});  // the rest is inherited
//
// The options mean what PyTorch's do, and LibTorch's schedulers work on them. Parameters are fp32, fp16 or bf16 and on
// one device. Narrow ones (fp16 and bf16) get fp32 master weights, and moments are fp32 unless `compact` is set.
// Weights that are changed from outside between steps, by loading or clamping, win over their masters. A narrow
// gradient becomes an fp32 one when a second backward pass adds to it. A gradient that a step has used is spent, and
// counts as absent until it is written again.
//
// With `compact`, a bf16 weight's master is the weight and 16 more bits, and its moments are bf16 and rounded
// stochastically. An fp32 parameter keeps fp32 state. docs/library/optimizers.md has the details.
//
// A group's options can be cast to those of torch::optim's class of the same name, and Muon's to SGD's. The entries of
// state() hold nothing, but erasing one, or clearing all, starts those parameters' moments and step counts afresh.
//
// Once a Trainer has sharded an optimizer, master_weights(), ema_weights(), state_dict() and save() still give whole
// tensors, and every rank has to call them.
#pragma once

#include <torch/optim/optimizer.h>

#include <array>
#include <concepts>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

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
  bool compact = false;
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
  bool compact = false;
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
  bool compact = false;
};

// Muon multiplies the rate of a matrix by a factor that depends on its shape. The values are part of the saved format.
enum class AdjustLr {
  kOriginal,           // The factor is sqrt(max(1, rows / columns)).
  kMatchRmsAdamW,      // The factor is 0.2 * sqrt(max(rows, columns)), so that AdamW's rate and decay carry over.
  kSpectralUnclamped,  // The factor is sqrt(rows / columns).
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};  // "ns" stands for the Newton-Schulz iteration.
  double eps = 1e-7;
  int64_t ns_steps = 5;
  AdjustLr adjust_lr_fn = AdjustLr::kOriginal;
  std::optional<double> max_grad_norm = std::nullopt;  // Clipping acts on the gradients, before the momentum.
  std::optional<double> max_grad_value = std::nullopt;
  bool compact = false;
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
  std::optional<std::array<double, 3>> ns_coefficients = std::nullopt;
  std::optional<int64_t> ns_steps = std::nullopt;
  std::optional<AdjustLr> adjust_lr_fn = std::nullopt;
  std::optional<bool> compact = std::nullopt;
};

// An optimizer can be built from a list of these, such as group_parameters() gives.
struct ParameterGroup {
  NamedTensors parameters;
  GroupOptions options = {};
  double lr_factor = 1;  // The group's rate is this times its own `lr`, or else the optimizer's.
};
using ParameterGroups = std::vector<ParameterGroup>;

// In place of named_parameters(), an optimizer takes ParameterGroups, or parameters(), whose state it keys by position.
class Parameters {
 public:
  // NOLINTBEGIN(google-explicit-constructor): only ever an argument
  template <std::same_as<ParameterGroups> Groups>
  Parameters(Groups given) : groups(std::move(given)) {}
  template <std::same_as<Tensors> Unnamed>
  Parameters(const Unnamed& unnamed) : groups{{.parameters = internal::with_positional_names(unnamed, 0)}} {}
  // NOLINTEND(google-explicit-constructor)

  ParameterGroups groups;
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
  Optimizer(const ParameterGroups& groups, std::unique_ptr<torch::optim::OptimizerOptions> defaults,
            std::optional<double> max_grad_norm, std::optional<double> max_grad_value);
  // This form takes over the groups and the state of `members`, and leaves them with none.
  explicit Optimizer(const std::vector<Optimizer*>& members);

 private:
  friend class internal::FusedOptimizer;
  std::unique_ptr<internal::FusedOptimizer> fused_;
};

class SGD : public Optimizer {
 public:
  explicit SGD(const NamedTensors& parameters, const SGDOptions& options = {})
      : SGD(ParameterGroups{{.parameters = parameters}}, options) {}
  explicit SGD(const Parameters& parameters, const SGDOptions& options = {});
};

class Adam : public Optimizer {
 public:
  explicit Adam(const NamedTensors& parameters, const AdamOptions& options = {})
      : Adam(ParameterGroups{{.parameters = parameters}}, options) {}
  explicit Adam(const Parameters& parameters, const AdamOptions& options = {});
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const NamedTensors& parameters, const AdamWOptions& options = {})
      : AdamW(ParameterGroups{{.parameters = parameters}}, options) {}
  explicit AdamW(const Parameters& parameters, const AdamWOptions& options = {});
};

// Muon orthogonalizes the momentum of each matrix, as torch.optim.Muon does. A parameter has 2 axes, or 4 for a
// convolution, whose filters are the rows. combine() joins it with an optimizer for the other parameters.
class Muon : public Optimizer {
 public:
  explicit Muon(const NamedTensors& parameters, const MuonOptions& options = {})
      : Muon(ParameterGroups{{.parameters = parameters}}, options) {}
  explicit Muon(const Parameters& parameters, const MuonOptions& options = {});
};

}  // namespace ampguard
