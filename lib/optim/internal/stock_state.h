// The state of LibTorch's own optimizers as named tensors. Their save() holds all of it in memory several times over,
// and takes time that grows with the square of the number of parameters.
#pragma once

#include <torch/serialize/archive.h>

#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

// The tensors in one parameter's state, in an order that is part of the saved format. Empty for an unknown class.
std::vector<at::Tensor*> arrays_in(torch::optim::OptimizerParamState* state);

// Whether it is LibTorch's SGD, Adam, AdamW, Adagrad or RMSprop. A class derived from one may keep more.
bool has_known_state(const torch::optim::Optimizer& optimizer);
void save_known_state(torch::optim::Optimizer& optimizer, const StateWriter& out);
// There is a rate for each group that was saved. The first `as_they_are` keep their options.
Part::Restore check_known_state(torch::optim::Optimizer& optimizer, const StateReader& in,
                                const std::vector<double>& rates, size_t as_they_are);

// Gives each parameter's state the arrays that its group's options have come to need since it was made.
void complete_known_state(torch::optim::Optimizer& optimizer);

// The rate, and all other options of LibTorch's own classes.
NamedNumbers numbers_in(torch::optim::OptimizerOptions& options);
void set_numbers_in(torch::optim::OptimizerOptions& options, const NamedNumbers& numbers);

std::string archive_of(const std::function<void(torch::serialize::OutputArchive&)>& write);
std::shared_ptr<torch::serialize::InputArchive> archive_in(const std::string& bytes, at::Device device);

}  // namespace ampguard::internal
