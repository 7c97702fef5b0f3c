// A program of someone else's: under `mpiexec -n 2` it fails unless the two ranks find each other.
#include <ATen/ops/ones.h>
#include <ampguard/distributed/ranks.h>

int main() {
  const std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks();
  const at::Tensor count = at::ones({1});
  ranks->collectives().all_reduce(count).wait();
  return count.item<int>() == 2 ? 0 : 1;
}
