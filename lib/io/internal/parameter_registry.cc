#include "ampguard/io/internal/parameter_registry.h"

#include <map>
#include <mutex>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

// Each entry shares ownership of its registry, because an entry may belong to a static object.
struct ParameterRegistry {
  std::mutex mutex;
  std::multimap<const void*, MasterHooks> entries;
};

const std::shared_ptr<ParameterRegistry>& master_registry() {
  static const auto registry = std::make_shared<ParameterRegistry>();
  return registry;
}

const std::shared_ptr<ParameterRegistry>& swapped_registry() {
  static const auto registry = std::make_shared<ParameterRegistry>();
  return registry;
}

// The entry holds a weak reference to the parameter, so that its address is not reused.
std::shared_ptr<void> add_to_registry(const std::shared_ptr<ParameterRegistry>& registry, const at::Tensor& parameter,
                                      MasterHooks hooks) {
  const std::scoped_lock lock(registry->mutex);
  const auto entry = registry->entries.emplace(identity_of(parameter), std::move(hooks));
  return {registry.get(), [registry, entry, weak = WeakTensor(parameter)](void* /*same*/) {
            const std::scoped_lock again(registry->mutex);
            registry->entries.erase(entry);
          }};
}

void refuse_if_swapped(const at::Tensor& parameter, const std::string& name, const char* call) {
  TORCH_CHECK(!swapped_registry()->entries.contains(identity_of(parameter)), "ampguard: ", call,
              "() while a SwappedWeights has other values in '", name, "'; let that end first");
}

}  // namespace

std::shared_ptr<void> register_master_hooks(const at::Tensor& parameter, MasterHooks hooks) {
  return add_to_registry(master_registry(), parameter, std::move(hooks));
}

void refresh_masters(const at::Tensor& parameter, const at::Tensor& values) {
  const std::scoped_lock lock(master_registry()->mutex);
  const auto [first, end] = master_registry()->entries.equal_range(identity_of(parameter));
  for (auto entry = first; entry != end; ++entry) entry->second.set(values);
}

at::Tensor values_for_a_cast(const at::Tensor& parameter) {
  const std::scoped_lock lock(master_registry()->mutex);
  at::Tensor values = parameter.detach();
  const auto [first, end] = master_registry()->entries.equal_range(identity_of(parameter));
  for (auto entry = first; entry != end; ++entry) {
    if (at::Tensor precise = entry->second.before_a_cast(); precise.defined()) values = std::move(precise);
  }
  return values;
}

std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter) {
  return add_to_registry(swapped_registry(), parameter, {});
}

void check_not_swapped(const torch::nn::Module& model, const char* call) {
  const std::scoped_lock lock(swapped_registry()->mutex);
  if (swapped_registry()->entries.empty()) return;
  for (const auto& item : model.named_parameters()) refuse_if_swapped(*item, item.key(), call);
}

void check_not_swapped(const Tensors& parameters, const std::vector<std::string>& names, const char* call) {
  const std::scoped_lock lock(swapped_registry()->mutex);
  if (swapped_registry()->entries.empty()) return;
  for (size_t index = 0; index < parameters.size(); ++index) refuse_if_swapped(parameters[index], names[index], call);
}

}  // namespace ampguard::internal
