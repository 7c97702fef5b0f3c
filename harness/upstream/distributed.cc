#include "harness/upstream/distributed.h"

namespace ampguard::upstream {

void average_gradients(const harness::Run& run, const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    run.ranks()->collectives().all_reduce(parameter.grad().div_(run.ranks()->size())).wait();
  }
}

at::Tensor own_shard(const Ranks& ranks, const at::Tensor& whole) {
  return whole.detach().flatten().tensor_split(ranks.size())[ranks.rank()].clone().requires_grad_();
}

at::Tensor gather_shards(const harness::Run& run, const at::Tensor& shard) {
  at::Tensor whole = shard.new_empty({shard.numel() * run.ranks()->size()});
  run.ranks()->collectives().all_gather(whole, shard).wait();
  return whole;
}

}  // namespace ampguard::upstream
