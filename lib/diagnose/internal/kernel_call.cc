#include "ampguard/diagnose/internal/kernel_call.h"

#include <algorithm>
#include <cfloat>
#include <set>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

// The schemas of BatchNorm's kernels do not say that they update the running statistics.
bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) || argument.name() == "running_mean" ||
         argument.name() == "running_var";
}

at::ScalarType fp64_for(at::ScalarType type) {
  if (at::isComplexType(type)) return at::kComplexDouble;
  return at::isFloatingType(type) ? at::kDouble : type;
}

bool is_a_scalar_type(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.real_type())->kind() == c10::TypeKind::ScalarTypeType;
}

// A mask is often expanded over rows and heads, and a full copy of it would take far more memory than the pass does.
at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t axis = 0; tensor.layout() == at::kStrided && axis < tensor.dim(); ++axis) {
    if (tensor.stride(axis) == 0 && tensor.size(axis) > 1) tensor = tensor.narrow(axis, 0, 1);
  }
  return tensor;
}

}  // namespace

KernelCall::KernelCall(const OperatorCall& call)
    : op_(call.op()), arguments_(call.arguments().begin(), call.arguments().end()) {
  if (std::ranges::none_of(op_.schema().arguments(), is_written)) return;
  for (c10::IValue& value : arguments_)
    value = with_each_tensor(value, [](const at::Tensor& tensor) { return tensor.detach().clone(); });
}

bool KernelCall::has_in_its_name(std::initializer_list<const char*> parts) const {
  return std::ranges::any_of(parts, [&](const char* part) { return name().find(part) != std::string::npos; });
}

c10::IValue KernelCall::argument(std::initializer_list<const char*> names) const {
  for (const char* each : names) {
    if (const std::optional<int> index = op_.schema().argumentIndexWithName(each)) return arguments_[*index];
  }
  return {};
}

at::Tensor KernelCall::tensor(std::initializer_list<const char*> names) const {
  const c10::IValue value = argument(names);
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

std::vector<size_t> KernelCall::hidden_results() const {
  std::vector<size_t> hidden;
  for (size_t index = 0; index < arguments_.size(); ++index) {
    const c10::Argument& argument = op_.schema().arguments()[index];
    const auto is_this_one = [&](const c10::Argument& result) {
      return result.alias_info() != nullptr && argument.alias_info() != nullptr &&
             *result.alias_info() == *argument.alias_info();
    };
    if (is_written(argument) && std::ranges::none_of(op_.schema().returns(), is_this_one)) hidden.push_back(index);
  }
  return hidden;
}

Tensors KernelCall::tensors_read() const {
  static const std::set<std::string> kOverwriting = {"aten::copy_", "aten::fill_", "aten::zero_"};
  static const std::set<std::string> kScratch = {"logsumexp", "log_alpha", "neg_log_likelihood", "weight_buf"};
  Tensors tensors;
  for (size_t index = kOverwriting.contains(name()) ? 1 : 0; index < arguments_.size(); ++index) {
    const c10::Argument& argument = op_.schema().arguments()[index];
    if (argument.is_out() || kScratch.contains(argument.name())) continue;
    std::ranges::copy(tensors_among({&arguments_[index], 1}), std::back_inserter(tensors));
  }
  return tensors;
}

KernelCall KernelCall::in_fp64(std::optional<at::Device> device, const Change& change) const {
  KernelCall wide = *this;
  for (size_t index = 0; index < arguments_.size(); ++index) {
    const c10::Argument& argument = op_.schema().arguments()[index];
    c10::IValue& value = wide.arguments_[index];
    TORCH_CHECK(!value.isObject() && !value.isCapsule(), "a second call might change the object that it is given");
    if (value.isInt() && is_a_scalar_type(argument)) value = fp64_for(value.toScalarType());
    if (argument.name() == "half_to_float") value = false;
    // With no epsilon given, the kernel takes that of the type in which it sums.
    if (argument.name() == "eps" && value.isNone() && has_in_its_name({"rms_norm"})) value = double{FLT_EPSILON};
    value = with_each_tensor(value, [&](const at::Tensor& tensor) {
      const at::Tensor values = without_repeats(tensor.detach());
      const at::Tensor copy = values.to(device.value_or(tensor.device()), fp64_for(tensor.scalar_type()),
                                        /*non_blocking=*/false, /*copy=*/true);
      if (change && can_have_gradient(copy)) change(argument.name(), copy);
      return copy.sizes() == tensor.sizes() ? copy : copy.expand(tensor.sizes());
    });
  }
  return wide;
}

}  // namespace ampguard::internal
