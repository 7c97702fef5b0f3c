#include "simulator/torch/operators.h"

#include <algorithm>
#include <set>
#include <span>
#include <string_view>

#include "simulator/torch/arithmetic.h"
#include "simulator/torch/devices.h"
#include "simulator/torch/generator.h"
#include "simulator/torch/operation.h"

namespace ampguard::simulator {
namespace {

using c10::DispatchKey;
using Names = std::set<std::string_view>;

// The CPU and CUDA share LibTorch's code for these operators, as they do for views. That code reads no element.
const Names kSameOnAnyDevice = {"aten::set_.source_Storage", "aten::set_.source_Storage_storage_offset",
                                "aten::set_.source_Tensor", "aten::is_set_to"};
const Names kSameOnAnyDeviceIfSparse = {"aten::_coalesced_",
                                        "aten::_dimI",
                                        "aten::_dimV",
                                        "aten::_nnz",
                                        "aten::_sparse_coo_tensor_with_dims",
                                        "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                        "aten::clone",
                                        "aten::copy_",
                                        "aten::copy_sparse_to_sparse_",
                                        "aten::dense_dim",
                                        "aten::empty.memory_format",
                                        "aten::empty_like",
                                        "aten::is_coalesced",
                                        "aten::sparse_dim",
                                        "aten::sparse_resize_",
                                        "aten::sparse_resize_and_clear_"};

const Names kIndexing = {"aten::index", "aten::_index_put_impl_"};
// CUDA's kernels wait for the size of their result, although no tag says so.
const Names kWaitUntagged = {"aten::_coalesce", "aten::_to_sparse"};

std::span<c10::IValue> top_of(torch::jit::Stack& stack, size_t count) { return std::span(stack).last(count); }

c10::IValue with_tensors_changed(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors_changed(item, change));
  return list;
}

void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& use) {
  if (value.isTensor() && value.toTensor().defined()) use(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, use);
}

c10::Device device_of(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) return cuda_device(index_of(value.toDevice()));
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_cuda()) found = tensor.device();
    });
  }
  return found.value_or(cuda_device(current_device()));
}

Use use_of(const c10::OperatorHandle& op, const c10::Argument& parameter, torch::jit::Stack& stack) {
  // The schema of native_batch_norm does not say that it writes them.
  if (op.schema().name() == "aten::native_batch_norm" && parameter.name().starts_with("running_")) {
    return argument(op, stack, "training").toBool() ? Use::kWrite : Use::kRead;
  }
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite() ? Use::kWrite : Use::kRead;
}

bool may_be_on_host(const c10::OperatorHandle& op, const c10::Argument& parameter, const at::Tensor& tensor, Use use) {
  return tensor.is_cpu() && ((tensor.dim() == 0 && use == Use::kRead) || parameter.name().ends_with("_lengths") ||
                             (parameter.name() == "indices" && kIndexing.contains(op.schema().name())));
}

bool waits(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (kIndexing.contains(op.schema().name())) {
    bool counts_or_uploads = false;
    for_each_tensor(argument(op, stack, "indices"),
                    [&](const at::Tensor& index) { counts_or_uploads |= index.is_cpu() || index.element_size() == 1; });
    return counts_or_uploads;
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         kWaitUntagged.contains(op.schema().name());
}

void run_again(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack stack,
               const std::vector<at::Tensor>& results) {
  compute(op, keys, &stack);
  auto place = results.begin();
  for (const c10::IValue& result : stack) {
    for_each_tensor(result, [&](const at::Tensor& tensor) { (place++)->copy_(tensor); });
  }
}

void run_as_it_is(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::DeviceGuard on_device(device_of(top_of(*stack, op.schema().arguments().size())));
  compute(op, keys, stack);
}

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
  return alias != nullptr && !alias->isWrite();
}

}  // namespace

void run_on_twins(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = top_of(*stack, schema.arguments().size());
  Operation operation(schema.name().c_str(), device_of(arguments));
  const bool host_waits = waits(op, *stack);
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& parameter = schema.arguments()[index];
    c10::IValue& value = arguments[index];
    if (parameter.name() == "generator") {
      value = draw_from(value.isNone() ? default_generator(operation.device().index()) : value.toGenerator());
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else {
      const Use use = use_of(op, parameter, *stack);
      value = with_tensors_changed(value, [&](const at::Tensor& tensor) {
        TORCH_CHECK(tensor.device() == operation.device() || may_be_on_host(op, parameter, tensor, use),
                    "Expected all tensors to be on the same device, but ", schema.name(), " runs on ",
                    operation.device(), " and its ", parameter.name(), " is on ", tensor.device());
        if (!tensor.is_cpu()) return operation.twin_of(tensor, use);
        // A kernel gets a number from the host by value.
        return operation.is_captured() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.detach().clone()
                                                                                             : tensor;
      });
    }
  }
  const bool is_replayed =
      operation.is_captured() && !keys.has(DispatchKey::Sparse) && !schema.argumentIndexWithName("generator");
  const torch::jit::Stack twins(arguments.begin(), is_replayed ? arguments.end() : arguments.begin());
  compute(op, keys, stack);
  operation.write_back();
  std::vector<at::Tensor> results;
  for (c10::IValue& result : top_of(*stack, schema.returns().size())) {
    result = with_tensors_changed(
        result, [&](const at::Tensor& tensor) { return operation.deliver(results.emplace_back(tensor)); });
  }
  if (is_replayed) operation.replay_with([op, keys, twins, results] { run_again(op, keys, twins, results); });
  if (host_waits) operation.make_host_wait();
}

void register_remaining_operators(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const std::string full_name = c10::toString(name);
    const auto add = [&](DispatchKey cpu, DispatchKey cuda, const Names& same_on_any_device) {
      if (!op->hasKernelForDispatchKey(cpu) || op->hasKernelForDispatchKey(cuda)) return;
      const bool same = is_view(op->schema()) || same_on_any_device.contains(full_name);
      aten.impl(full_name.c_str(),
                torch::dispatch(cuda, same ? torch::CppFunction::makeFromBoxedFunction<run_as_it_is>()
                                           : torch::CppFunction::makeFromBoxedFunction<run_on_twins>()));
    };
    add(DispatchKey::CPU, DispatchKey::CUDA, kSameOnAnyDevice);
    add(DispatchKey::SparseCPU, DispatchKey::SparseCUDA, kSameOnAnyDeviceIfSparse);
  }
}

}  // namespace ampguard::simulator
