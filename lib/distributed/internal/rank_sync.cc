#include "ampguard/distributed/internal/rank_sync.h"

#include <sstream>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/multi_tensor.h"

namespace ampguard::internal {
namespace {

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

}  // namespace

void check_same_weights(ControlPlane& control_plane, const NamedTensors& weights, at::Device device) {
  if (weights.is_empty()) return;
  MultiTensorReduce multi_reduce(device);
  for (const auto& item : weights) multi_reduce.checksum(*item);
  const at::Tensor mine = multi_reduce.launch().cpu();
  const at::Tensor all = mine.new_empty({control_plane.size(), mine.numel()});
  control_plane.host().all_gather(all, mine).wait();
  const at::Tensor differing = all.ne(all[0]).nonzero();
  if (differing.size(0) == 0) return;
  throw RankError(c10::str(
      "ampguard: rank ", differing[0][0].item<int64_t>(), "'s '", weights.keys().at(differing[0][1].item<int64_t>()),
      "' is no longer rank 0's. Whatever writes to a weight, in a callback or in the forward pass, has to do "
      "the same on every rank. Make them equal again, or load() a checkpoint."));
}

void before_waiting_for_device(Ranks& ranks) {
  if (ranks.device().is_cuda()) ranks.control_plane().exchange(SyncPoint::kStep);
}

void check_agreement(ControlPlane& control_plane, const std::string& mine) {
  const std::string first = control_plane.all_gather_text(control_plane.rank() == 0 ? mine : "").front();
  for (const std::string& difference :
       control_plane.all_gather_text(first_difference(mine, first, control_plane.rank()))) {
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

}  // namespace ampguard::internal
