// A forward pass may write to parameters, as a momentum encoder does. A WeightGuard copies each before its first write,
// and puts it back when the guard ends.
#pragma once

#include <mutex>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/libtorch_private_dispatch.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {

class WeightGuard {
 public:
  explicit WeightGuard(const Tensors& parameters) {
    for (const at::Tensor& parameter : parameters) {
      if (parameter.has_storage()) unwritten_.emplace(identity_of_memory(parameter), weights_.size());
      weights_.push_back({.parameter = parameter, .memory = unversioned(parameter)});
    }
  }

  void before(const OperatorCall& call) {
    const c10::FunctionSchema& schema = call.op().schema();
    if (!schema.is_mutable()) return;
    const std::scoped_lock lock(mutex_);
    for (size_t index = 0; index < schema.arguments().size(); ++index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      if (alias == nullptr || !alias->isWrite()) continue;
      for (const at::Tensor& written : tensors_among(call.arguments().subspan(index, 1))) {
        while (auto found = unwritten_.extract(written.has_storage() ? identity_of_memory(written) : nullptr))
          weights_[found.mapped()].values = weights_[found.mapped()].memory.clone();
      }
    }
  }

 private:
  struct Weight {
    at::Tensor parameter;
    at::Tensor memory;  // set_data() gives a parameter other memory, through no operator.
    at::Tensor values = {};
  };

  std::vector<Weight> weights_;
  std::unordered_multimap<const void*, size_t> unwritten_;
  std::mutex mutex_;
  ScopeGuard put_back_{[this] {
    for (const auto& [parameter, memory, values] : weights_) {
      if (values.defined()) memory.copy_(values);
      if (parameter.has_storage() && !parameter.is_alias_of(memory)) parameter.set_data(memory);
    }
  }};
};

}  // namespace ampguard::internal
