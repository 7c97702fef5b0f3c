#include "ampguard/diagnose/internal/lent_state.h"

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>

#include <ranges>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/wording.h"
#include "ampguard/io/internal/safetensors_file.h"
#include "ampguard/io/internal/weight_matching.h"

namespace ampguard::internal {
namespace {

// A buffer may have grown during the run, so only its name is compared.
void refuse_another_model(const torch::nn::Module& model, const RecordingFile& file,
                          const std::vector<std::string>& changed) {
  std::vector<std::string> only_here;
  std::vector<std::string> only_recorded;
  std::vector<std::string> reshaped;
  const auto compare = [&](const NamedTensors& here, const NamedTensors& recorded, bool by_shape) {
    for (const auto& item : here) {
      const at::Tensor* theirs = recorded.find(item.key());
      if (is_under(item.key(), changed)) continue;
      if (theirs == nullptr) {
        only_here.push_back(item.key());
      } else if (by_shape && theirs->sizes() != item->sizes()) {
        reshaped.push_back(c10::str(item.key(), " is ", item->sizes(), " and was ", theirs->sizes()));
      }
    }
    for (const std::string& name : recorded.keys()) {
      if (!here.contains(name) && !is_under(name, changed)) only_recorded.push_back(name);
    }
  };
  compare(model.named_parameters(), file.parameters, /*by_shape=*/true);
  compare(model.named_buffers(), file.buffers, /*by_shape=*/false);
  const std::string differences = sentence_listing("Only this model has", only_here) +
                                  sentence_listing("Only the recording has", only_recorded) +
                                  sentence_listing("The shapes differ:", reshaped);
  TORCH_CHECK(
      differences.empty(), "it was recorded from another model.", differences,
      " If you have changed the model on purpose, name those tensors or their modules in the option `changed`.");
  for (const std::string& name : changed) {
    const auto is_named = [&](const auto& item) { return is_under(item.key(), {name}); };
    TORCH_CHECK(std::ranges::any_of(named_state(model), is_named) || std::ranges::any_of(file.parameters, is_named) ||
                    std::ranges::any_of(file.buffers, is_named),
                "the option `changed` has '", name, "', but neither the model nor the recording has such a tensor");
  }
}

}  // namespace

// A weight keeps its memory if it can, because cuDNN's layout and an optimizer depend on that.
void LentState::lend(const at::Tensor& tensor, const at::Tensor& values, bool takes_type) {
  const at::Tensor own = unversioned(tensor);
  if (takes_type && tensor.is_floating_point() && values.is_floating_point() &&
      values.scalar_type() != tensor.scalar_type()) {
    undo_.emplace_back([tensor, own] { tensor.set_data(own); });
    tensor.set_data(own.to(values.scalar_type()));
  } else if (tensor.requires_grad() || tensor.sizes() == values.sizes()) {
    undo_.emplace_back([own, before = own.clone()] { overwrite_buffer(own, before); });
  }
  if (tensor.sizes() == values.sizes())
    overwrite_buffer(unversioned(tensor), fit_for(tensor, values).to(tensor.device()));
}

LentState::LentState(torch::nn::Module& model, const RecordingFile& file, const std::vector<std::string>& changed)
    : put_modes_back_(keep_modes(model)), put_back_([this] {
        const at::NoGradGuard no_grad;
        for (const auto& undo : undo_ | std::views::reverse) undo();
      }) {
  naming_the_file("replay", file.path, [&] { refuse_another_model(model, file, changed); });
  const at::NoGradGuard no_grad;
  // A model that is wholly in fp32 has not been cast as the run's was. Any other has the types that the program wants.
  const bool takes_types =
      std::ranges::all_of(model.parameters(), [](const at::Tensor& each) { return !is_narrow(each.scalar_type()); });
  std::unordered_set<const void*> seen;
  for (const auto& item : named_state(model)) {
    if (is_under(item.key(), changed) || !seen.insert(identity_of(*item)).second) continue;
    const at::Tensor* parameter = file.parameters.find(item.key());
    lend(*item, parameter != nullptr ? *parameter : file.buffers[item.key()], takes_types);
    if (parameter == nullptr || !can_have_gradient(*item)) continue;
    undo_.emplace_back([tensor = *item, did = item->requires_grad()] { tensor.requires_grad_(did); });
    item->requires_grad_(!file.frozen.contains(item.key()));
  }

  std::vector<bool> modes = {!file.in_eval_mode.contains("")};
  for (const auto& item : model.named_modules("", /*include_self=*/false))
    modes.push_back(is_under(item.key(), changed) ? (*item)->is_training() : !file.in_eval_mode.contains(item.key()));
  set_modes(model, modes);

  // The number of threads decides the order of LibTorch's sums on the CPU.
  if (const int threads = at::get_num_threads(); !file.window.was_on_gpu && threads != file.threads) {
    undo_.emplace_back([threads] { at::set_num_threads(threads); });
    at::set_num_threads(static_cast<int>(file.threads));
  }
}

}  // namespace ampguard::internal
