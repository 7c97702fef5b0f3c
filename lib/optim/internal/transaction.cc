#include "ampguard/optim/internal/transaction.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "kernels/tables.h"

namespace ampguard::internal {

namespace {

template <class Row>
void send_if_changed(at::Device device, std::span<const Row> rows, std::vector<Row>& sent, at::Tensor& table) {
  const bool fits = table.defined() && table.device() == device && sent.size() == rows.size();
  // std::ranges::equal would compare byte by byte.
  if (fits && (rows.empty() || std::memcmp(rows.data(), sent.data(), rows.size_bytes()) == 0)) return;
  if (!fits) table = allocate_bytes(device, rows.size_bytes());
  upload(table, rows.data(), rows.size_bytes());
  sent.assign(rows.begin(), rows.end());
}

}  // namespace

at::Tensor real_view_of(const at::Tensor& gradient) {
  const at::Tensor values = gradient.is_sparse() ? unmerged_values(gradient) : gradient;
  return values.is_complex() ? at::view_as_real(values) : values;
}

void StepTables::send(at::Device device, std::span<const kernels::TensorSlot> tensors,
                      std::span<const kernels::GroupRule> groups) {
  constexpr auto kSize = &kernels::TensorSlot::size;
  const bool has_same_chunks = device_ == device && std::ranges::equal(tensors_, tensors, {}, kSize, kSize);
  device_.reset();  // An allocation that fails below is then tried again by the next call.
  send_if_changed(device, tensors, tensors_, tensor_table_);
  send_if_changed(device, groups, groups_, group_table_);
  if (!has_same_chunks) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(tensors);
    chunk_count_ = static_cast<int32_t>(chunks.size());
    chunk_table_ = allocate_bytes(device, std::span(chunks).size_bytes());
    upload(chunk_table_, chunks.data(), std::span(chunks).size_bytes());
    partials_ = allocate_bytes(device, chunks.size() * sizeof(kernels::Partial));
    coefficients_ = allocate_bytes(device, tensors.size() * sizeof(kernels::Coefficients));
  }
  device_ = device;
}

void StepTables::send_group(size_t index, const kernels::GroupRule& rule) {
  if (index >= groups_.size()) return;
  constexpr int64_t kRow = sizeof(rule);
  record_stream(group_table_, current_stream(group_table_.device()));
  upload(group_table_.narrow(0, static_cast<int64_t>(index) * kRow, kRow), &rule, kRow);
  groups_[index] = rule;
}

kernels::Step StepTables::step_on(c10::Stream stream) const {
  return {.tensors = address_for<kernels::TensorSlot>(tensor_table_, stream),
          .chunks = address_for<kernels::Chunk>(chunk_table_, stream),
          .groups = address_for<kernels::GroupRule>(group_table_, stream),
          .tensor_count = static_cast<int32_t>(tensors_.size()),
          .chunk_count = chunk_count_,
          .partials = address_for<kernels::Partial>(partials_, stream),
          .coefficients = address_for<kernels::Coefficients>(coefficients_, stream),
          .policy = {}};
}

const Transaction::Captured& Transaction::capture(const ScaleInputs& inputs) {
  Captured run{.tables = {}, .inputs = inputs, .decision = nullptr};
  beside_capture(inputs.device, [&] {
    run.tables.send(inputs.device, tensors, groups);
    run.decision =
        DeviceDecision(inputs.device, kernels::Decision{}, names, inputs.max_overflows_at_floor).as_graph_output();
  });
  run.graph.add_captured(inputs.device);
  std::erase_if(captured_, [](const Captured& earlier) { return !earlier.graph.any_alive(); });
  return captured_.emplace_back(std::move(run));
}

bool Transaction::is_in_graphs() const {
  return std::ranges::any_of(captured_, [](const Captured& run) { return run.graph.any_alive(); });
}

void Transaction::send_to_graphs(size_t group, const kernels::GroupRule& rule) {
  for (Captured& run : captured_) {
    if (run.graph.any_alive()) run.tables.send_group(group, rule);
  }
}

void Transaction::refuse_while_in_graphs(const char* change) const {
  TORCH_CHECK(std::ranges::none_of(captured_, [](const Captured& run) { return run.graph.any_alive_after_sync(); }),
              "ampguard: ", change,
              " is refused while a CUDA graph holds this optimizer's step, because its replays could not follow. Reset "
              "the graph first, and capture it again afterwards.");
}

void Transaction::refuse_moved_weights() const {
  const auto is_in_place = [](const kernels::TensorSlot& then, const kernels::TensorSlot& now) {
    return then.master == nullptr || now.master == nullptr || (then.master == now.master && then.narrow == now.narrow);
  };
  for (const Captured& run : captured_) {
    if (run.graph.any_alive() && run.tables.tensors().size() == tensors.size() &&
        !std::ranges::equal(run.tables.tensors(), tensors, is_in_place)) {
      refuse_while_in_graphs("a step after a move of the weights");
    }
  }
}

void Transaction::make_latest_copy(const ScaleInputs& inputs) {
  if (latest_copy_ && latest_copy_->device() == inputs.device) return;
  const auto make = [&] { latest_copy_ = std::make_shared<const DeviceDecision>(inputs.device, kernels::Decision{}); };
  capture_on(inputs.device) != 0 ? beside_capture(inputs.device, make) : make();
}

SharedDecision Transaction::run(const ScaleInputs& inputs, const std::optional<UpdateInputs>& update) {
  const c10::DeviceGuard on_device(inputs.device);
  kernels::Backend& backend = backend_for(inputs.device);
  const c10::Stream stream = current_stream(inputs.device);

  refuse_moved_weights();
  make_latest_copy(inputs);
  for (size_t index = 0; index < inputs.found_inf.size(); ++index) {
    const FoundInfBuffer* buffer = inputs.found_inf[index];
    if (buffer == nullptr || tensors.at(index).gradient == nullptr) continue;
    tensors[index].found_inf_count = buffer->count;
    tensors[index].found_inf = address_for<kernels::FoundInf>(buffer->bytes, stream);
  }
  const Captured* captured = capture_on(inputs.device) != 0 ? &capture(inputs) : nullptr;
  if (captured == nullptr) tables_.send(inputs.device, tensors, groups);
  SharedDecision decision =
      captured != nullptr ? captured->decision
                          : std::make_shared<const DeviceDecision>(inputs.device, names, inputs.max_overflows_at_floor);
  kernels::Step step = (captured != nullptr ? captured->tables : tables_).step_on(stream);
  step.decision = decision->address(stream);
  step.latest = latest_copy_->address(stream);
  step.scale = &inputs.scale->address(stream)->next;
  step.pending = inputs.pending ? &inputs.pending->address(stream)->next : nullptr;
  step.earlier = inputs.earlier ? inputs.earlier->address(stream) : nullptr;
  step.policy = inputs.policy;
  step.spikes = inputs.spikes;
  step.divisor = inputs.divisor;
  step.already_unscaled = inputs.already_unscaled;
  step.has_gradient = std::ranges::any_of(tensors, [](const auto& tensor) { return tensor.gradient != nullptr; });
  step.keeps_squares = inputs.keeps_squares;
  if (update) {
    step.progress = address_for<kernels::Progress>(update->progress, stream);
    step.max_norm = update->max_norm;
    step.max_value = static_cast<float>(update->max_value);
    step.one_minus_ema_decay = static_cast<float>(update->one_minus_ema_decay);
  }

  const kernels::Context context = context_for(stream);
  backend.measure(step, context);
  // A trial decision goes into `bytes`, and leaves the counts and the history of spikes as they are.
  const auto decide_on_trial = [&](const at::Tensor& bytes) {
    kernels::Step trial = step;
    trial.progress = nullptr;
    trial.latest = nullptr;
    trial.spikes = {};
    trial.decision = address_for<kernels::Decision>(bytes, stream);
    backend.decide(trial, context);
    return trial;
  };
  // This is allocated before the ranks meet, so that none can fail between two of their collectives.
  const at::Tensor for_directions =
      update && update->orthogonalize ? allocate_bytes(inputs.device, sizeof(kernels::Decision)) : at::Tensor();
  at::Tensor all_decisions;
  if (update && update->exchange_decisions) {
    const at::Tensor local = allocate_bytes(inputs.device, sizeof(kernels::Decision));
    decide_on_trial(local);
    all_decisions = update->exchange_decisions(local);
    step.shard_decisions = address_for<kernels::Decision>(all_decisions, stream);
    step.shard_count = static_cast<int64_t>(all_decisions.nbytes() / sizeof(kernels::Decision));
  }
  if (update && update->orthogonalize) {
    backend.direct(decide_on_trial(for_directions), context);
    update->orthogonalize();
  }
  backend.decide(step, context);
  if (update) backend.commit(step, context);
  latest_ = is_in_graphs() ? latest_copy_->as_graph_output(*decision) : decision;
  return decision;
}

SharedDecision Transaction::check(const Tensors& parameters, const SharedNames& their_names,
                                  const ScaleInputs& inputs) {
  const at::NoGradGuard no_grad;
  // The kernel reads each gradient as one dense block of fp32, in any order.
  Tensors blocks;
  std::vector<std::pair<at::Tensor, at::Tensor>> conversions;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    at::Tensor& block = blocks.emplace_back();
    if (!gradient.defined()) continue;
    block = real_view_of(gradient.is_sparse() ? gradient.coalesce() : gradient.resolve_conj()).to(inputs.device);
    if (block.scalar_type() == at::kFloat && block.is_non_overlapping_and_dense()) continue;
    block = conversions.emplace_back(at::empty_like(block, at::kFloat), block).first;
  }
  update_coalesced(conversions, [](const at::Tensor& block, const at::Tensor& values) { block.copy_(values); });

  const c10::Stream stream = current_stream(inputs.device);
  names = their_names;
  tensors.clear();
  for (const at::Tensor& block : blocks) {
    kernels::TensorSlot& slot = tensors.emplace_back();
    if (!block.defined()) continue;
    record_stream(block, stream);
    slot.gradient = block.const_data_ptr();
    slot.size = block.numel();
  }
  return run(inputs, std::nullopt);
}

}  // namespace ampguard::internal
