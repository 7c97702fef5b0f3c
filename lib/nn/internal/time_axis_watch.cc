#include "ampguard/nn/internal/time_axis_watch.h"

#include <ATen/record_function.h>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

thread_local TimeAxisWatch* time_axis_watch = nullptr;

std::unique_ptr<at::ObserverContext> note_sequence(const at::RecordFunction& call) {
  if (time_axis_watch != nullptr) time_axis_watch->note(call.name(), call.inputs());
  return nullptr;
}

}  // namespace

TimeAxisWatch::TimeAxisWatch(const torch::nn::Module& replica, int64_t rows)
    : rows_(rows),
      outer_(std::exchange(time_axis_watch, this)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(note_sequence).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {
  for (const auto& item : replica.named_parameters()) {
    if (item.key().ends_with("in_proj_weight") || item.key().ends_with("q_proj_weight"))
      attention_weights_.insert(identity_of_memory(*item));
  }
}

TimeAxisWatch::~TimeAxisWatch() {
  at::removeCallback(callback_);
  time_axis_watch = outer_;
}

void TimeAxisWatch::note(std::string_view op, c10::ArrayRef<const c10::IValue> inputs) {
  const bool is_rnn = op == "aten::lstm" || op == "aten::gru" || op == "aten::rnn_tanh" || op == "aten::rnn_relu";
  if (!is_rnn && op != "aten::linear" && op != "aten::matmul") return;
  // Packed sequences have two axes, and their lengths say which rows are whose.
  const at::Tensor& sequences = inputs[0].toTensor();
  if (sequences.dim() != 3) return;
  const bool takes_time_first = is_rnn ? !inputs.back().toBool()
                                       : inputs[1].toTensor().has_storage() &&
                                             attention_weights_.contains(identity_of_memory(inputs[1].toTensor()));
  // Where both axes are that long, a model that has swapped them shows it in the strides.
  const bool is_swapped = sequences.size(1) == rows_ && sequences.stride(0) < sequences.stride(1);
  if (takes_time_first && sequences.size(0) == rows_ && !is_swapped) suspect_ = sequences.sizes().vec();
}

void TimeAxisWatch::refuse_a_split_along_time() const {
  if (!suspect_) return;
  TORCH_CHECK_VALUE(
      false, "ampguard: DataParallel would split the batch along time. It splits axis 0 by default, which ",
      "gave a replica ", rows_, " rows, and a layer that takes time first was then given ", at::IntArrayRef(*suspect_),
      ". Name the batch axes in the options `inputs` and `outputs`, as {.axis = 1} or {.axis = 0}.");
}

}  // namespace ampguard::internal
