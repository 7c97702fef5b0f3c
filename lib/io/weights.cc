#include "ampguard/io/weights.h"

#include <ostream>
#include <unordered_set>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/io/internal/weight_matching.h"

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
  LoadedWeights unmatched;
  internal::WeightMatches matches = internal::match_weights(*model, weights, options, unmatched);
  TORCH_CHECK_VALUE(!options.strict || (unmatched.missing.empty() && unmatched.unexpected.empty()),
                    "ampguard: the weights are not the model's: ", unmatched,
                    ". Rename or skip them, or set strict = false.");
  TORCH_CHECK_VALUE(!matches.empty() || unmatched.missing.empty(),
                    "ampguard: none of the weights has a name of the model's, so nothing would be loaded: ", unmatched,
                    ". Use `rename`.");

  std::unordered_set<const void*> written;
  for (const auto& [identity, match] : matches) {
    if (match.target.has_storage()) written.insert(internal::identity_of_memory(match.target));
  }
  for (auto& [identity, match] : matches) {
    // The model's own tensors may be given under other names.
    at::Tensor& values = match.values;
    if (values.has_storage() && written.contains(internal::identity_of_memory(values))) values = values.clone();
    if (values.layout() != match.target.layout()) values = internal::fit_for(match.target, values);
  }
  internal::for_each_whole(*model, [&](const at::Tensor& tensor) {
    const auto found = matches.find(identity_of(tensor));
    if (found == matches.end()) return;
    internal::overwrite_buffer(tensor, found->second.values);
    if (!tensor.is_inference()) internal::bump_version(tensor);
    internal::refresh_masters(tensor, found->second.values);
  });
  return unmatched;
}

void export_weights(ModuleRef model, const std::filesystem::path& path, const ExportOptions& options) {
  using internal::identity_of;
  AMPGUARD_CHECK_OPTION(!options.dtype || c10::isFloatingType(*options.dtype), "dtype", *options.dtype,
                        "a floating type");
  internal::WeightMatches matches = internal::match_subset(*model, options.weights);
  internal::for_each_whole(*model, [&](const at::Tensor& tensor) {
    at::Tensor& values = matches[identity_of(tensor)].values;
    if (!values.defined())
      values = tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  });

  NamedTensors file;
  for (const auto& item : internal::named_state(*model)) {
    if (internal::is_under(item.key(), options.skip)) continue;
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    TORCH_CHECK_VALUE(!file.contains(name), "ampguard: two tensors are renamed to '", name, "'");
    const at::ScalarType type =
        item->is_floating_point() ? options.dtype.value_or(item->scalar_type()) : item->scalar_type();
    const at::Tensor& values = matches[identity_of(*item)].values;
    internal::check_fits(item.key(), values, type);
    file.insert(name, values.cpu().to(type));
  }
  write_safetensors(path, file, options.metadata);
}

}  // namespace ampguard
