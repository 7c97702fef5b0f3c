#include "ampguard/io/internal/parameter_registry.h"

#include <map>
#include <mutex>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

// Shared with its entries, which may belong to static objects.
struct ByParameter {
  std::mutex mutex;
  std::multimap<const void*, MasterHooks> entries;
};

const std::shared_ptr<ByParameter>& master_keepers() {
  static const auto directory = std::make_shared<ByParameter>();
  return directory;
}

const std::shared_ptr<ByParameter>& swapped_parameters() {
  static const auto directory = std::make_shared<ByParameter>();
  return directory;
}

// The entry holds a weak reference to the parameter, so that its address is not reused.
std::shared_ptr<void> enter(const std::shared_ptr<ByParameter>& directory, const at::Tensor& parameter,
                            MasterHooks keeper) {
  const std::scoped_lock lock(directory->mutex);
  const auto entry = directory->entries.emplace(identity_of(parameter), std::move(keeper));
  return {directory.get(), [directory, entry, weak = WeakTensor(parameter)](void* /*same*/) {
            const std::scoped_lock again(directory->mutex);
            directory->entries.erase(entry);
          }};
}

void refuse_if_swapped(const at::Tensor& parameter, const std::string& name, const char* call) {
  TORCH_CHECK(!swapped_parameters()->entries.contains(identity_of(parameter)), "ampguard: ", call,
              "() while a SwappedWeights has other values in '", name, "'; let that end first");
}

}  // namespace

std::shared_ptr<void> register_master_hooks(const at::Tensor& parameter, MasterHooks keeper) {
  return enter(master_keepers(), parameter, std::move(keeper));
}

void refresh_masters(const at::Tensor& parameter, const at::Tensor& values) {
  const std::scoped_lock lock(master_keepers()->mutex);
  const auto [first, end] = master_keepers()->entries.equal_range(identity_of(parameter));
  for (auto entry = first; entry != end; ++entry) entry->second.set(values);
}

at::Tensor values_for_a_cast(const at::Tensor& parameter) {
  const std::scoped_lock lock(master_keepers()->mutex);
  at::Tensor values = parameter.detach();
  const auto [first, end] = master_keepers()->entries.equal_range(identity_of(parameter));
  for (auto entry = first; entry != end; ++entry) {
    if (at::Tensor precise = entry->second.before_a_cast(); precise.defined()) values = std::move(precise);
  }
  return values;
}

std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter) {
  return enter(swapped_parameters(), parameter, {});
}

void check_not_swapped(const torch::nn::Module& model, const char* call) {
  const std::scoped_lock lock(swapped_parameters()->mutex);
  if (swapped_parameters()->entries.empty()) return;
  for (const auto& item : model.named_parameters()) refuse_if_swapped(*item, item.key(), call);
}

void check_not_swapped(const Tensors& parameters, const std::vector<std::string>& names, const char* call) {
  const std::scoped_lock lock(swapped_parameters()->mutex);
  if (swapped_parameters()->entries.empty()) return;
  for (size_t index = 0; index < parameters.size(); ++index) refuse_if_swapped(parameters[index], names[index], call);
}

}  // namespace ampguard::internal
