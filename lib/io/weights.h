// These functions load and export a model's weights, under the names that Python's state_dict() has.
//
//   ampguard::export_weights(*model, "out.safetensors");
//   ampguard::LoadedWeights loaded =
//       ampguard::load_weights(*model, ampguard::read_safetensors("out.safetensors"), {.strict = false});
//   std::cout << loaded << '\n';  // what was missing, and what was left over
//
// Both functions cover parameters and buffers. If modules are wrapped, every rank has to call them.
#pragma once

#include <functional>
#include <iosfwd>

#include "ampguard/core/module_ref.h"
#include "ampguard/io/safetensors.h"

namespace ampguard {

using Rename = std::function<std::string(const std::string&)>;

struct LoadWeightsOptions {
  bool strict = true;       // A strict load is refused if anything is missing or left over.
  Rename rename = nullptr;  // This maps a given name to the model's.
  // These tensors or whole modules are neither loaded nor reported as missing. The names are those after renaming.
  std::vector<std::string> skip = {};
};

struct LoadedWeights {
  std::vector<std::string> missing;     // These tensors of the model's were not given, and keep their values.
  std::vector<std::string> unexpected;  // These given names match nothing in the model.

  friend std::ostream& operator<<(std::ostream& out, const LoadedWeights& loaded);
};

// Converts the weights to each tensor's type and device. An optimizer that has the parameters gets the unrounded values
// as its masters. A tied parameter needs only one of its names. If the load throws, nothing has changed.
// If the weights are those of a checkpoint with leave_out_frozen, the model has to have their base already.
LoadedWeights load_weights(ModuleRef model, const NamedTensors& weights, const LoadWeightsOptions& options = {});

struct ExportOptions {
  // These weights, such as an average, are written in place of the model's own of the same names.
  NamedTensors weights = NamedTensors();
  // Floating tensors are converted to this type. By default each keeps its type.
  std::optional<at::ScalarType> dtype = std::nullopt;
  Rename rename = nullptr;             // This maps the model's name to the file's.
  std::vector<std::string> skip = {};  // These tensors or modules are left out. The names are the model's.
  Metadata metadata = {};
};

// A tied parameter is written under each of its names, as a strict load_state_dict() wants it.
void export_weights(ModuleRef model, const std::filesystem::path& path, const ExportOptions& options = {});

}  // namespace ampguard
