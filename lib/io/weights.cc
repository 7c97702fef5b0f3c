#include "ampguard/io/weights.h"

#include <ostream>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/io/internal/matching.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard {
namespace {

void list_names(std::ostream& out, const char* what, const std::vector<std::string>& names) {
  constexpr size_t kMostShown = 8;
  out << names.size() << ' ' << what;
  for (size_t index = 0; index < std::min(names.size(), kMostShown); ++index)
    out << (index == 0 ? " (" : ", ") << names[index];
  if (!names.empty()) out << (names.size() > kMostShown ? ", ...)" : ")");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const LoadedWeights& loaded) {
  list_names(out, "missing", loaded.missing);
  list_names(out << ", ", "left over", loaded.unexpected);
  return out;
}

LoadedWeights load_weights(ModuleRef model, const NamedTensors& weights, const LoadWeightsOptions& options) {
  using internal::identity_of;
  internal::check_not_swapped(*model, "load_weights");
  const internal::Matching matching(*model, weights, options);
  const LoadedWeights& left = matching.left;
  TORCH_CHECK_VALUE(!options.strict || (left.missing.empty() && left.unexpected.empty()),
                    "ampguard: the weights are not the model's: ", left,
                    ". Rename or skip them, or set strict = false.");
  TORCH_CHECK_VALUE(!matching.matches.empty() || left.missing.empty(),
                    "ampguard: none of the weights has a name of the model's, so nothing would be loaded: ", left,
                    ". Use `rename`.");

  std::unordered_set<const void*> written;
  for (const internal::Match& match : matching.matches) {
    if (match.target.has_storage()) written.insert(internal::identity_of_memory(match.target));
  }
  std::unordered_map<const void*, at::Tensor> values;
  for (const internal::Match& match : matching.matches) {
    // The model's own tensors may be given under other names.
    const bool is_written = match.values.has_storage() && written.contains(internal::identity_of_memory(match.values));
    const at::Tensor given = is_written ? match.values.clone() : match.values;
    values[identity_of(match.target)] =
        given.layout() == match.target.layout() ? given : internal::fit_for(match.target, given);
  }
  internal::for_each_whole(*model, [&](const at::Tensor& tensor) {
    const auto found = values.find(identity_of(tensor));
    if (found == values.end()) return;
    internal::overwrite_buffer(tensor, found->second);
    if (!tensor.is_inference()) internal::bump_version(tensor);
    internal::refresh_masters(tensor, found->second);
  });
  return left;
}

void export_weights(ModuleRef model, const std::filesystem::path& path, const ExportOptions& options) {
  using internal::identity_of;
  AMPGUARD_CHECK_OPTION(!options.dtype || c10::isFloatingType(*options.dtype), "dtype", *options.dtype,
                        "a floating type");
  std::unordered_map<const void*, at::Tensor> values;
  for (const internal::Match& match : internal::Matching::of_some(*model, options.weights))
    values[identity_of(match.target)] = match.values;
  internal::for_each_whole(*model, [&](const at::Tensor& tensor) {
    if (!values.contains(identity_of(tensor)))
      values[identity_of(tensor)] =
          tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  });

  NamedTensors file;
  for (const auto& item : internal::named_state(*model)) {
    if (internal::is_under(item.key(), options.skip)) continue;
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    TORCH_CHECK_VALUE(!file.contains(name), "ampguard: two tensors are renamed to '", name, "'");
    const at::ScalarType type =
        item->is_floating_point() ? options.dtype.value_or(item->scalar_type()) : item->scalar_type();
    internal::check_fits(item.key(), values[identity_of(*item)], type);
    file.insert(name, values[identity_of(*item)].cpu().to(type));
  }
  write_safetensors(path, file, options.metadata);
}

}  // namespace ampguard
