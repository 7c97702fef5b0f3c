#include "ampguard/nn/data_parallel.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/thread_pool.h>

#include <future>
#include <unordered_set>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/random_state.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/nn/internal/observe_calls.h"
#include "ampguard/nn/internal/replica_set.h"
#include "ampguard/nn/internal/scatter_gather.h"

namespace ampguard {
namespace {

// Runs `forward`, and throws if it gave an RNN or an attention layer a time axis as long as the replica's `rows`.
// LibTorch's layers take time first by default, so a split on axis 0 has then cut each sequence apart.
void refuse_a_split_along_time(const torch::nn::Module& replica, int64_t rows, const std::function<void()>& forward) {
  std::unordered_set<const void*> attention_weights;
  for (const auto& item : replica.named_parameters()) {
    if (item.key().ends_with("in_proj_weight") || item.key().ends_with("q_proj_weight"))
      attention_weights.insert(internal::identity_of_memory(*item));
  }
  std::optional<std::vector<int64_t>> suspect;
  const auto note_sequences = [&](const at::RecordFunction& call) {
    const std::string_view op = call.name();
    const bool is_rnn = op == "aten::lstm" || op == "aten::gru" || op == "aten::rnn_tanh" || op == "aten::rnn_relu";
    if (!is_rnn && op != "aten::linear" && op != "aten::matmul") return;
    const auto inputs = call.inputs();
    // Packed sequences have two axes, and their lengths say which rows are whose.
    const at::Tensor& sequences = inputs[0].toTensor();
    if (sequences.dim() != 3) return;
    const bool takes_time_first =
        is_rnn ? !inputs.back().toBool()
               : inputs[1].toTensor().has_storage() &&
                     attention_weights.contains(internal::identity_of_memory(inputs[1].toTensor()));
    // Where both axes are that long, a model that has swapped them shows it in the strides.
    const bool is_swapped = sequences.size(1) == rows && sequences.stride(0) < sequences.stride(1);
    if (takes_time_first && sequences.size(0) == rows && !is_swapped) suspect = sequences.sizes().vec();
  };
  internal::observe_calls<at::RecordScope::FUNCTION>(note_sequences, forward);
  TORCH_CHECK_VALUE(
      !suspect, "ampguard: DataParallel would split the batch along time. It splits axis 0 by default, which ",
      "gave a replica ", rows, " rows, and a layer that takes time first was then given ", at::IntArrayRef(*suspect),
      ". Name the batch axes in the options `inputs` and `outputs`, as {.axis = 1} or {.axis = 0}.");
}

}  // namespace

struct DataParallel::Impl {
  Impl(torch::nn::Module& original, DataParallelOptions given)
      : model(original), replicas(original, given.buffers), options(std::move(given)) {}

  std::vector<Tensors> run_in_parallel(const std::vector<Tensors>& inputs,
                                       std::vector<internal::WriteWatch::Storages>& written) {
    const bool checks_time_axis = options.inputs.empty() && inputs.size() > 1 && !has_checked_time_axis;
    const auto run = [&](size_t replica) {
      const internal::WriteWatch watch(written[replica]);
      const internal::GeneratorLock lock(generator_mutexes.at(devices[replica]));
      // The first split shows how the model reads its input. The first replica has the most rows.
      if (replica > 0 || !checks_time_axis) return forwards[replica](inputs[replica]);
      const int64_t rows = std::ranges::find_if(inputs[0], &at::Tensor::defined)->size(0);
      Tensors outputs;
      refuse_a_split_along_time(replicas.first(), rows, [&] { outputs = forwards[0](inputs[0]); });
      has_checked_time_axis = true;
      return outputs;
    };
    const at::ThreadLocalState callers_state;
    const bool caching_casts = at::autocast::is_autocast_cache_enabled();  // ThreadLocalState leaves this flag out.
    std::vector<std::future<Tensors>> others;
    others.reserve(inputs.size());
    const internal::ScopeGuard wait_even_on_error([&] {
      for (const std::future<Tensors>& other : others) {
        if (other.valid()) other.wait();
      }
    });
    for (size_t replica = 1; replica < inputs.size(); ++replica) {
      const c10::Stream stream = internal::current_stream(devices[replica]);
      auto task = std::make_shared<std::packaged_task<Tensors()>>([&, replica, stream] {
        const at::ThreadLocalStateGuard as_the_caller(callers_state);
        at::autocast::set_autocast_cache_enabled(caching_casts);
        const c10::StreamGuard on_stream(stream);
        return run(replica);
      });
      others.push_back(task->get_future());
      workers[replica - 1]->run([task] { (*task)(); });
    }
    const c10::DeviceGuard on_device(devices.front());
    std::vector<Tensors> outputs = {run(0)};
    for (std::future<Tensors>& other : others) outputs.push_back(other.get());
    return outputs;
  }

  Tensors forward(const internal::Scattered& scattered) {
    replicas.refresh(scattered.inputs.size());
    std::vector<internal::WriteWatch::Storages> written(scattered.inputs.size());
    Tensors outputs = internal::gather(run_in_parallel(scattered.inputs, written), options.outputs, scattered.shares,
                                       options.output_device.value_or(devices.front()));
    replicas.merge_weights(written);
    replicas.merge_buffers(scattered.shares, written);
    return outputs;
  }

  torch::nn::Module& model;
  internal::ReplicaSet replicas;
  DataParallelOptions options;
  std::vector<at::Device> devices;
  std::vector<std::function<Tensors(const Tensors&)>> forwards;
  bool has_checked_time_axis = false;
  std::unordered_map<at::Device, std::shared_mutex> generator_mutexes;
  // Each replica after the first keeps one thread, because cuDNN's plans are cached by thread and never freed.
  std::vector<std::unique_ptr<c10::ThreadPool>> workers;
};

DataParallel::DataParallel(torch::nn::Module& model, const std::function<Replica()>& factory,
                           const std::vector<at::Device>& devices, const DataParallelOptions& options)
    : impl_(std::make_unique<Impl>(model, options)) {
  TORCH_CHECK_VALUE(!devices.empty(), "ampguard: DataParallel's devices must not be empty");
  TORCH_CHECK_VALUE(factory, "ampguard: DataParallel's factory is empty");
  for (const at::Device device : devices) impl_->devices.push_back(internal::resolve_device(device));
  impl_->options.output_device = internal::resolve_device(options.output_device.value_or(devices.front()));

  for (const at::Device device : impl_->devices) {
    internal::RandomScope random(device);
    const internal::ScopeGuard rewind_generators([&] { random.rewind(); });
    Replica replica = factory();
    TORCH_CHECK_VALUE(replica.module && replica.forward, "ampguard: the factory must return a module and its forward");
    impl_->replicas.add(replica.module, device);
    impl_->forwards.push_back(std::move(replica.forward));
    impl_->generator_mutexes[device];
    if (impl_->forwards.size() > 1)
      impl_->workers.push_back(std::make_unique<c10::ThreadPool>(1, /*numa_node_id=*/-1, at::init_num_threads));
  }
}

DataParallel::~DataParallel() = default;
DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;

Tensors DataParallel::forward(const Tensors& inputs) {
  const internal::Scattered scattered = internal::scatter(inputs, impl_->options.inputs, impl_->devices);
  const auto trains_batch_norm = [](torch::nn::Module* module) {
    return internal::batch_norm_options(*module) != nullptr && module->is_training();
  };
  try {
    return impl_->forward(scattered);
  } catch (const std::exception&) {
    // Whether BatchNorm can take one row depends on the shape of its own input, which only trying shows.
    const int64_t fewer = scattered.rows / 2;
    if (fewer == 0 || fewer >= std::ssize(scattered.inputs) ||
        std::ranges::none_of(internal::all_modules(impl_->model), trains_batch_norm))
      throw;
    return impl_->forward(
        internal::scatter(inputs, impl_->options.inputs, {impl_->devices.begin(), impl_->devices.begin() + fewer}));
  }
}

}  // namespace ampguard
