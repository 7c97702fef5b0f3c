#include "ampguard/testing/reference.h"

#include <ATen/ops/tensor.h>

#include <fstream>

namespace ampguard::testing {

Json load_reference(const std::string& file, const std::string& folder) {
  std::ifstream in(folder + "/" + file);
  TORCH_CHECK(in, "cannot open ", folder, "/", file, "; tests run from the root of the sources");
  return Json::parse(in);
}

Json named(const Json& list, const std::string& name) {
  for (const Json& entry : list) {
    if (entry.at("name") == name) return entry;
  }
  TORCH_CHECK(false, "the reference data has no entry named ", name);
}

double to_number(const Json& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

at::Tensor to_tensor(const Json& value, at::ScalarType type) {
  std::vector<double> data;
  for (const Json& element : value.at("data")) data.push_back(to_number(element));
  return at::tensor(data, at::kDouble).reshape(value.at("shape").get<std::vector<int64_t>>()).to(type);
}

NamedTensors to_tensors(const Json& object, at::ScalarType type) {
  NamedTensors tensors;
  for (const auto& [name, value] : object.items()) tensors.insert(name, to_tensor(value, type));
  return tensors;
}

}  // namespace ampguard::testing
