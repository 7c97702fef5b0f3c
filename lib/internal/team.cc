#include "ampguard/internal/team.h"

#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "ampguard/internal/agreement.h"
#include "ampguard/internal/buffer_merge.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/fused_optimizer.h"
#include "ampguard/internal/modules.h"
#include "ampguard/internal/on_exit.h"
#include "ampguard/internal/stock_optimizer.h"

namespace ampguard::internal {
namespace {

void check_rank_options(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const TrainerOptions& options) {
  check_at_least("bucket_bytes", options.bucket_bytes, 1);
  TORCH_CHECK_VALUE(options.sharded || options.wrapped.empty(), "ampguard: wrapped modules need sharded = true");
  const FusedOptimizer* fused = FusedOptimizer::behind(optimizer);
  TORCH_CHECK_VALUE(!options.sharded || fused != nullptr,
                    "ampguard: only ampguard's SGD, Adam and AdamW can be sharded");
  const std::vector<torch::nn::Module*> modules = all_modules(model);
  Tensors parameters = parameters_of(optimizer);
  for (torch::nn::Module* wrapped : options.wrapped) {
    TORCH_CHECK_VALUE(std::ranges::count(modules, wrapped) > 0, "ampguard: a wrapped module is not part of the model");
    for (const at::Tensor& parameter : wrapped->parameters()) parameters.push_back(parameter);
  }
  for (const at::Tensor& parameter : parameters) {
    TORCH_CHECK_VALUE(parameter.device() == options.ranks->device(), "ampguard: this rank's device is ",
                      options.ranks->device(), ", but a parameter is on ", parameter.device());
  }
  if (fused == nullptr || !fused->sharding()) return;
  TORCH_CHECK_VALUE(options.sharded && &fused->sharding()->shards->ranks() == options.ranks.get() &&
                        fused->sharding()->modules == options.wrapped,
                    "ampguard: an earlier Trainer has sharded this optimizer, so another needs the same ranks, sharded "
                    "and wrapped");
}

void copy_from_first_rank(Ranks& ranks, const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided) continue;
    const at::Tensor values = tensor.detach().to(ranks.device()).contiguous();
    ranks.collectives().broadcast(values, 0).wait();
    if (values.const_data_ptr() != tensor.const_data_ptr()) overwrite_buffer(tensor, values);
  }
}

// When a node on the CPU throws, backward returns while the GPU's thread may still be in one of our hooks. That
// thread takes one task at a time, so it has left the hook once it has done another.
void wait_for_autograd_thread(at::Device device) {
  const at::AutoGradMode with_grad(true);
  if (device.is_cuda()) error_of([&] { at::ones({}, device).requires_grad_().neg().backward(); });
}

}  // namespace

Team::Team(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const TrainerOptions& options,
           const GradScalerOptions& scaler)
    : model_(model),
      optimizer_(optimizer),
      ranks_(options.ranks),
      bucket_bytes_(options.bucket_bytes),
      reducer_(*ranks_, options.sharded, options.bucket_bytes) {
  meetings().together(Call::kStart, [&] {
    check_rank_options(model, optimizer, options);
    return Note{};
  });
  check_agreement(model, optimizer, options, scaler);

  FusedOptimizer* fused = FusedOptimizer::behind(optimizer);
  if (fused == nullptr || !fused->sharding()) {
    Tensors everything = model.parameters();
    for (const auto& item : parameters_outside(model, optimizer)) everything.push_back(item);
    for (const at::Tensor& buffer : model.buffers()) everything.push_back(buffer);
    copy_from_first_rank(*ranks_, everything);
    if (options.sharded) shard(options);
  }
  if (!options.sharded) return;
  shards_ = fused->sharding()->shards;
  wrapped_ = fused->sharding()->wrapped;
}

void Team::shard(const TrainerOptions& options) {
  FusedOptimizer::Sharding sharding{.shards = std::make_shared<Shards>(ranks_, bucket_bytes_),
                                    .modules = options.wrapped};
  if (!options.wrapped.empty()) sharding.wrapped = WrappedModules::wrap(sharding.shards, model_, options.wrapped);
  FusedOptimizer::behind(optimizer_)->shard(std::move(sharding));
}

Tensors Team::unwrapped_parameters() const {
  Tensors parameters = parameters_of(optimizer_);
  for (at::Tensor& parameter : parameters) {
    if (is_wrapped(parameter)) parameter.reset();
  }
  return parameters;
}

bool Team::begin_batch(bool has_one) {
  const Tensors parameters = parameters_of(optimizer_);
  double elements = 0;
  for (const at::Tensor& parameter : parameters) elements += static_cast<double>(parameter.numel());
  const std::vector<Note> notes =
      meetings().meet(Call::kBatch, {has_one ? 1.0 : 0.0, static_cast<double>(parameters.size()), elements});
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    if (notes[rank][1] == notes[0][1] && notes[rank][2] == notes[0][2]) continue;
    throw RankError(c10::str("ampguard: rank ", rank, "'s optimizer no longer has the same parameters as rank 0's"));
  }
  return std::ranges::any_of(notes, [](const Note& note) { return note[0] != 0; });
}

std::vector<Note> Team::pass(Call call, const std::function<Note()>& work, Window* window, bool closes) {
  kept_count_ = 0;
  if (closes) reducer_.begin(unwrapped_parameters(), window->sums);
  OnExit on_error([&] { reducer_.abandon(); });
  if (wrapped_) wrapped_->begin_pass();
  Note note = {};
  const std::exception_ptr error = error_of([&] { note = work(); });
  if (error) wait_for_autograd_thread(ranks_->device());
  std::unordered_map<const void*, at::Tensor> reduced;
  if (wrapped_) reduced = wrapped_->end_pass();
  if (closes) reducer_.send_the_rest(error ? 0 : kept_count_);
  std::vector<Note> notes = meetings().meet(call, note, error);
  on_error.release();

  if (window == nullptr || reduced.empty()) return notes;
  const Tensors parameters = parameters_of(optimizer_);
  window->sums.resize(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto found = reduced.find(parameters[index].unsafeGetTensorImpl());
    at::Tensor& sum = window->sums[index];
    if (found != reduced.end()) sum = sum.defined() ? sum.add_(found->second) : found->second;
  }
  return notes;
}

void Team::before_backward(const Loss& loss, bool undecided) {
  // Wrapped modules' collectives come in an order that differs from rank to rank, so no bucket may come between them.
  if (wrapped_) {
    wrapped_->before_backward(loss.mean, loss.count, !undecided);
  } else if (reducer_.has_begun() && !undecided) {
    reducer_.send_during_backward(loss.count);
  }
}

void Team::keep_gradients(int64_t count) {
  if (wrapped_) wrapped_->reduce_gradients();
  kept_count_ = count;
}

StepResult Team::step(GradScaler& scaler, const Window& closing) {
  if (!reducer_.has_begun()) {
    reducer_.begin(unwrapped_parameters(), closing.sums);
    reducer_.send_the_rest(0);
  }
  Tensors sums = reducer_.collect();
  std::vector<double> counts;
  int64_t total = 0;
  for (const Note& note : meetings().meet(Call::kStep, {static_cast<double>(closing.total_count)})) {
    total += static_cast<int64_t>(counts.emplace_back(note[0]));
  }

  const Tensors parameters = parameters_of(optimizer_);
  Tensors stepped;  // the parameters, or this rank's pieces of them
  Tensors to_spread;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& parameter = parameters[index];
    if (is_wrapped(parameter) && index < closing.sums.size()) sums[index] = closing.sums[index];
    stepped.emplace_back(shards_ ? shards_->piece_of(parameter) : parameter).mutable_grad() = sums[index];
    if (shards_ && sums[index].defined() && !shards_->is_hollow(parameter)) to_spread.push_back(parameter);
  }
  FusedOptimizer* fused = FusedOptimizer::behind(optimizer_);
  if (fused != nullptr) fused->decide_with(&ranks_->collectives());
  const OnExit tidy_up([&] {
    if (fused != nullptr) fused->decide_with(nullptr);
    clear_gradients(stepped);
  });

  StepResult step = scaler.step(optimizer_, std::max<int64_t>(total, 1));
  if (step.non_finite_elements() > 0 || !step.applied()) return step;
  if (shards_) shards_->spread(to_spread);
  merge_buffers(*ranks_, model_.buffers(), closing.buffers_at_start ? closing.buffers_at_start->saved() : Tensors(),
                counts);
  return step;
}

Tensors Team::fold(Window& window) {
  if (window.batches == 0) return {};
  GradientReducer reducer(*ranks_, /*scatter=*/false, bucket_bytes_);
  reducer.begin(unwrapped_parameters(), window.sums);
  reducer.send_the_rest(0);
  Tensors sums = reducer.collect();
  const Tensors parameters = parameters_of(optimizer_);
  window.sums.resize(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    at::Tensor& mine = window.sums[index];
    if (!is_wrapped(parameters[index])) {
      mine = ranks_->rank() == 0 ? sums[index] : at::Tensor();
    } else if (mine.defined()) {
      const at::Tensor whole = shards_->join(mine, parameters[index].sizes());
      if (ranks_->rank() == 0) sums[index] = whole.cpu();
    }
  }
  return sums;
}

void Team::unfold(Window& window) const {
  const Tensors parameters = parameters_of(optimizer_);
  for (size_t index = 0; index < window.sums.size(); ++index) {
    at::Tensor& sum = window.sums[index];
    if (sum.defined() && is_wrapped(parameters[index])) {
      sum = shards_->cut(sum.to_dense());
    } else if (ranks_->rank() > 0) {
      sum.reset();
    }
  }
}

}  // namespace ampguard::internal
