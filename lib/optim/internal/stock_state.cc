#include "ampguard/optim/internal/stock_state.h"

#include <torch/optim.h>

#include <span>
#include <sstream>

#include "ampguard/core/internal/deferred.h"

namespace ampguard::internal {
namespace {

using ParamState = torch::optim::OptimizerParamState;

// Null for an unknown class.
std::unique_ptr<ParamState> empty_state_of(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) return std::make_unique<optim::SGDParamState>();
  if (type == typeid(optim::Adam)) return std::make_unique<optim::AdamParamState>();
  if (type == typeid(optim::AdamW)) return std::make_unique<optim::AdamWParamState>();
  if (type == typeid(optim::Adagrad)) return std::make_unique<optim::AdagradParamState>();
  if (type == typeid(optim::RMSprop)) return std::make_unique<optim::RMSpropParamState>();
  return nullptr;
}

// Null for SGD, which counts none.
int64_t* steps_in(ParamState* state) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::AdamParamState*>(state)) return &its->step();
  if (auto* its = dynamic_cast<optim::AdamWParamState*>(state)) return &its->step();
  if (auto* its = dynamic_cast<optim::AdagradParamState*>(state)) return &its->step();
  auto* its = dynamic_cast<optim::RMSpropParamState*>(state);
  return its != nullptr ? &its->step() : nullptr;
}

// Calls `visit` with the name of each option but the rate, and a reference to it.
template <class Options, class Visit>
void visit_options_as(torch::optim::OptimizerOptions& given, const Visit& visit) {
  auto* options = dynamic_cast<Options*>(&given);
  if (options == nullptr) return;
  visit("weight_decay", options->weight_decay());
  if constexpr (requires { options->momentum(); }) visit("momentum", options->momentum());
  if constexpr (requires { options->dampening(); }) visit("dampening", options->dampening());
  if constexpr (requires { options->nesterov(); }) visit("nesterov", options->nesterov());
  if constexpr (requires { options->betas(); }) {
    visit("betas.first", std::get<0>(options->betas()));
    visit("betas.second", std::get<1>(options->betas()));
    visit("amsgrad", options->amsgrad());
  }
  if constexpr (requires { options->eps(); }) visit("eps", options->eps());
  if constexpr (requires { options->alpha(); }) visit("alpha", options->alpha());
  if constexpr (requires { options->centered(); }) visit("centered", options->centered());
  if constexpr (requires { options->lr_decay(); }) visit("lr_decay", options->lr_decay());
}

template <class Visit>
void visit_options(torch::optim::OptimizerOptions& options, const Visit& visit) {
  visit_options_as<torch::optim::SGDOptions>(options, visit);
  visit_options_as<torch::optim::AdamOptions>(options, visit);
  visit_options_as<torch::optim::AdamWOptions>(options, visit);
  visit_options_as<torch::optim::AdagradOptions>(options, visit);
  visit_options_as<torch::optim::RMSpropOptions>(options, visit);
}

struct SavedState {
  at::Tensor parameter;
  int64_t steps = 0;
  Tensors arrays = {};
};

void restore_state(torch::optim::Optimizer& optimizer, const SavedState& saved) {
  std::unique_ptr<ParamState>& state = optimizer.state()[key_in_state(saved.parameter)];
  if (!state) state = empty_state_of(optimizer);
  if (int64_t* steps = steps_in(state.get())) *steps = saved.steps;
  for (size_t index = 0; at::Tensor* array : arrays_in(state.get())) {
    const at::Tensor& values = saved.arrays.at(index++);
    if (!values.defined() || values.is_sparse()) {
      *array = values.defined() ? values.to(saved.parameter.device()) : values;
      continue;
    }
    const bool fits = array->defined() && !array->is_sparse() && array->is_non_overlapping_and_dense() &&
                      array->device() == saved.parameter.device() && array->dtype() == values.dtype() &&
                      array->sizes() == values.sizes();
    if (!fits) *array = at::empty_like(saved.parameter.detach(), values.scalar_type());
    copy_values(array->detach(), values);
  }
}

}  // namespace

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

NamedNumbers numbers_in(torch::optim::OptimizerOptions& options) {
  NamedNumbers numbers;
  // A program's own class of options need not have a rate.
  if (error_of([&] { numbers.emplace_back("lr", options.get_lr()); })) return numbers;
  visit_options(options, [&](const char* name, double value) { numbers.emplace_back(name, value); });
  return numbers;
}

void set_numbers_in(torch::optim::OptimizerOptions& options, const NamedNumbers& numbers) {
  options.set_lr(numbers.at(0).second);
  size_t index = 0;
  visit_options(options, [&]<class Value>(const char* /*name*/, Value& value) {
    value = static_cast<Value>(numbers.at(++index).second);
  });
}

void complete_known_state(torch::optim::Optimizer& optimizer) {
  for (auto& group : optimizer.param_groups()) {
    std::map<std::string, bool> is_on;
    visit_options(group.options(), [&](const char* name, double value) { is_on[name] = value != 0; });
    // These are the second and third of arrays_in() for RMSprop, and the third is Adam's largest second moment.
    const std::array is_needed = {false, is_on["momentum"], is_on["centered"] || is_on["amsgrad"]};
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer.state().find(key_in_state(parameter));
      const std::vector<at::Tensor*> arrays =
          arrays_in(state != optimizer.state().end() ? state->second.get() : nullptr);
      for (size_t index = 1; index < arrays.size(); ++index) {
        if (is_needed.at(index) && !arrays[index]->defined()) *arrays[index] = at::zeros_like(*arrays[0]);
      }
    }
  }
}

bool has_known_state(const torch::optim::Optimizer& optimizer) { return empty_state_of(optimizer) != nullptr; }

void save_known_state(torch::optim::Optimizer& optimizer, const StateWriter& out) {
  for (size_t index = 0; const auto& group : optimizer.param_groups()) {
    out.in("options").add_text(std::to_string(index++),
                               archive_of([&](auto& archive) { group.options().serialize(archive); }));
  }
  for (size_t index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
    const StateWriter one = out.in(key_of("state/", index++));
    const auto found = optimizer.state().find(key_in_state(parameter));
    if (found == optimizer.state().end()) continue;
    int64_t none = 0;
    int64_t* steps = steps_in(found->second.get());
    one.add(Counts{{"steps", steps != nullptr ? steps : &none}});
    Tensors arrays;
    for (const at::Tensor* array : arrays_in(found->second.get())) arrays.push_back(*array);
    one.add(arrays);
  }
}

Part::Restore check_known_state(torch::optim::Optimizer& optimizer, const StateReader& in,
                                const std::vector<double>& rates, size_t as_they_are) {
  TORCH_CHECK_VALUE(has_known_state(optimizer), "it was saved with another kind of optimizer");
  std::vector<std::shared_ptr<torch::optim::OptimizerOptions>> options;
  std::unordered_set<const void*> in_saved_groups;
  for (const auto& group : std::span(optimizer.param_groups()).first(rates.size())) {
    const size_t index = options.size();
    options.emplace_back(group.options().clone())
        ->serialize(*archive_in(in.in("options").text(std::to_string(index)), at::kCPU));
    for (const at::Tensor& parameter : group.params()) in_saved_groups.insert(identity_of(parameter));
  }
  const size_t arrays_each = arrays_in(empty_state_of(optimizer).get()).size();
  std::vector<SavedState> states;
  for (size_t index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
    const StateReader one = in.in(key_of("state/", index++));
    if (!one.has("steps")) continue;
    SavedState& saved = states.emplace_back(SavedState{.parameter = parameter});
    one.read({{"steps", &saved.steps}});
    while (saved.arrays.size() < arrays_each) {
      const std::string key = std::to_string(saved.arrays.size());
      saved.arrays.push_back(one.has(key)
                                 ? one.deferred_tensor(key, parameter.sizes(), one.deferred_tensor(key).scalar_type())
                                 : at::Tensor());
    }
  }
  return [&optimizer, options, states, in_saved_groups, as_they_are] {
    // Adagrad cannot step a parameter of a newer group without the state that it was built with.
    const bool keeps_newer = typeid(optimizer) == typeid(torch::optim::Adagrad);
    std::unordered_set<const void*> overwritten;
    for (const SavedState& saved : states) overwritten.insert(identity_of(saved.parameter));
    for (auto entry = optimizer.state().begin(); entry != optimizer.state().end();) {
      const bool stays = overwritten.contains(entry->first) || (keeps_newer && !in_saved_groups.contains(entry->first));
      entry = stays ? std::next(entry) : optimizer.state().erase(entry);
    }
    for (const SavedState& saved : states) restore_state(optimizer, saved);
    for (size_t group = as_they_are; group < options.size(); ++group)
      optimizer.param_groups()[group].set_options(options[group]->clone());
  };
}

std::string archive_of(const std::function<void(torch::serialize::OutputArchive&)>& write) {
  torch::serialize::OutputArchive archive;
  write(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  return stream.str();
}

std::shared_ptr<torch::serialize::InputArchive> archive_in(const std::string& bytes, at::Device device) {
  auto archive = std::make_shared<torch::serialize::InputArchive>();
  std::istringstream stream(bytes);
  archive->load_from(stream, device);
  return archive;
}

}  // namespace ampguard::internal
