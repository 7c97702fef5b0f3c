#include "ampguard/train/internal/rank_consistency.h"

#include <iomanip>
#include <set>
#include <sstream>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/random_state.h"
#include "ampguard/distributed/internal/rank_sync.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {
namespace {

constexpr int kDigitsCompared = 15;

bool has_a_repeat(const std::vector<uint64_t>& seeds) {
  return std::set(seeds.begin(), seeds.end()).size() < seeds.size();
}

// A master may have bits that its weight lacks, as after load_weights() on rank 0 alone, so it is broadcast too.
void copy_masters_from_first_rank(Ranks& ranks, Tensors parameters) {
  std::erase_if(parameters, [](const at::Tensor& parameter) { return !is_narrow(parameter.scalar_type()); });
  std::string has_master;
  for (const at::Tensor& parameter : parameters)
    has_master += is_narrow(values_for_a_cast(parameter).scalar_type()) ? 'n' : 'y';
  const std::vector<std::string> each = ranks.control_plane().all_gather_text(has_master);
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (std::ranges::none_of(each, [&](const std::string& theirs) { return theirs.at(index) == 'y'; })) continue;
    const at::Tensor values = widened(values_for_a_cast(parameters[index])).to(ranks.device()).contiguous();
    ranks.collectives().broadcast(values, 0).wait();
    refresh_masters(parameters[index], values);
  }
}

std::string describe_optimizer(OptimizerAdapter& adapter) {
  std::ostringstream out;
  out << std::setprecision(kDigitsCompared);
  for (const auto& [name, value] : adapter.options_of(std::nullopt)) out << name << " = " << value << '\n';
  for (size_t group = 0; group < adapter.optimizer().param_groups().size(); ++group) {
    for (const auto& [name, value] : adapter.options_of(group))
      out << "group " << group << " with " << name << " = " << value << '\n';
    out << "group " << group << " with compact = " << adapter.is_compact(group) << '\n';
  }
  return out.str();
}

}  // namespace

void RankConsistency::check_options() const {
  const TrainerOptions& options = context_.options;
  const Sharding& earlier = context_.adapter->sharding();
  TORCH_CHECK_VALUE(
      !earlier.shards->are_split() ||
          (options.sharded && &earlier.shards->ranks() == ranks_ && earlier.modules == options.wrapped),
      "ampguard: an earlier Trainer has sharded this optimizer, so another needs the same ranks, sharded and wrapped");
  if (ranks_ == nullptr) return;
  check_at_least("bucket_bytes", options.bucket_bytes, 1);
  TORCH_CHECK_VALUE(options.sharded || options.wrapped.empty(), "ampguard: wrapped modules need sharded = true");
  TORCH_CHECK_VALUE(!options.sharded || context_.adapter->is_fused(),
                    "ampguard: only ampguard's optimizers can be sharded");
  const std::vector<torch::nn::Module*> modules = all_modules(context_.model);
  Tensors parameters = context_.parameters();
  for (torch::nn::Module* wrapped : options.wrapped) {
    TORCH_CHECK_VALUE(std::ranges::count(modules, wrapped) > 0, "ampguard: a wrapped module is not part of the model");
    for (const at::Tensor& parameter : wrapped->parameters()) parameters.push_back(parameter);
  }
  for (const at::Tensor& parameter : parameters) {
    TORCH_CHECK_VALUE(parameter.device() == ranks_->device(), "ampguard: this rank's device is ", ranks_->device(),
                      ", but a parameter is on ", parameter.device());
  }
}

// Each fact on which the ranks have to agree gets a line, worded so that "rank 1 has <line>" reads well.
void RankConsistency::compare_options() const {
  const auto& [model, optimizer, options] = std::tie(context_.model, context_.optimizer, context_.options);
  std::ostringstream out;
  out << std::setprecision(kDigitsCompared);
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : model.named_parameters()) {
    names.emplace(identity_of(*item), item.key());
    out << "parameter '" << item.key() << "', " << item->scalar_type() << item->sizes()
        << (item->requires_grad() ? "\n" : ", frozen\n");
  }
  for (const auto& item : model.named_buffers()) {
    out << "buffer '" << item.key() << "', " << item->scalar_type() << item->sizes() << '\n';
  }
  out << "the optimizer " << c10::demangle(typeid(optimizer).name()) << '\n';
  out << describe_optimizer(*context_.adapter);
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
      out << "group " << group << " with '" << names[identity_of(parameter)] << "', " << parameter.scalar_type()
          << parameter.sizes() << '\n';
    }
  }
  for (const auto& [name, rule] : options.buffers)
    out << "rule " << static_cast<int>(rule) << " for buffer '" << name << "'\n";
  std::vector<std::pair<std::string, double>> settings;
  for (const SavedOption& option : context_.saved_options()) settings.emplace_back(option.name, option.value);
  settings.insert(settings.end(),
                  {{"scaler.init_scale", context_.scaler.options().init_scale},
                   {"scaler.max_overflows_at_floor", context_.scaler.options().max_overflows_at_floor},
                   {"on_bad_batch (stop)", options.on_bad_batch == BadBatchPolicy::kStop},
                   {"max_non_finite_losses", options.max_non_finite_losses},
                   {"a SyncBatchNorm", context_.has_sync_batch_norm},
                   {"before_step", options.callbacks.before_step != nullptr},
                   {"record_failures_to", !options.record_failures_to.empty()},
                   {"recording.max_bytes", options.recording.max_bytes},
                   {"skip_spikes.deviations", options.skip_spikes ? options.skip_spikes->deviations : 0},
                   {"skip_spikes.history", options.skip_spikes ? options.skip_spikes->history : 0},
                   {"sharded", options.sharded},
                   {"bucket_bytes", options.bucket_bytes}});
  for (const auto& [name, value] : settings) out << name << " = " << value << '\n';
  const auto submodules = model.named_modules("", /*include_self=*/false);
  for (const torch::nn::Module* wrapped : options.wrapped) {
    const auto found = std::ranges::find_if(submodules, [&](const auto& item) { return item->get() == wrapped; });
    out << "the wrapped module '" << (found != submodules.end() ? found->key() : "") << "'\n";
  }
  check_agreement(context_.control_plane, out.str());
}

RankConsistency::RankConsistency(const TrainerContext& context) : context_(context) {
  context_.control_plane.run_on_all(SyncPoint::kStart, [&] { check_options(); });
  if (ranks_ == nullptr) return;
  compare_options();
  if (!context_.adapter->shards().are_split()) {
    broadcast_new_tensors();
    return;
  }
  known_ = named_state(context_.model).values();
  for (const at::Tensor& parameter : context_.parameters()) known_.push_back(parameter);
  known_parameters_ = context_.parameters().size();
}

// Parameters and buffers that were added since the last call may differ between the ranks.
void RankConsistency::broadcast_new_tensors() {
  Tensors all = context_.model.parameters();
  for (const Tensors& more : {context_.parameters(), context_.model.buffers()})
    all.insert(all.end(), more.begin(), more.end());
  Tensors excepted = std::exchange(known_, all);
  for (const BufferInfo& buffer : context_.buffer_rules.buffers()) {
    if (buffer.rule == BufferRule::kLocal) excepted.push_back(buffer.tensor);
  }
  known_parameters_ = context_.parameters().size();
  const Tensors added = distinct(all, excepted);
  copy_from_first_rank(*ranks_, added);
  copy_masters_from_first_rank(*ranks_, distinct(added, context_.model.buffers()));
}

bool RankConsistency::ranks_share_a_seed() {
  return ranks_ != nullptr && has_a_repeat(context_.control_plane.exchange(SyncPoint::kFit, seed_of(at::kCPU)));
}

RankConsistency::Iteration RankConsistency::begin_iteration(bool has_a_batch, bool has_written_counters) {
  if (ranks_ == nullptr) return {.any_has_a_batch = has_a_batch};
  struct Readiness {
    bool has_a_batch;
    bool has_written_counters;
    size_t parameters;
    int64_t elements = 0;
    size_t options = 0;
    uint64_t cpu_seed = seed_of(at::kCPU);
    uint64_t device_seed = 0;
  };
  const Tensors all = context_.parameters();
  Readiness mine{.has_a_batch = has_a_batch,
                 .has_written_counters = has_written_counters,
                 .parameters = all.size(),
                 .device_seed = seed_of(context_.device)};
  for (const at::Tensor& parameter : all) mine.elements += parameter.numel();
  const std::exception_ptr error =
      error_of([&] { mine.options = std::hash<std::string>()(describe_optimizer(*context_.adapter)); });
  const std::vector<Readiness> each = context_.control_plane.exchange(SyncPoint::kBatch, mine, error);
  std::vector<uint64_t> seeds;
  for (size_t rank = 0; rank < each.size(); ++rank) {
    seeds.push_back(each[rank].cpu_seed);
    if (each[rank].parameters == each[0].parameters && each[rank].elements == each[0].elements) continue;
    throw RankError(c10::str("ampguard: rank ", rank, "'s optimizer no longer has the same parameters as rank 0's"));
  }
  const bool has_grown = all.size() != known_parameters_;
  if (has_grown || std::ranges::count(each, mine.options, &Readiness::options) != std::ssize(each)) compare_options();
  if (has_grown) broadcast_new_tensors();
  // Ranks whose GPUs share a seed are given different ones for good, and not for each batch, because cuDNN rebuilds its
  // dropout state whenever the generator is set.
  const auto first_with_my_seed = std::ranges::find(each, mine.device_seed, &Readiness::device_seed) - each.begin();
  if (context_.device.is_cuda() && first_with_my_seed < ranks_->rank()) reseed(context_.device, ranks_->rank());
  return {.any_has_a_batch = std::ranges::any_of(each, &Readiness::has_a_batch),
          .any_has_written_counters = std::ranges::any_of(each, &Readiness::has_written_counters),
          .ranks_share_a_seed = has_a_repeat(seeds)};
}

void RankConsistency::compare_weights_if_due() {
  if (--steps_until_comparison_ <= 0) compare_weights();
}

void RankConsistency::compare_weights() {
  constexpr int64_t kElementsEachStep = 1 << 20;
  constexpr int64_t kElementsThatATensorCosts = 1 << 13;
  if (ranks_ == nullptr) return;

  auto names = names_in(context_.model);
  NamedTensors whole;
  int64_t cost = 0;
  for (size_t index = 0; const at::Tensor& parameter : context_.parameters()) {
    const std::string number = key_of("parameter ", index++);
    cost += parameter.numel() + kElementsThatATensorCosts;
    if (!context_.is_wrapped(parameter))
      whole.insert(names.try_emplace(identity_of(parameter), number).first->second, parameter);
  }
  const auto each = context_.control_plane.exchange(SyncPoint::kBatch, whole.size());
  if (std::ranges::count(each, whole.size()) != std::ssize(each)) compare_options();
  steps_until_comparison_ = 0;
  check_same_weights(context_.control_plane, whole, context_.device);
  steps_until_comparison_ = (cost + kElementsEachStep - 1) / kElementsEachStep;
}

}  // namespace ampguard::internal
