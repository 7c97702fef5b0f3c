// The adapter of any torch::optim optimizer, which takes the parts of a step one at a time.
#pragma once

#include <torch/serialize/archive.h>

#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/internal/stock_masters.h"

namespace ampguard::internal {

class StockAdapter final : public OptimizerAdapter {
 public:
  using OptimizerAdapter::OptimizerAdapter;

  // The optimizer may have been moved, or given other parameters.
  void follow(torch::optim::Optimizer& moved);
  StockMasters& masters() { return masters_; }

  SharedNames names() override;
  bool is_fused() const override { return false; }
  SharedDecision step(const ScaleInputs& scaling) override;
  const SharedDecision& last_decision() const override { return inspection_.latest(); }
  void fill_listing() override;
  const Clipping& clipping() const override { return clipping_; }
  void set_clipping(const Clipping& clipping) override { clipping_ = clipping.checked(); }
  NamedTensors averaged_parameters(const torch::nn::Module& model) override;
  NamedTensors local_weights(const NamedTensors& parameters) override { return parameters; }
  void load_local_weights(const torch::nn::Module& model, const NamedTensors& own) override;
  NamedTensors local_ema() override { return check_has_ema(), NamedTensors(); }
  void check_has_ema() const override;
  NamedTensors borrowed_state() override;
  Part::Restore check_state(const StateReader& outer) override;
  void save_group(size_t group, const StateWriter& out) override;
  void add_saved_group(const Tensors& parameters, const StateReader& in) override;
  NamedNumbers options_of(std::optional<size_t> group) override;
  void set_options_of(std::optional<size_t> group, const NamedNumbers& options) override;

 private:
  std::string layout(size_t groups) const;
  void save_unknown_state(const StateWriter& out);
  void go_back_to(const NamedTensors& state);
  void load_whole(torch::serialize::InputArchive& archive, const std::vector<double>& rates, size_t as_they_are);
  void refuse_overlapping_masters(const Tensors& parameters);
  void step_on_masters();

  StockMasters masters_;
  Clipping clipping_;
  Transaction inspection_;
};

}  // namespace ampguard::internal
