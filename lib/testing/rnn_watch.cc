#include "ampguard/testing/rnn_watch.h"

#include <ATen/core/Tensor.h>

#include <atomic>
#include <string_view>

namespace ampguard::testing {
namespace {

// A callback is a plain function pointer, with nowhere else to count.
std::atomic<int64_t> rnn_calls = 0;
std::atomic<int64_t> rnn_repacks = 0;

std::unique_ptr<at::ObserverContext> count_rnn_call(const at::RecordFunction& call) {
  if (std::string_view(call.name()) != "aten::_cudnn_rnn") return nullptr;
  ++rnn_calls;
  // This input is `weight_buf`. LibTorch passes none when the weights are scattered, and the operator then packs them.
  const c10::IValue& flat_weights = call.inputs().at(3);
  if (!flat_weights.isTensor() || !flat_weights.toTensor().defined()) ++rnn_repacks;
  return nullptr;
}

}  // namespace

RnnWatch::RnnWatch() : handle_(at::addGlobalCallback(at::RecordFunctionCallback(count_rnn_call).needsInputs(true))) {
  rnn_calls = 0;
  rnn_repacks = 0;
}

RnnWatch::~RnnWatch() { at::removeCallback(handle_); }

int64_t RnnWatch::repacks() const { return rnn_repacks; }

std::string RnnWatch::complaint() const {
  if (rnn_calls == 0) return "cuDNN's RNN operator never ran";
  if (rnn_repacks == 0) return "";
  return c10::str("cuDNN had to repack the weights in ", rnn_repacks.load(), " of ", rnn_calls.load(), " calls");
}

}  // namespace ampguard::testing
