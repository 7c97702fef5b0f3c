#include "ampguard/optim/internal/parameter_state.h"

#include <ATen/ops/empty_strided.h>

#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/ranks/internal/shards.h"
#include "ampguard/step/internal/transaction.h"

namespace ampguard::internal {
namespace {

bool has_kernel(at::ScalarType type) { return type == at::kFloat || is_narrow(type); }

bool same_order(const at::Tensor& a, const at::Tensor& b) {
  return (a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides();
}

// Autograd adds to a gradient in that gradient's type, and in bf16 256 + 1 is 256. So a narrow one is widened before
// a second backward pass adds to it.
void keep_sum_wide(at::Tensor& sum) {
  if (!sum.defined() || !is_narrow(sum.scalar_type())) return;
  // The earlier pass may have run on another stream, whose pool the narrow one is about to go back to.
  for (const at::Tensor& part : sum.is_sparse() ? Tensors{unmerged_indices(sum), unmerged_values(sum)} : Tensors{sum}) {
    keep_for_stream(part, current_stream(sum.device()));
  }
  sum = widened(sum);
}

}  // namespace

ParameterState::ParameterState(std::string name, at::Tensor weight)
    : name_(std::move(name)), parameter_(std::move(weight)), weight_(parameter_) {
  TORCH_CHECK_VALUE(weight_.defined(), "ampguard: parameter '", name_, "' is undefined");
  TORCH_CHECK_VALUE(weight_.is_leaf(), "ampguard: parameter '", name_, "' is not a leaf, so it gets no gradient");
  check_weight();
  if (!parameter_.is_inference()) wide_sums_ = before_gradient_is_added(parameter_, keep_sum_wide);
}

void ParameterState::shard(Shards& shards) {
  weight_ = shards.piece_of(parameter_);
  addresses_ = {};
  for (at::Tensor& array : arrays_) {
    if (array.defined()) array = shards.cut(array);
  }
}

void ParameterState::check_weight() const {
  TORCH_CHECK_VALUE(has_kernel(weight_.scalar_type()), "ampguard: parameter '", name_, "' is ", weight_.scalar_type(),
                    "; these optimizers take Float, Half and BFloat16. GradScaler takes torch::optim's for the rest.");
  TORCH_CHECK_VALUE(weight_.layout() == at::kStrided && weight_.is_non_overlapping_and_dense(), "ampguard: parameter '",
                    name_, "' does not fill one block of memory; make it contiguous");
}

at::Tensor ParameterState::laid_out_like_weight(const at::Tensor& values, at::ScalarType type) const {
  return at::empty_strided(weight_.sizes(), weight_.strides(), weight_.options().dtype(type)).copy_(values.detach());
}

void ParameterState::set_array(Array which, const at::Tensor& values) {
  addresses_[which] = nullptr;
  arrays_[which] = values.defined() ? laid_out_like_weight(values, at::kFloat) : at::Tensor();
}

void ParameterState::load(const at::Tensor& whole, Shards& shards) {
  const at::Tensor values = whole.detach().to(at::kFloat);
  const at::ScalarType type = weight_.scalar_type();
  shards.load(parameter_, is_narrow(type) ? narrowed(values, type).where(values.isfinite(), values.to(type)) : values);
  if (is_narrow(type)) set_array(kMaster, shards.cut(values));
}

void ParameterState::set_master(const at::Tensor& whole, Shards& shards) {
  if (is_narrow(parameter_.scalar_type()) && (arrays_[kMaster].defined() || parameter_.requires_grad()))
    set_array(kMaster, shards.cut(whole.to(at::kFloat)));
}

at::Tensor ParameterState::precise_weight(Shards& shards) const {
  shards.piece_of(parameter_);  // brings it up to date
  if (arrays_[kMaster].defined() && is_narrow(weight_.scalar_type())) {
    return reconciled(arrays_[kMaster].to(weight_.device()), weight_);
  }
  return weight_.detach().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
}

void ParameterState::follow_weight() {
  if (weight_.const_data_ptr() == seen_data_ && weight_.scalar_type() == seen_type_ &&
      weight_.sizes().equals(seen_sizes_) && weight_.strides().equals(seen_strides_)) {
    return;
  }
  check_weight();
  addresses_ = {};
  if (!is_narrow(weight_.scalar_type())) arrays_[kMaster].reset();
  for (at::Tensor& array : arrays_) {
    if (!array.defined()) continue;
    TORCH_CHECK(array.sizes() == weight_.sizes(), "ampguard: parameter '", name_, "' changed its shape from ",
                array.sizes(), " to ", weight_.sizes(), ", which its optimizer state cannot follow");
    if (array.device() != weight_.device() || !same_order(array, weight_)) {
      array = laid_out_like_weight(array, at::kFloat);
    }
  }
  seen_data_ = weight_.const_data_ptr();
  seen_type_ = weight_.scalar_type();
  seen_sizes_.assign(weight_.sizes().begin(), weight_.sizes().end());
  seen_strides_.assign(weight_.strides().begin(), weight_.strides().end());
}

// Undefined if the kernels can read `gradient` as it is.
at::Tensor ParameterState::usable_gradient(const at::Tensor& gradient) const {
  TORCH_CHECK(gradient.sizes() == weight_.sizes() && gradient.device() == weight_.device(), "ampguard: parameter '",
              name_, "' is ", weight_.sizes(), " on ", weight_.device(), ", but its gradient is ", gradient.sizes(),
              " on ", gradient.device());
  if (gradient.layout() != at::kStrided) {
    // Widened first: repeated rows are summed on the way.
    return laid_out_like_weight(gradient.detach().to(at::kFloat).to_dense(), at::kFloat);
  }
  if (!has_kernel(gradient.scalar_type())) return laid_out_like_weight(gradient, at::kFloat);
  if (!same_order(gradient, weight_) || gradient.is_neg())
    return laid_out_like_weight(gradient, gradient.scalar_type());
  return {};
}

float* ParameterState::address(Array which, c10::Stream stream) {
  at::Tensor& array = arrays_[which];
  if (!array.defined()) {
    const bool from_weight = which == kMaster || which == kAverage;
    set_array(which, from_weight ? weight_ : weight_.new_zeros({}));
  }
  keep_for_stream(array, stream);
  if (addresses_[which] == nullptr) addresses_[which] = static_cast<float*>(array.mutable_data_ptr());
  return addresses_[which];
}

void ParameterState::fill(kernels::TensorSlot& slot, const GroupPlan& group, bool averaging, c10::Stream stream,
                          Tensors& temporaries) {
  slot.size = weight_.numel();
  const at::Tensor& gradient = weight_.grad();
  if (!gradient.defined() && !averaging) return;
  TORCH_CHECK(weight_.device() == stream.device(), "ampguard: parameter '", name_, "' is on ", weight_.device(),
              ", but this step runs on ", stream.device(), ". An optimizer and its scaler work on one device.");
  follow_weight();

  keep_for_stream(weight_, stream);
  if (is_narrow(seen_type_)) {
    slot.narrow = weight_.mutable_data_ptr();
    slot.narrow_type = kernel_type(seen_type_);
    slot.master = address(kMaster, stream);
  } else {
    slot.master = static_cast<float*>(weight_.mutable_data_ptr());
  }
  if (averaging) slot.average = address(kAverage, stream);
  if (!gradient.defined()) return;

  at::Tensor converted = usable_gradient(gradient);
  const at::Tensor& source = converted.defined() ? temporaries.emplace_back(std::move(converted)) : gradient;
  keep_for_stream(source, stream);
  slot.gradient = source.const_data_ptr();
  slot.gradient_type = kernel_type(source.scalar_type());
  if (group.first_moment) slot.first_moment = address(kFirstMoment, stream);
  if (group.second_moment) slot.second_moment = address(kSecondMoment, stream);
  if (group.max_second_moment) slot.max_second_moment = address(kMaxSecondMoment, stream);
  // The kernels write behind autograd's back, and a graph that saved the old weight has to notice.
  bump_version(weight_);
}

}  // namespace ampguard::internal
