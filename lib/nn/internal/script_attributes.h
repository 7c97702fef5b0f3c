// The attributes of a script's module that are neither parameters nor buffers, and so are not saved or rolled back.
#pragma once

#include <torch/script.h>

#include <algorithm>
#include <bit>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

class ScriptAttributes {
 public:
  explicit ScriptAttributes(const torch::jit::Module& script) : script_(script) {
    const c10::ClassTypePtr type = script.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = script.attr(name);
      if (type->is_parameter(slot) || type->is_buffer(slot) || value.isModule()) continue;
      const c10::IValue copy = value.isList()          ? value.toList().copy()
                               : value.isGenericDict() ? c10::IValue(value.toGenericDict().copy())
                                                       : value;
      attributes_.push_back({.name = name, .value = copy, .contents = {}});
      flatten(value, attributes_.back().contents);
    }
  }

  // Assigns each that has changed since then its earlier value, and names the first. A write into a tensor stays.
  std::optional<std::string> undo_changes() {
    std::optional<std::string> first;
    for (const Attribute& attribute : attributes_) {
      Contents now;
      flatten(script_.attr(attribute.name), now);
      const auto is_same = [](const auto& a, const auto& b) {
        return a.second == b.second &&
               (a.first.isSameIdentity(b.first) || ((a.first.isString() || a.first.isDevice()) && a.first == b.first));
      };
      if (std::ranges::equal(now, attribute.contents, is_same)) continue;
      script_.setattr(attribute.name, attribute.value);
      if (!first) first = attribute.name;
    }
    return first;
  }

 private:
  // Each value that is not a container, with a tensor's count of writes.
  using Contents = std::vector<std::pair<c10::IValue, int64_t>>;
  struct Attribute {
    std::string name;
    c10::IValue value;
    Contents contents;
  };

  static void flatten(const c10::IValue& value, Contents& contents) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) flatten(item, contents);
    } else if (value.isTuple()) {
      for (const c10::IValue& item : value.toTupleRef().elements()) flatten(item, contents);
    } else if (value.isGenericDict()) {
      for (const auto& item : value.toGenericDict())
        flatten(c10::ivalue::Tuple::create(item.key(), item.value()), contents);
    } else if (value.isObject() && !value.isModule()) {
      for (const c10::IValue& slot : value.toObjectRef().slots()) flatten(slot, contents);
    } else if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      contents.emplace_back(value, tensor.defined() && !tensor.is_inference() ? version_of(tensor) : 0);
    } else {
      contents.emplace_back(value.isDouble() ? c10::IValue(std::bit_cast<int64_t>(value.toDouble())) : value, 0);
    }
  }

  torch::jit::Module script_;
  std::vector<Attribute> attributes_;
};

}  // namespace ampguard::internal
