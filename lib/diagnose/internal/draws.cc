#include "ampguard/diagnose/internal/draws.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/tensor.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

bool is_on_a_gpu(const OperatorCall& call) {
  if (const c10::IValue* device = call.argument("device"); device != nullptr && device->isDevice())
    return device->toDevice().is_cuda();
  return std::ranges::any_of(tensors_among(call.arguments()), &at::Tensor::is_cuda);
}

// A mend may change the range of a draw, and the kept one must not undo that. Each device has its own operator for a
// mask, so a mask's probability does not count.
std::string owner_of(const OperatorCall& call) {
  std::string owner = call.outermost_name();
  for (const char* name : {"from", "to", "low", "high", "mean", "std", "lambd", "median", "sigma"}) {
    const c10::IValue* value = call.argument(name);
    if (value != nullptr && value->isScalar()) owner += c10::str(" ", name, "=", *value);
  }
  return owner;
}

// An axis of a draw may be the batch's own, or that one merged with others behind it, such as the heads. Any other is
// only shortened. A wrong guess does no harm, because the shrinker keeps a cut only if the failure is still there.
at::Tensor cut_like_the_batch(at::Tensor values, at::IntArrayRef sizes, const std::optional<Cut>& cut) {
  if (values.dim() != std::ssize(sizes)) return {};
  for (int64_t axis = 0; axis < values.dim(); ++axis) {
    const int64_t had = values.size(axis);
    if (had == sizes[axis]) continue;
    if (!cut) return {};
    if (had % cut->size == 0 && had / cut->size * std::ssize(cut->kept) == sizes[axis]) {
      values = values.unflatten(axis, {cut->size, had / cut->size})
                   .index_select(axis, at::tensor(cut->kept, at::kLong))
                   .flatten(axis, axis + 1);
    } else if (had > sizes[axis]) {
      values = values.narrow(axis, std::min(cut->kept.front(), had - sizes[axis]), sizes[axis]);
    } else {
      return {};
    }
  }
  return values;
}

// cuDNN shows no mask, so each layer runs by itself, with the dropout between them that the CPU has.
OperatorCall::Values rnn_layer_by_layer(const OperatorCall& call, OperatorCall::Values given) {
  const auto place = [&](const char* name) { return call.op().schema().argumentIndexWithName(name).value_or(-1); };
  const int64_t layers = std::exchange(given[place("num_layers")], int64_t{1}).toInt();
  const double dropout = std::exchange(given[place("dropout")], 0.0).toDouble();
  const bool batch_first = place("batch_first") >= 0 && std::exchange(given[place("batch_first")], false).toBool();
  const Tensors weights = given[place("params")].toTensorVector();
  const Tensors states = tensors_among({&given[place("hx")], 1});
  const int64_t weights_each = std::ssize(weights) / layers;

  at::Tensor values = batch_first ? given.front().toTensor().transpose(0, 1) : given.front().toTensor();
  std::vector<Tensors> last_states(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    OperatorCall::Values stack = given;
    stack.front() = layer > 0 ? at::dropout(values, dropout, /*train=*/true) : values;
    stack[place("params")] =
        Tensors(weights.begin() + (layer * weights_each), weights.begin() + ((layer + 1) * weights_each));
    Tensors own;
    for (const at::Tensor& state : states) own.push_back(state.chunk(layers)[layer]);
    stack[place("hx")] = given[place("hx")].isTensor() ? c10::IValue(own.front()) : c10::IValue(own);
    call.op().callBoxed(stack);
    values = stack.front().toTensor();
    for (size_t index = 0; index < states.size(); ++index) last_states[index].push_back(stack[index + 1].toTensor());
  }
  OperatorCall::Values results = {batch_first ? values.transpose(0, 1) : values};
  for (const Tensors& each : last_states) results.emplace_back(at::cat(each));
  return results;
}

}  // namespace

DrawPlayer::DrawPlayer(const RecordedBatch& batch, bool uses_states, bool keeps)
    : batch_(batch), uses_states_(uses_states), keeps_(keeps) {}

bool DrawPlayer::run(OperatorCall& call) {
  if (std::this_thread::get_id() != thread_) return false;
  if (!may_draw(call.op())) return run_with_visible_dropout(call);
  state_ ? run_from_state(call) : run_random(call);
  return true;
}

// A GPU's fused RNNs and attention draw their masks inside, so they are taken apart if the CPU has kept masks for them.
bool DrawPlayer::run_with_visible_dropout(OperatorCall& call) const {
  if (next_draw_ >= batch_.draws.size() || batch_.draws[next_draw_].owner != call.name() || !is_on_a_gpu(call))
    return false;
  if (call.name() == "aten::scaled_dot_product_attention") {
    // Autocast makes the call again when it has cast the arguments.
    if (call.argument("dropout_p")->toDouble() == 0 || at::autocast::is_autocast_enabled(at::kCUDA)) return false;
    call.replace([&] { return OperatorCall::Values{attention_by_formula(call)}; });
    return true;
  }
  const c10::IValue* layers = call.argument("num_layers");
  if (layers == nullptr || layers->toInt() < 2 || call.argument("dropout")->toDouble() == 0 ||
      !call.argument("train")->toBool())
    return false;
  call.replace([&] { return rnn_layer_by_layer(call, {call.arguments().begin(), call.arguments().end()}); });
  return true;
}

// An operator that takes no generator, such as randn(), calls one that does.
void DrawPlayer::run_from_state(OperatorCall& call) {
  c10::IValue* given = call.argument("generator");
  const bool is_own = given != nullptr && given->isGenerator() && given->toGenerator().defined();
  const at::Tensor state = state_.value_or(at::Tensor());
  if (!state.defined() || (!is_own && is_on_a_gpu(call))) return call.run();
  if (given == nullptr) return call.run(/*shows_parts=*/true);
  if (!generator_) {
    generator_ = (is_own ? given->toGenerator() : at::globalContext().defaultGenerator(at::kCPU)).clone();
    if (generator_->get_state().numel() == state.numel()) generator_->set_state(state);
  }
  *given = *generator_;
  call.run();
}

at::Tensor DrawPlayer::next_kept(const OperatorCall& call, const std::string& owner, const at::Tensor& drawn) {
  // A mended model may have lost a draw, or gained one.
  for (size_t index = next_draw_; index < batch_.draws.size(); ++index) {
    const Draw& kept = batch_.draws[index];
    if (kept.owner != owner) continue;
    const at::Tensor values = cut_like_the_batch(kept.values, drawn.sizes(), batch_.cut);
    if (!values.defined()) continue;
    next_draw_ = index + 1;
    // What is left of a permutation has to be one again.
    return call.name() == "aten::randperm" ? values.argsort().argsort() : values;
  }
  return {};
}

void DrawPlayer::run_random(OperatorCall& call) {
  const std::string owner = owner_of(call);
  const bool is_dropout = call.name() == "aten::native_dropout";
  const at::Tensor input = is_dropout ? call.arguments()[0].toTensor() : at::Tensor();
  const double kept_share = is_dropout ? 1 - call.arguments()[1].toDouble() : 1;
  {
    const bool has_state = uses_states_ && next_state_ < batch_.drawn_from.size();
    state_ = has_state ? batch_.drawn_from[next_state_++] : at::Tensor();
    const ScopeGuard done([this] {
      state_.reset();
      generator_.reset();
    });
    run_from_state(call);
  }
  // The result of a fused operator, such as attention with dropout, is no draw that could be kept.
  if (!is_dropout && (call.results().size() != 1 || call.name().starts_with("aten::rrelu"))) return;
  if (!call.results().back().isTensor() || !call.results().back().toTensor().defined()) return;

  const at::Tensor drawn = call.results().back().toTensor();
  if (const at::Tensor kept = next_kept(call, owner, drawn); kept.defined()) {
    const at::Tensor here = kept.to(drawn.device(), drawn.scalar_type());
    if (!is_dropout) {
      unversioned(drawn).copy_(here);
    } else if (!here.equal(drawn)) {
      const at::Tensor factor = here.to(at::kFloat) * (kept_share > 0 ? 1 / kept_share : 0);
      call.results()[0] = (widened(input) * factor).to(input.scalar_type());
      call.results()[1] = here;
    }
  }
  if (!keeps_) return;
  const at::Tensor played = call.results().back().toTensor().detach();
  const at::ScalarType type = call.name().starts_with("aten::bernoulli") ? at::kBool : played.scalar_type();
  played_.push_back({.owner = owner, .values = played.to(at::kCPU, type, /*non_blocking=*/false, /*copy=*/true)});
}

}  // namespace ampguard::internal
