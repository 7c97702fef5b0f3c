#include "harness/upstream/replay.h"

#include <c10/core/GradMode.h>

#include "harness/upstream/stock_autocast.h"

namespace ampguard::upstream {

void checkpointed_backward(const harness::Run& run, at::ScalarType precision, const std::function<at::Tensor()>& block,
                           const std::function<at::Tensor(const at::Tensor&)>& loss_of) {
  const at::Tensor output = under_stock_autocast(run.device(), precision, [&] {
    const at::NoGradGuard no_grad;
    return block();
  });
  loss_of(output.requires_grad_()).backward();
  const at::ScalarType by_default = at::autocast::get_autocast_dtype(run.device().type());
  under_stock_autocast(run.device(), precision == at::kFloat ? at::kFloat : by_default, block).backward(output.grad());
}

}  // namespace ampguard::upstream
