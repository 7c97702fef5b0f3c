#include "ampguard/distributed/collectives.h"

#include <array>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/replay_mode.h"

namespace ampguard {

const char* Collectives::name_of(Kind kind) {
  constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather", "broadcast"};
  return kNames.at(static_cast<size_t>(kind));
}

Pending Collectives::checked_start(Kind kind, const at::Tensor& output, const at::Tensor& input, int root) {
  const char* name = name_of(kind);
  const internal::ReplayMode* replay = internal::ReplayMode::current();
  TORCH_CHECK(replay == nullptr || !replay->is_alone, "ampguard: the loss function calls ", name,
              ", but only this rank is running it again");
  for (const at::Tensor& tensor : {output, input}) {
    TORCH_CHECK_VALUE(tensor.defined() && tensor.layout() == at::kStrided && tensor.is_contiguous(), "ampguard: ", name,
                      " takes dense, contiguous tensors");
  }
  const at::ScalarType type = input.scalar_type();
  TORCH_CHECK_VALUE(output.scalar_type() == type && output.device() == input.device(), "ampguard: ", name,
                    " was given ", type, " on ", input.device(), " and ", output.scalar_type(), " on ",
                    output.device());
  const bool sums = kind == Kind::kAllReduce || kind == Kind::kReduceScatter;
  TORCH_CHECK_VALUE(!sums || type == at::kFloat || type == at::kDouble || type == at::kLong, "ampguard: ", name,
                    " sums Float, Double or Long, but was given ", type);
  const int64_t whole = kind == Kind::kAllGather ? output.numel() : input.numel();
  const int64_t part = kind == Kind::kAllGather ? input.numel() : output.numel();
  const bool splits = kind == Kind::kAllGather || kind == Kind::kReduceScatter;
  TORCH_CHECK_VALUE(!splits || whole == part * size(), "ampguard: ", name, " over ", size(), " ranks with parts of ",
                    part, " needs a whole of ", part * size(), " elements, but it has ", whole);
  if (whole == 0) return Pending(nullptr);
  ++traffic_.calls;
  traffic_.bytes += whole * input.element_size();
  return start(kind, output.detach(), input.detach(), root);
}

Pending Collectives::all_reduce(const at::Tensor& tensor) { return checked_start(Kind::kAllReduce, tensor, tensor, 0); }

Pending Collectives::reduce_scatter(const at::Tensor& part, const at::Tensor& whole) {
  return checked_start(Kind::kReduceScatter, part, whole, 0);
}

Pending Collectives::all_gather(const at::Tensor& whole, const at::Tensor& part) {
  return checked_start(Kind::kAllGather, whole, part, 0);
}

Pending Collectives::broadcast(const at::Tensor& tensor, int root) {
  AMPGUARD_CHECK_OPTION(root >= 0 && root < size(), "a broadcast's root", root, c10::str("a rank below ", size()));
  return checked_start(Kind::kBroadcast, tensor, tensor, root);
}

}  // namespace ampguard
