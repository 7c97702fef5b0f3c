#include "ampguard/core/internal/operator_observers.h"

#include <ATen/record_function.h>

#include <string_view>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"

// RecordFunction::inputs() checks a field that only a LibTorch built without NDEBUG sets, and no release is.
#ifndef NDEBUG
#error "compile ampguard with NDEBUG, as LibTorch is"
#endif

namespace ampguard::internal {
namespace {

// A RecordFunction callback is a plain function, so it finds its observer's set through one of these variables.
thread_local WriteWatch::Storages* written_here = nullptr;
thread_local WriteWatch::Storages* computed_from_batches = nullptr;

ScopeGuard observe_operators(at::RecordFunctionCallback callback, WriteWatch::Storages*& current,
                             WriteWatch::Storages& storages) {
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(callback.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  return ScopeGuard([handle, &current, outer = std::exchange(current, &storages)] {
    at::removeCallback(handle);
    current = outer;
  });
}

void for_each_storage(c10::ArrayRef<const c10::IValue> values, const std::function<void(const void*)>& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) for_each_storage(element, visit);
    } else if (value.isTensor() && value.toTensor().has_storage()) {
      visit(identity_of_memory(value.toTensor()));
    }
  }
}

std::unique_ptr<at::ObserverContext> note_write(const at::RecordFunction& call) {
  if (written_here == nullptr || !std::string_view(call.name()).ends_with('_') || call.inputs().empty()) return nullptr;
  if (call.inputs().front().isTensor() || call.inputs().front().isTensorList())
    for_each_storage(call.inputs().slice(0, 1), [](const void* storage) { written_here->insert(storage); });
  return nullptr;
}

struct ReadsABatch final : at::ObserverContext {};

std::unique_ptr<at::ObserverContext> look_at_inputs(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  // The operators named here take only a shape, a type or a device from a tensor.
  if (computed_from_batches == nullptr || name.ends_with("_like") || name.starts_with("aten::new_")) return nullptr;
  const bool reads_only_the_first = name == "aten::to" || name.ends_with("_as");
  bool reads = false;
  for_each_storage(reads_only_the_first ? call.inputs().slice(0, 1) : call.inputs(),
                   [&](const void* storage) { reads = reads || computed_from_batches->contains(storage); });
  return reads ? std::make_unique<ReadsABatch>() : nullptr;
}

void mark_outputs(const at::RecordFunction& call, at::ObserverContext* reads_a_batch) {
  if (computed_from_batches == nullptr) return;
  const c10::ArrayRef<const c10::IValue> outputs(call.outputs().data(), call.outputs().size());
  for_each_storage(outputs, [&](const void* storage) {
    // An output may have the address of an earlier tensor that was marked.
    reads_a_batch != nullptr ? static_cast<void>(computed_from_batches->insert(storage))
                             : static_cast<void>(computed_from_batches->erase(storage));
  });
}

// Tracking costs about a microsecond an operator, and a BatchNorm's statistics never grow.
bool may_have_a_bank(torch::nn::Module& model) {
  return std::ranges::any_of(all_modules(model), [](torch::nn::Module* module) {
    return batch_norm_options(*module) == nullptr && !module->buffers(/*recurse=*/false).empty();
  });
}

}  // namespace

WriteWatch::WriteWatch(Storages& written)
    : observing_(observe_operators(at::RecordFunctionCallback(note_write), written_here, written)) {}

BatchTracker::BatchTracker(torch::nn::Module& model)
    : is_active_(may_have_a_bank(model)),
      observing_(is_active_
                     ? observe_operators(at::RecordFunctionCallback(look_at_inputs, mark_outputs).needsOutputs(true),
                                         computed_from_batches, from_batches_)
                     : ScopeGuard(nullptr)) {}

void BatchTracker::track(const Tensors& batch) {
  for (const at::Tensor& tensor : batch) {
    if (is_active_ && tensor.has_storage()) from_batches_.insert(identity_of_memory(tensor));
  }
}

bool BatchTracker::depends_on_batch(const at::Tensor& tensor) const {
  return tensor.has_storage() && from_batches_.contains(identity_of_memory(tensor));
}

}  // namespace ampguard::internal
