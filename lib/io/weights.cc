#include "ampguard/io/weights.h"

#include <ostream>
#include <unordered_set>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/io/internal/frozen_hash.h"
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

// A weight that a checkpoint has left out is not missing if the model has it already, and is refused otherwise.
void check_frozen_hashes(const torch::nn::Module& model, const NamedTensors& hashes, const LoadWeightsOptions& options,
                         const internal::WeightMatches& matches, LoadedWeights& unmatched) {
  using internal::identity_of;
  const NamedTensors targets = internal::named_state(model);
  std::unordered_set<const void*> present;
  internal::WholeWeights whole;
  for (const auto& item : hashes) {
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    if (internal::is_under(name, options.skip)) continue;
    const at::Tensor* target = targets.find(name);
    if (target == nullptr) {
      unmatched.unexpected.push_back(item.key() + internal::kFrozenHash);
      continue;
    }
    const auto given = matches.find(identity_of(*target));
    const at::Tensor values = given != matches.end() ? given->second.values : whole.of(*target);
    TORCH_CHECK_VALUE(internal::match_frozen_hashes(values, *item) != internal::HashMatch::kNone,
                      "ampguard: the weights leave out the frozen '", name,
                      "', and were saved on another base than the model's. Load that base first, or skip the name.");
    present.insert(identity_of(*target));
  }
  std::erase_if(unmatched.missing,
                [&](const std::string& name) { return present.contains(identity_of(targets[name])); });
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
  NamedTensors given;
  NamedTensors hashes;
  for (const auto& item : weights) {
    if (item.key().ends_with(internal::kFrozenHash)) {
      hashes.insert(item.key().substr(0, item.key().rfind('/')), *item);
    } else {
      given.insert(item.key(), *item);
    }
  }
  internal::WeightMatches matches = internal::match_weights(*model, given, options, unmatched);
  check_frozen_hashes(*model, hashes, options, matches, unmatched);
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
