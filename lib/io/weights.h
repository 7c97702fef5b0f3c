// Weights into and out of a model, under the names that Python's state_dict() has.
//
//   ampguard::export_weights(*model, "out.safetensors");
//   ampguard::LoadedWeights loaded =
//       ampguard::load_weights(*model, ampguard::read_safetensors("out.safetensors"), {.strict = false});
//   std::cout << loaded << '\n';  // what was missing, and what was left over
//
// Both cover parameters and buffers. If modules are wrapped, every rank has to call them.
#pragma once

#include <functional>
#include <iosfwd>

#include "ampguard/core/module_ref.h"
#include "ampguard/io/safetensors.h"

namespace ampguard {

using Rename = std::function<std::string(const std::string&)>;

struct LoadWeightsOptions {
  bool strict = true;       // refuses the load if anything is missing or left over
  Rename rename = nullptr;  // from a given name to the model's
  // Tensors, or whole modules, that are neither loaded nor missed. These are names after renaming.
  std::vector<std::string> skip = {};
};

struct LoadedWeights {
  std::vector<std::string> missing;     // the model's, which keep their values
  std::vector<std::string> unexpected;  // given, and left over

  friend std::ostream& operator<<(std::ostream& out, const LoadedWeights& loaded);
};

// Converts to each tensor's type and device. An optimizer that has the parameters gets the unrounded values as its
// masters. A tied parameter needs only one of its names. If this throws, nothing has changed.
LoadedWeights load_weights(ModuleRef model, const NamedTensors& weights, const LoadWeightsOptions& options = {});

struct ExportOptions {
  NamedTensors weights = NamedTensors();  // in place of the model's own of those names, such as an average
  // For floating tensors. Unset, each has its type in the model.
  std::optional<at::ScalarType> dtype = std::nullopt;
  Rename rename = nullptr;             // from the model's name to the file's
  std::vector<std::string> skip = {};  // by the model's names
  Metadata metadata = {};
};

// A tied parameter is written under each of its names, as a strict load_state_dict() wants it.
void export_weights(ModuleRef model, const std::filesystem::path& path, const ExportOptions& options = {});

}  // namespace ampguard
