#include "ampguard/weights/internal/directory.h"

#include <map>
#include <mutex>

#include "ampguard/base/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

using Listener = std::function<void(const at::Tensor&)>;

// Shared with its entries, which may belong to static objects.
struct ByParameter {
  std::mutex mutex;
  std::multimap<const void*, Listener> entries;
};

const std::shared_ptr<ByParameter>& master_keepers() {
  static const auto directory = std::make_shared<ByParameter>();
  return directory;
}

const std::shared_ptr<ByParameter>& swapped_parameters() {
  static const auto directory = std::make_shared<ByParameter>();
  return directory;
}

// The entry holds the parameter, so that its address is not reused.
std::shared_ptr<void> enter(const std::shared_ptr<ByParameter>& directory, const at::Tensor& parameter,
                            Listener listener) {
  const std::scoped_lock lock(directory->mutex);
  const auto entry = directory->entries.emplace(identity_of(parameter), std::move(listener));
  return {directory.get(), [directory, entry, parameter](void* /*same*/) {
            const std::scoped_lock again(directory->mutex);
            directory->entries.erase(entry);
          }};
}

}  // namespace

std::shared_ptr<void> keep_master_of(const at::Tensor& parameter, Listener set_master) {
  return enter(master_keepers(), parameter, std::move(set_master));
}

void refresh_masters(const at::Tensor& parameter, const at::Tensor& values) {
  const std::scoped_lock lock(master_keepers()->mutex);
  const auto [first, end] = master_keepers()->entries.equal_range(identity_of(parameter));
  for (auto entry = first; entry != end; ++entry) entry->second(values);
}

std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter) {
  return enter(swapped_parameters(), parameter, nullptr);
}

void check_not_swapped(const torch::nn::Module& model, const char* call) {
  const std::scoped_lock lock(swapped_parameters()->mutex);
  if (swapped_parameters()->entries.empty()) return;
  for (const auto& item : model.named_parameters()) {
    TORCH_CHECK(!swapped_parameters()->entries.contains(identity_of(*item)), "ampguard: ", call,
                "() while a SwappedWeights has other values in '", item.key(), "'; let that end first");
  }
}

}  // namespace ampguard::internal
