// Peers, for a Trainer that has ranks.
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>

#include <sstream>

#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/on_exit.h"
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

std::string first_difference(const std::string& mine, const std::string& first, int rank) {
  std::istringstream my_lines(mine);
  std::istringstream first_lines(first);
  for (std::string my_line, first_line; my_lines || first_lines;) {
    if (!std::getline(my_lines, my_line)) my_line = "nothing more";
    if (!std::getline(first_lines, first_line)) first_line = "nothing more";
    if (my_line != first_line) return c10::str("rank ", rank, " has ", my_line, ", where rank 0 has ", first_line);
  }
  return "";
}

void check_agreement(Meetings& meetings, const std::string& mine) {
  const std::string first = meetings.share(meetings.rank() == 0 ? mine : "").front();
  for (const std::string& difference : meetings.share(first_difference(mine, first, meetings.rank()))) {
    if (!difference.empty()) throw RankError("ampguard: the ranks cannot train together: " + difference);
  }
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
    if (stepper_.shards().are_split()) return;
    torch::nn::Module& model = setup().model;
    for (const Tensors& tensors : {model.parameters(), parameters_outside(model, setup().optimizer), model.buffers()}) {
      copy_from_first_rank(ranks_, tensors);
    }
    if (!options.sharded) return;
    Sharding sharding{.shards = std::make_shared<Shards>(options.ranks, options.bucket_bytes),
                      .modules = options.wrapped};
    if (!options.wrapped.empty()) sharding.wrapped = WrappedModules::wrap(sharding.shards, model, options.wrapped);
    stepper_.shard(std::move(sharding));
  }

  bool begin_batch(bool has_one) override {
    struct Readiness {
      bool has_batch;
      size_t parameters;
      int64_t elements;
    };
    const Tensors all = parameters();
    Readiness mine{.has_batch = has_one, .parameters = all.size(), .elements = 0};
    for (const at::Tensor& parameter : all) mine.elements += parameter.numel();
    const std::vector<Readiness> each = ranks_.meetings().meet(Call::kBatch, mine);
    for (size_t rank = 0; rank < each.size(); ++rank) {
      if (each[rank].parameters == each[0].parameters && each[rank].elements == each[0].elements) continue;
      throw RankError(c10::str("ampguard: rank ", rank, "'s optimizer no longer has the same parameters as rank 0's"));
    }
    return std::ranges::any_of(each, &Readiness::has_batch);
  }

  void before_backward(const Loss& loss, bool undecided) override {
    // Wrapped modules' collectives come in an order that differs from rank to rank, so no bucket may come between them.
    if (wrapped() != nullptr) {
      wrapped()->before_backward(loss.mean, loss.count, !undecided);
    } else if (reducer_.has_begun() && !undecided) {
      reducer_.send_during_backward(loss.count);
    }
  }

  void keep_gradients(int64_t count) override {
    if (wrapped() != nullptr) wrapped()->reduce_gradients();
    kept_count_ = count;
  }

  void add_to(Window& window, int64_t count, bool closes) override {
    // Those of the last micro-batch are already under way.
    window.absorb(closes ? Tensors() : parameters(), count);
  }

  StepResult step(const Window& closing) override {
    if (!reducer_.has_begun()) {
      reducer_.begin(unwrapped_parameters(), closing.sums);
      reducer_.send_the_rest(0);
    }
    Tensors sums = reducer_.collect();
    struct Contribution {
      int64_t count;
    };
    std::vector<double> counts;
    int64_t total = 0;
    for (const Contribution& each : ranks_.meetings().meet(Call::kStep, Contribution{closing.total_count})) {
      total += static_cast<int64_t>(counts.emplace_back(each.count));
    }

    Shards& shards = stepper_.shards();
    Tensors stepped;  // the parameters, or this rank's pieces of them
    Tensors to_spread;
    for (const at::Tensor& parameter : parameters()) {
      const size_t index = stepped.size();
      if (is_wrapped(parameter) && index < closing.sums.size()) sums[index] = closing.sums[index];
      stepped.emplace_back(shards.piece_of(parameter)).mutable_grad() = sums[index];
      if (sums[index].defined() && !shards.is_hollow(parameter)) to_spread.push_back(parameter);
    }
    stepper_.decide_with(&ranks_.collectives());
    const OnExit tidy_up([&] {
      stepper_.decide_with(nullptr);
      clear_gradients(stepped);
    });

    StepResult step = setup().scaler.step(setup().optimizer, std::max<int64_t>(total, 1));
    if (step.non_finite_elements() > 0 || !step.applied()) return step;
    shards.spread(to_spread);
    merge_buffers(closing.buffers_at_start ? closing.buffers_at_start->saved() : Tensors(), counts);
    return step;
  }

  void merge_buffers(const Tensors& before, const std::vector<double>& weights) override {
    internal::merge_buffers(ranks_, setup().model.buffers(), before, weights);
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
        sums[index] = setup().whole_to_save(mine, all[index]);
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
  void run_pass(const std::function<void()>& work, const Meet& meet, Window* window, bool closes) override {
    kept_count_ = 0;
    if (closes) reducer_.begin(unwrapped_parameters(), window->sums);
    OnExit on_error([&] { reducer_.abandon(); });
    if (wrapped() != nullptr) wrapped()->begin_pass();
    const std::exception_ptr error = error_of(work);
    if (error) wait_for_autograd_thread(ranks_.device());
    std::unordered_map<const void*, at::Tensor> reduced;
    if (wrapped() != nullptr) reduced = wrapped()->end_pass();
    if (closes) reducer_.send_the_rest(error ? 0 : kept_count_);
    meet(error);
    on_error.release();

    if (window == nullptr || reduced.empty()) return;
    const Tensors all = parameters();
    window->sums.resize(all.size());
    for (size_t index = 0; index < all.size(); ++index) {
      const auto found = reduced.find(identity_of(all[index]));
      at::Tensor& sum = window->sums[index];
      if (found != reduced.end()) sum = sum.defined() ? sum.add_(found->second) : found->second;
    }
  }

 private:
  Tensors parameters() const { return parameters_of(setup().optimizer); }
  WrappedModules* wrapped() const { return stepper_.sharding().wrapped.get(); }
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
  int64_t kept_count_ = 0;
};

}  // namespace

std::unique_ptr<Peers> Peers::of(Setup& setup) {
  return setup.options.ranks ? std::make_unique<Team>(setup) : std::make_unique<Peers>(setup);
}

}  // namespace ampguard::internal
