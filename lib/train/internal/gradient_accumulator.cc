#include "ampguard/train/internal/gradient_accumulator.h"

#include <ATen/ops/tensor.h>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

void read_kept_batches(at::Device device, const StateReader& in, GradientAccumulator& loaded) {
  for (size_t index = 0; in.has(key_of("kept/", index) + "/devices"); ++index) {
    const StateReader one = in.in(key_of("kept/", index));
    Batch batch;
    for (const at::Tensor& place : one.tensor("devices").unbind()) {
      const auto where = place.item<int64_t>();
      const at::Tensor tensor = where == -2 ? at::Tensor() : one.tensor(key_of("tensor/", batch.size()));
      batch.push_back(where >= 0 ? tensor.to(device) : tensor);
    }
    loaded.kept.push_back({batch, RandomSnapshot(device, one.in("random").numbered())});
  }
}

}  // namespace

void GradientAccumulator::save(const TrainerContext& context, const StateWriter& out) {
  out.add(
      Counts{{"batches", &batches}, {"spoiled_by_scale", &spoiled_by_scale}, {"bare_counts_once", &bare_counts_once}});
  out.add_numbers("loss", {loss_sum, loss_count});
  out.add("scale", context.loss_scale->state().scale);
  const StateWriter own = out.own();
  own.add_weight("count", total_count);
  const Tensors parameters = context.parameters();
  for (size_t index = 0; index < sums.size(); ++index) {
    const at::Tensor& sum = sums[index];
    if (sum.defined() && context.is_wrapped(parameters.at(index))) {
      out.add(key_of("sum/", index), context.adapter->shards().deferred_full_tensor(sum, parameters[index].sizes()));
    } else if (sum.defined()) {
      own.add(key_of("sum/", index), sum.is_sparse() ? unmerged_values(sum) : sum);
      if (sum.is_sparse()) own.add(key_of("rows/", index), unmerged_indices(sum));
    }
  }
  for (size_t index = 0; index < kept.size(); ++index) {
    const StateWriter one = own.in(key_of("kept/", index));
    std::vector<int64_t> devices;  // -2 stands for an undefined tensor, and -1 for the CPU.
    for (const at::Tensor& tensor : kept[index].batch) devices.push_back(tensor.defined() ? tensor.get_device() : -2);
    one.add("devices", at::tensor(devices, at::kLong));
    one.in("tensor").add(kept[index].batch);
    one.in("random").add(kept[index].random.saved());
  }
}

// Rank r inherits from each saved rank s with s % size == r, and rank 0 also gets the sums that are over all ranks.
Part::Restore GradientAccumulator::check(const TrainerContext& context, const StateReader& in) {
  GradientAccumulator loaded;
  in.read({{"batches", &loaded.batches},
           {"spoiled_by_scale", &loaded.spoiled_by_scale},
           {"bare_counts_once", &loaded.bare_counts_once}});
  const at::Tensor loss = in.tensor("loss", {2}, at::kDouble);
  std::tie(loaded.loss_sum, loaded.loss_count) = std::pair(loss[0].item<double>(), loss[1].item<double>());
  std::vector<StateReader> sources = in.ranks();
  const auto is_mine = [&](size_t source) {
    return static_cast<int>(source % context.control_plane.size()) == context.control_plane.rank();
  };
  for (size_t source = 0; source < sources.size(); ++source) {
    if (!is_mine(source) || !sources[source].has("count")) continue;
    loaded.total_count += sources[source].weight("count");
    read_kept_batches(context.device, sources[source], loaded);
  }
  for (const at::Tensor& parameter : context.parameters()) {
    const std::string sum_key = key_of("sum/", loaded.sums.size());
    const std::string rows_key = key_of("rows/", loaded.sums.size());
    at::Tensor& total = loaded.sums.emplace_back();
    const auto add = [&](const StateReader& from, bool is_inherited) {
      if (!from.has(sum_key)) return;
      from.skip(sum_key);
      if (from.has(rows_key)) from.skip(rows_key);
      if (!is_inherited && !context.is_wrapped(parameter)) return;
      at::Tensor sum =
          from.has(rows_key)
              ? checked_sparse_tensor(from.tensor(rows_key), from.tensor(sum_key), parameter.sizes())
              : fetched(from.deferred_tensor(sum_key, parameter.sizes(), wide_type(parameter.scalar_type())));
      sum =
          context.is_wrapped(parameter) ? context.adapter->shards().make_shard(sum.to_dense()) : sum.to(context.device);
      total = !total.defined() ? sum : total.is_sparse() ? sum.add(total) : total.add(sum);
    };
    add(in, is_mine(0));
    for (size_t source = 0; source < sources.size(); ++source) add(sources[source], is_mine(source));
  }
  return [this, &context, loaded, scale = in.number("scale")] {
    *this = loaded;
    const double change = context.loss_scale->state().scale / scale;
    for (const at::Tensor& sum : sums) {
      if (sum.defined() && change != 1) sum.mul_(change);
    }
  };
}

}  // namespace ampguard::internal
