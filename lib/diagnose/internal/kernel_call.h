// A KernelCall is one call of an operator, kept so that it can be made again with other types or on another device.
#pragma once

#include "ampguard/core/internal/libtorch_private_dispatch.h"

namespace ampguard::internal {

class KernelCall {
 public:
  // The call has yet to run. If it writes to any argument, its tensors are copied.
  explicit KernelCall(const OperatorCall& call);

  const c10::OperatorHandle& op() const { return op_; }
  const std::string& name() const { return op_.schema().name(); }
  bool has_in_its_name(std::initializer_list<const char*> parts) const;
  const OperatorCall::Values& arguments() const { return arguments_; }
  // The result is the argument with the first of these names that the operator has, or else None.
  c10::IValue argument(std::initializer_list<const char*> names) const;
  at::Tensor tensor(std::initializer_list<const char*> names) const;

  // These arguments are results too, because the operator writes to them and does not return them.
  std::vector<size_t> hidden_results() const;
  // The values of these tensors matter, unlike those of a target that is overwritten or of a kernel's scratch space.
  Tensors tensors_read() const;

  // In the result, each floating-point tensor is a new one in fp64, and so is each type that the call asks for.
  // `change` is given the name of its argument and the tensor, and may write to that.
  using Change = std::function<void(const std::string& argument, const at::Tensor& tensor)>;
  KernelCall in_fp64(std::optional<at::Device> device, const Change& change) const;

 private:
  c10::OperatorHandle op_;
  OperatorCall::Values arguments_;
};

}  // namespace ampguard::internal
