// StockAdapter is the adapter of a torch::optim optimizer. It unscales, checks and clips the gradients one after
// another, and then calls the optimizer's own step().
#pragma once

#include <torch/serialize/archive.h>

#include <unordered_map>

#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

class StockAdapter : public OptimizerAdapter {
 public:
  using OptimizerAdapter::OptimizerAdapter;

  // Catches up with an optimizer that may have been moved, or given other parameters.
  virtual void follow(torch::optim::Optimizer& moved);
  // This is the part of step() that writes. The gradients have been unscaled, checked and clipped.
  virtual void apply(const ScaleInputs& inputs);

  SharedNames names() override;
  bool is_fused() const override { return false; }
  bool may_have_begun() const override;
  SharedDecision step(const ScaleInputs& inputs) override;
  const SharedDecision& last_decision() const override { return gradient_check_.latest(); }
  void fill_step_lists() override;
  const Clipping& clipping() const override { return clipping_; }
  void set_clipping(const Clipping& clipping) override { clipping_ = clipping.checked(); }
  NamedTensors averaged_parameters(const torch::nn::Module& model) override;
  NamedTensors local_weights(const NamedTensors& parameters) override { return parameters; }
  void load_local_weights(const torch::nn::Module& model, const NamedTensors& local) override;
  NamedTensors local_ema() override {
    check_has_ema();
    return NamedTensors();
  }
  void check_has_ema() const override;
  NamedTensors borrowed_state() override;
  Part::Restore check_state(const StateReader& outer) override;
  void save_group(size_t group, const StateWriter& out) override;
  void add_saved_group(const Tensors& parameters, const StateReader& in) override;
  NamedNumbers options_of(std::optional<size_t> group) override;
  void set_options_of(std::optional<size_t> group, const at::Tensor& values) override;

 private:
  // A narrow parameter is stepped through an fp32 master. On the narrow values themselves, LibTorch's Adam gives NaN in
  // fp16 and loses its updates in bf16.
  struct Master {
    at::Tensor values;
    std::shared_ptr<void> hooks;  // A load or a cast of the parameter reaches the master through these.
  };

  // Gives the parameter an entry in masters_ unless it has one, and returns that entry.
  Master& track_master(const at::Tensor& parameter);
  // The result is undefined if the parameter has no master.
  at::Tensor master_of(const at::Tensor& parameter) const;
  void refuse_overlapping_masters(const Tensors& parameters);
  void step_on_masters();
  // Gives each parameter's state the arrays that its group's options have come to need since that state was made.
  void complete_state();

  // stock_state_dict.cc defines the functions below, which save and load.
  std::string layout(size_t groups) const;
  void save_unknown_state(const StateWriter& out);
  Part::Restore check_masters(const Tensors& parameters, const StateReader& in);
  void load_archive(torch::serialize::InputArchive& archive, const std::vector<double>& rates, size_t kept_groups);
  void roll_back_to(const NamedTensors& state);

  std::unordered_map<const void*, Master> masters_;
  Clipping clipping_;
  Transaction gradient_check_;
};

// Takes the adapter away from a torch::optim optimizer, so that it lives only as long as the caller keeps it.
std::shared_ptr<StockAdapter> take_adapter_of(torch::optim::Optimizer& optimizer);

// Returns the tensors in one parameter's state, in an order that is part of the saved format. The result is empty for a
// class of state that is not LibTorch's.
std::vector<at::Tensor*> arrays_in(torch::optim::OptimizerParamState* state);

}  // namespace ampguard::internal
