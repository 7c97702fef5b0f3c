// This header reads results that were recorded from PyTorch. reference/README.md describes the files.
#pragma once

#include <torch/nn/module.h>

#include <nlohmann/json.hpp>
#include <string>

#include "ampguard/core/types.h"

namespace ampguard::testing {

using Json = nlohmann::ordered_json;

// The folder is relative to the root of the sources, which is where tests run.
inline constexpr const char* kReferenceFolder = "lib/testing/reference";
inline constexpr const char* kFromPython = "lib/testing/from_python/";

Json load_reference(const std::string& file, const std::string& folder = kReferenceFolder);

// The result is the element of `list` whose "name" is `name`.
Json named(const Json& list, const std::string& name);

double to_number(const Json& value);
at::Tensor to_tensor(const Json& value, at::ScalarType type = at::kFloat);
NamedTensors to_tensors(const Json& object, at::ScalarType type = at::kFloat);

}  // namespace ampguard::testing
