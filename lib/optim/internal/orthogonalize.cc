#include "ampguard/optim/internal/orthogonalize.h"

#include <ATen/ops/addmm.h>

#include <cmath>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/distributed/internal/rank_sync.h"
#include "ampguard/distributed/internal/shards.h"

namespace ampguard::internal {
namespace {

std::pair<double, double> rows_and_columns(at::IntArrayRef sizes) {
  return {sizes.front(), c10::multiply_integers(sizes.slice(1))};
}

// Each result is rounded to bf16, as in PyTorch. But a CPU multiplies in fp32, which a bf16 product accumulates in too,
// because LibTorch's bf16 product is very slow on processors without such instructions.
at::Tensor newton_schulz(const at::Tensor& direction, const Orthogonalization& how) {
  const at::ScalarType type = direction.is_cpu() ? at::kFloat : at::kBFloat16;
  const auto rounded = [&](const at::Tensor& values) { return values.to(at::kBFloat16).to(type); };
  const auto [a, b, c] = how.coefficients;
  at::Tensor x = direction.contiguous().flatten(1);
  const bool is_tall = x.size(0) > x.size(1);
  if (is_tall) x = x.t();
  // The Frobenius norm bounds the spectral one, which has to be at most 1. Its squares could overflow fp32.
  x = x.div(x.norm(2, at::kDouble).clamp_min(how.eps).to(at::kBFloat16)).to(type);
  for (int64_t step = 0; step < how.steps; ++step) {
    const at::Tensor gram = rounded(x.mm(x.t()));
    x = rounded(at::addmm(x, rounded(at::addmm(gram, gram, gram, b, c)), x, a));
  }
  return (is_tall ? x.t() : x).reshape(direction.sizes());
}

// Gives each matrix in turn to the rank that has the least arithmetic so far.
std::vector<int> owners_of(std::span<const MuonDirection> directions, int rank_count) {
  std::vector<double> loads(rank_count);
  std::vector<int> owners;
  for (const MuonDirection& direction : directions) {
    const auto [rows, columns] = rows_and_columns(direction.sizes);
    const auto idlest = std::ranges::min_element(loads);
    *idlest += rows * columns * std::min(rows, columns);
    owners.push_back(static_cast<int>(idlest - loads.begin()));
  }
  return owners;
}

// One rank orthogonalizes each matrix and sends it to the others. That shares the work, and keeps the replicas equal on
// processors whose matrix products differ in their last bits.
void orthogonalize_on_ranks(std::span<const MuonDirection> directions, Shards& shards, Ranks& ranks) {
  const std::vector<int> owners = owners_of(directions, ranks.size());
  Tensors owned(directions.size());
  or_end_job(ranks.collectives(), [&] {
    for (size_t index = 0; index < directions.size(); ++index) {
      const at::Tensor whole = shards.full_tensor(directions[index].local, directions[index].sizes);
      if (owners[index] == ranks.rank()) owned[index] = whole;
    }
  });
  // The host may wait for the device in a matrix product, if only for room in its queue.
  before_waiting_for_device(ranks);
  for (size_t index = 0; index < directions.size(); ++index) {
    if (owned[index].defined()) owned[index].copy_(newton_schulz(owned[index], directions[index].how));
  }
  // A rank that has failed above says so now, while nothing has been written.
  ranks.control_plane().exchange(SyncPoint::kStep);
  or_end_job(ranks.collectives(), [&] {
    for (size_t index = 0; index < directions.size(); ++index) {
      const MuonDirection& direction = directions[index];
      const at::Tensor whole =
          owned[index].defined() ? owned[index].contiguous() : direction.local.new_empty(direction.sizes);
      ranks.collectives().broadcast(whole, owners[index]).wait_on_stream();
      direction.local.copy_(shards.make_shard(whole));
    }
  });
  before_waiting_for_device(ranks);
}

}  // namespace

double Orthogonalization::lr_factor(at::IntArrayRef sizes) const {
  const auto [rows, columns] = rows_and_columns(sizes);
  if (adjust_lr_fn == AdjustLr::kMatchRmsAdamW) return 0.2 * std::sqrt(std::max(rows, columns));
  return std::sqrt(adjust_lr_fn == AdjustLr::kOriginal ? std::max(1.0, rows / columns) : rows / columns);
}

void check_is_muon_matrix(const at::Tensor& parameter, const std::string& name) {
  TORCH_CHECK_VALUE(is_muon_matrix(parameter), "ampguard: parameter '", name, "' is ", parameter.sizes(),
                    ", but Muon takes only those with 2 or 4 axes. Give the rest to another optimizer, as "
                    "split_for_muon() and combine() do.");
}

void orthogonalize(std::span<const MuonDirection> directions, Shards& shards, Ranks* ranks) {
  const bool is_on_cpu = directions.front().local.is_cpu();
  without_dispatch_key(is_on_cpu ? c10::DispatchKey::AutocastCPU : c10::DispatchKey::AutocastCUDA, [&] {
    if (ranks != nullptr) return orthogonalize_on_ranks(directions, shards, *ranks);
    for (const MuonDirection& direction : directions)
      direction.local.copy_(newton_schulz(direction.local, direction.how));
  });
}

}  // namespace ampguard::internal
