// Peers, for a Trainer that has ranks.
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <iomanip>
#include <numeric>
#include <sstream>

#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/ranks/internal/agreement.h"
#include "ampguard/ranks/internal/buffer_merge.h"
#include "ampguard/ranks/internal/gradient_reducer.h"
#include "ampguard/train/internal/peers.h"

namespace ampguard::internal {
namespace {

void check_rank_options(const Setup& setup) {
  const TrainerOptions& options = setup.options;
  check_at_least("bucket_bytes", options.bucket_bytes, 1);
  TORCH_CHECK_VALUE(options.sharded || options.wrapped.empty(), "ampguard: wrapped modules need sharded = true");
  TORCH_CHECK_VALUE(!options.sharded || setup.stepper->is_fused(),
                    "ampguard: only ampguard's SGD, Adam and AdamW can be sharded");
  const std::vector<torch::nn::Module*> modules = all_modules(setup.model);
  Tensors parameters = parameters_of(setup.optimizer);
  for (torch::nn::Module* wrapped : options.wrapped) {
    TORCH_CHECK_VALUE(std::ranges::count(modules, wrapped) > 0, "ampguard: a wrapped module is not part of the model");
    for (const at::Tensor& parameter : wrapped->parameters()) parameters.push_back(parameter);
  }
  for (const at::Tensor& parameter : parameters) {
    TORCH_CHECK_VALUE(parameter.device() == options.ranks->device(), "ampguard: this rank's device is ",
                      options.ranks->device(), ", but a parameter is on ", parameter.device());
  }
  const Sharding& earlier = setup.stepper->sharding();
  TORCH_CHECK_VALUE(
      !earlier.shards->are_split() ||
          (options.sharded && &earlier.shards->ranks() == options.ranks.get() && earlier.modules == options.wrapped),
      "ampguard: an earlier Trainer has sharded this optimizer, so another needs the same ranks, sharded "
      "and wrapped");
}

// When a node on the CPU throws, backward returns while the GPU's thread may still be in one of our hooks. That
// thread takes one task at a time, so it has left the hook once it has done another.
void wait_for_autograd_thread(at::Device device) {
  const at::AutoGradMode with_grad(true);
  if (device.is_cuda()) error_of([&] { at::ones({}, device).requires_grad_().neg().backward(); });
}

class Team final : public Peers {
 public:
  explicit Team(Setup& setup)
      : Peers(setup),
        ranks_(*setup.options.ranks),
        stepper_(*setup.stepper),
        reducer_(ranks_, setup.options.sharded, setup.options.bucket_bytes) {}

  void start() override {
    const TrainerOptions& options = setup().options;
    ranks_.meetings().together(Call::kStart, [&] { check_rank_options(setup()); });
    check_agreement(ranks_.meetings(), setup().description());
    const Tensors newcomers = meet_new_tensors();
    if (!stepper_.shards().are_split()) copy_from_first_rank(ranks_, newcomers);
    unruled_when_merged_ = unruled_buffers();
    if (stepper_.shards().are_split()) return;
    if (!options.sharded) return;
    Sharding sharding{.shards = std::make_shared<Shards>(options.ranks, options.bucket_bytes),
                      .modules = options.wrapped};
    if (!options.wrapped.empty())
      sharding.wrapped = WrappedModules::wrap(sharding.shards, setup().model, options.wrapped);
    stepper_.shard(std::move(sharding));
  }

  void compare_weights() override {
    begin_comparison();
    confirm_weights();
  }

  void confirm_weights() override {
    if (!unconfirmed_) return;
    std::exchange(unconfirmed_, std::nullopt)->compare(ranks_.meetings());
    work_since_comparison_ = 0;
  }

  at::Tensor joint_witness(const at::Tensor& own) override {
    const at::Tensor zero = at::zeros({}, at::device(ranks_.device()).dtype(at::kLong));
    const at::Tensor checksum = unconfirmed_ ? unconfirmed_->total() : zero;
    const at::Tensor mine = at::stack({own.defined() ? own.mul(0).ne(0) : zero, checksum});
    const at::Tensor all = mine.new_empty({ranks_.size(), 2});
    ranks_.collectives().all_gather(all, mine).wait_on_stream();
    const at::Tensor objects = all.ne(at::stack({zero, checksum})).any();
    return zero.to(at::kFloat).masked_fill_(objects, NAN);
  }

  // SyncBatchNorm would pass the NaNs of one rank's backward pass on to the others.
  bool can_run_ahead() const override { return !setup().shares_statistics; }

  bool begin_batch(bool has_one) override {
    struct Readiness {
      bool has_batch;
      size_t parameters;
      int64_t elements;
      size_t settings;
    };
    const Tensors all = parameters();
    Readiness mine{.has_batch = has_one, .parameters = all.size(), .elements = 0, .settings = 0};
    for (const at::Tensor& parameter : all) mine.elements += parameter.numel();
    const std::exception_ptr error = error_of([&] {
      std::ostringstream settings;
      stepper_.describe(settings << std::setprecision(kDigitsCompared));
      mine.settings = std::hash<std::string>()(settings.str());
    });
    const std::vector<Readiness> each = ranks_.meetings().meet(Call::kBatch, mine, error);
    for (size_t rank = 0; rank < each.size(); ++rank) {
      if (each[rank].parameters == each[0].parameters && each[rank].elements == each[0].elements) continue;
      throw RankError(c10::str("ampguard: rank ", rank, "'s optimizer no longer has the same parameters as rank 0's"));
    }
    const bool has_grown = all.size() != known_parameters_;
    if (has_grown || std::ranges::count(each, mine.settings, &Readiness::settings) != std::ssize(each)) {
      check_agreement(ranks_.meetings(), setup().description());
    }
    if (has_grown) copy_from_first_rank(ranks_, meet_new_tensors());
    // Every batch for a small model, and for a large one so rarely that it costs each batch about a million elements.
    constexpr int64_t kElementsEachBatch = 1 << 20;
    constexpr int64_t kElementsThatATensorCosts = 1 << 13;
    work_since_comparison_ += kElementsEachBatch;
    unconfirmed_.reset();
    if (work_since_comparison_ >= mine.elements + (std::ssize(all) * kElementsThatATensorCosts)) begin_comparison();
    const bool any_has_one = std::ranges::any_of(each, &Readiness::has_batch);
    if (!any_has_one || ranks_.device().is_cpu()) confirm_weights();
    return any_has_one;
  }

  void before_backward(const Loss& loss, bool undecided, const at::Tensor& witness) override {
    if (takes_requests()) ranks_.requests().begin_backward(loss.weight());
    // Requests come in an order that differs from rank to rank, so no bucket may come between them.
    if (wrapped() != nullptr) {
      wrapped()->before_backward(loss.mean, loss.weight(), !undecided, witness);
    } else if (!takes_requests() && reducer_.has_begun() && !undecided) {
      reducer_.send_during_backward(loss.weight());
    }
  }

  void keep_gradients(double count) override {
    ranks_.requests().end_backward();
    if (wrapped() != nullptr) wrapped()->reduce_gradients();
    kept_count_ = count;
  }

  void drop_gradients() override {
    wait_for_autograd_thread(ranks_.device());
    ranks_.requests().end_backward();
    if (wrapped() != nullptr) {
      wrapped()->end_backward();
      wrapped()->take_back_gradients();
    }
    Peers::drop_gradients();
  }

  void abandon_sending() override { reducer_.abandon(); }

  void add_to(Window& window, double count, bool closes) override {
    // Those of the last micro-batch are already under way.
    window.absorb(closes ? Tensors() : parameters(), count);
  }

  void add_pieces_to(Window& window) override {
    if (wrapped() != nullptr) window.add(wrapped()->sums_for(parameters()));
  }

  void forget_pieces() override {
    if (wrapped() != nullptr) wrapped()->forget_sums();
  }

  StepResult step(const Window& closing) override {
    if (!reducer_.has_begun()) {
      reducer_.begin(unwrapped_parameters(), closing.sums);
      reducer_.send_the_rest(0);
    }
    Tensors sums = reducer_.collect();
    const std::vector<double> counts = ranks_.meetings().meet(Call::kStep, closing.total_count);
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);

    Shards& shards = stepper_.shards();
    Tensors stepped;  // the parameters, or this rank's pieces of them
    Tensors to_spread;
    stepper_.decide_with(&ranks_);
    const OnExit tidy_up([&] {
      stepper_.decide_with(nullptr);
      clear_gradients(stepped);
    });

    std::optional<BufferMerge> merge;
    StepResult step = step_everywhere([&] {
      const Tensors all = parameters();
      stepped = shards.pieces_of(all);
      for (size_t index = 0; index < all.size(); ++index) {
        if (is_wrapped(all[index]) && index < closing.sums.size()) sums[index] = closing.sums[index];
        stepped[index].mutable_grad() = sums[index];
        if (sums[index].defined() && !shards.is_hollow(all[index])) to_spread.push_back(all[index]);
      }
      const double count = total > 0 ? total : 1;
      setup().show_gradients(stepped, count, closing.only_if_finite);
      // Before the step, so that one wait serves both.
      merge.emplace(ranks_, setup().buffer_rules,
                    closing.buffers_at_start ? closing.buffers_at_start->saved() : Tensors());
      if (ranks_.meetings().on_any_rank(Call::kStep, unruled_buffers() != unruled_when_merged_))
        merge->refuse_differences(counts);
      return setup().step(count, closing.only_if_finite);
    });
    if (step.non_finite_elements() > 0 || !step.applied()) return step;
    shards.spread(to_spread);
    // A write that the host could not see is refused only now, when the step has been taken.
    OnExit on_error([&] { stepper_.step_was_torn() = true; });
    merge->run(counts);
    on_error.release();
    unruled_when_merged_ = unruled_buffers();
    return step;
  }

  void merge_buffers(const Tensors& before, const std::vector<double>& weights) override {
    BufferMerge(ranks_, setup().buffer_rules, before).run(weights);
  }

  Tensors fold(Window& window) override {
    if (window.batches == 0) return {};
    GradientReducer reducer(ranks_, /*scatter=*/false, setup().options.bucket_bytes);
    reducer.begin(unwrapped_parameters(), window.sums);
    reducer.send_the_rest(0);
    Tensors sums = reducer.collect();
    const Tensors all = parameters();
    window.sums.resize(all.size());
    for (size_t index = 0; index < all.size(); ++index) {
      at::Tensor& mine = window.sums[index];
      if (!is_wrapped(all[index])) {
        mine = ranks_.rank() == 0 ? sums[index] : at::Tensor();
      } else if (mine.defined()) {
        sums[index] = stepper_.shards().join_to_save(mine, all[index].sizes());
      }
    }
    return sums;
  }

  void unfold(Window& window) const override {
    const Tensors all = parameters();
    for (size_t index = 0; index < window.sums.size(); ++index) {
      at::Tensor& sum = window.sums[index];
      if (sum.defined() && is_wrapped(all[index])) {
        sum = stepper_.shards().cut(sum.to_dense());
      } else if (ranks_.rank() > 0) {
        sum.reset();
      }
    }
  }

 protected:
  void run_pass(const std::function<void()>& work, const Meet& meet, const Window* closing) override {
    kept_count_ = 0;
    if (closing != nullptr) reducer_.begin(unwrapped_parameters(), closing->sums);
    OnExit on_error([&] { reducer_.abandon(); });
    if (wrapped() != nullptr) wrapped()->begin_pass();
    if (takes_requests()) {
      ranks_.requests().begin_pass(
          wrapped() != nullptr ? Requests::ServeUnit(std::bind_front(&WrappedModules::serve, wrapped())) : nullptr);
    }
    const std::exception_ptr error = error_of(work);
    if (error) wait_for_autograd_thread(ranks_.device());
    if (wrapped() != nullptr) wrapped()->end_backward();
    if (takes_requests()) ranks_.requests().end_pass();
    if (wrapped() != nullptr) wrapped()->end_pass();
    if (closing != nullptr) reducer_.send_the_rest(error ? 0 : kept_count_);
    meet(error);
    on_error.release();
  }

 private:
  void begin_comparison() {
    auto names = names_in(setup().model);
    NamedTensors whole;
    for (int index = 0; const at::Tensor& parameter : unwrapped_parameters()) {
      const std::string number = c10::str("parameter ", index++);
      if (parameter.defined()) whole.insert(names.try_emplace(identity_of(parameter), number).first->second, parameter);
    }
    const auto each = ranks_.meetings().meet(Call::kBatch, whole.size());
    if (std::ranges::count(each, whole.size()) != std::ssize(each))
      check_agreement(ranks_.meetings(), setup().description());
    unconfirmed_.emplace(whole, ranks_.device());
  }

  // Our optimizers meet before they write. One of torch::optim's may throw on one rank when the others have stepped.
  StepResult step_everywhere(const std::function<StepResult()>& take_step) {
    std::vector<StepResult> step;
    try {
      ranks_.meetings().together(Call::kStep, [&] { step.push_back(take_step()); });
    } catch (...) {
      bool& torn = stepper_.step_was_torn();
      torn = torn || !step.empty();
      error_of([&] { torn = ranks_.meetings().on_any_rank(Call::kStep, torn); });
      throw;
    }
    return step.front();
  }

  // The parameters and buffers that have come since the last call, and so may differ between the ranks.
  Tensors meet_new_tensors() {
    Tensors all = setup().model.parameters();
    for (const Tensors& more : {parameters(), setup().model.buffers()}) all.insert(all.end(), more.begin(), more.end());
    known_parameters_ = parameters().size();
    return distinct(distinct(all, std::exchange(known_, all)), setup().local_buffers().values());
  }

  // The memory of each buffer that has no rule, and its count of writes.
  using Writes = std::vector<std::pair<const void*, int64_t>>;
  Writes unruled_buffers() const {
    Writes writes;
    for (const RuledBuffer& buffer : setup().buffer_rules.buffers()) {
      if (buffer.is_guess && buffer.tensor.has_storage() && !buffer.tensor.is_inference())
        writes.emplace_back(identity_of_memory(buffer.tensor), version_of(buffer.tensor));
    }
    return writes;
  }

  Tensors parameters() const { return parameters_of(setup().optimizer); }
  WrappedModules* wrapped() const { return stepper_.sharding().wrapped.get(); }
  bool takes_requests() const { return wrapped() != nullptr || setup().shares_statistics; }
  bool is_wrapped(const at::Tensor& parameter) const { return wrapped() != nullptr && wrapped()->owns(parameter); }

  // With an undefined tensor in the place of each wrapped one.
  Tensors unwrapped_parameters() const {
    Tensors all = parameters();
    for (at::Tensor& parameter : all) {
      if (is_wrapped(parameter)) parameter.reset();
    }
    return all;
  }

  Ranks& ranks_;
  Stepper& stepper_;
  GradientReducer reducer_;
  double kept_count_ = 0;
  Tensors known_;  // held, so that their addresses are not reused
  size_t known_parameters_ = 0;
  int64_t work_since_comparison_ = 0;
  std::optional<WeightCheck> unconfirmed_;
  Writes unruled_when_merged_;
};

}  // namespace

std::unique_ptr<Peers> Peers::of(Setup& setup) {
  return setup.options.ranks ? std::make_unique<Team>(setup) : std::make_unique<Peers>(setup);
}

}  // namespace ampguard::internal
