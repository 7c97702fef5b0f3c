#include "ampguard/optim/internal/parameter_state.h"

#include <ATen/ops/empty_strided.h>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/distributed/internal/shards.h"
#include "ampguard/optim/internal/compact_master.h"

namespace ampguard::internal {
namespace {

at::Tensor precise_values(const at::Tensor& master, const at::Tensor& weight) {
  const at::Tensor stored = master.to(weight.device());
  return stored.scalar_type() == at::kShort ? master_from(stored, weight) : reconciled(stored, weight);
}

}  // namespace

ParameterState::ParameterState(std::string name, at::Tensor weight)
    : parameter_(std::move(weight)), weight_(parameter_) {
  rename(std::move(name));
  TORCH_CHECK_VALUE(weight_.defined(), "ampguard: parameter '", name_, "' is undefined");
  TORCH_CHECK_VALUE(weight_.is_leaf(), "ampguard: parameter '", name_, "' is not a leaf, so it gets no gradient");
  check_weight();
  gradient_state_ = GradientState::of(parameter_);
  wide_sums_ = gradient_state_->keep_sums_wide();
}

// The name is all that a parameter has in common with itself on another rank or in a resumed run.
void ParameterState::rename(std::string name) {
  name_ = std::move(name);
  noise_seed_ = static_cast<uint32_t>(crc64(0, name_.data(), name_.size()));
}

void ParameterState::set_compact(bool wanted) {
  if (std::exchange(wants_compact_, wanted) != wanted) seen_type_ = at::ScalarType::Undefined;
}

at::ScalarType ParameterState::type_of(Array which) const {
  if (!is_compact() || which == kAverage) return at::kFloat;
  return which == kMaster ? at::kShort : at::kBFloat16;
}

// The conversion goes slice by slice, so that a load needs no room on the device for a second array.
void ParameterState::write_to(const at::Tensor& array, const at::Tensor& values) const {
  const at::ScalarType type = array.scalar_type();
  if (type == at::kFloat || type == values.scalar_type()) return copy_values(array, values);
  for_each_slice({array, fetched(values).detach(), weight_.detach()}, [&](const Tensors& slices) {
    const at::Tensor wide = slices[1].to(weight_.device(), at::kFloat);
    slices[0].copy_(type == at::kShort ? low_bits_of(wide, slices[2]) : narrowed(wide, type));
  });
}

void ParameterState::shard(Shards& shards) {
  weight_ = shards.shard_of(parameter_);
  first_index_ = shards.are_split() ? shards.ranks().rank() * weight_.numel() : 0;
  addresses_ = {};
  for (at::Tensor& array : arrays_) {
    if (array.defined()) array = shards.make_shard(array);
  }
}

// Asking for the shard of a parameter that is whole copies the parameter's values into it.
void ParameterState::refresh_shard(Shards& shards) const { shards.shard_of(parameter_); }

void ParameterState::check_weight() const {
  TORCH_CHECK_VALUE(has_kernel(weight_.scalar_type()), "ampguard: parameter '", name_, "' is ", weight_.scalar_type(),
                    "; these optimizers take Float, Half and BFloat16. GradScaler takes torch::optim's for the rest.");
  TORCH_CHECK_VALUE(weight_.layout() == at::kStrided && weight_.is_non_overlapping_and_dense(), "ampguard: parameter '",
                    name_, "' does not fill one block of memory; make it contiguous");
}

at::Tensor ParameterState::laid_out_like_weight(const at::Tensor& values, at::ScalarType type) const {
  return at::empty_strided(weight_.sizes(), weight_.strides(), weight_.options().dtype(type)).copy_(values.detach());
}

void ParameterState::allocate(Array which) {
  at::Tensor& array = arrays_[which];
  if (array.defined() && array.device() == weight_.device() && array.sizes() == weight_.sizes() &&
      array.scalar_type() == type_of(which) && same_order(array, weight_))
    return;
  refuse_capture(weight_.device(), kFirstStep, kWarmUp);
  array = at::empty_strided(weight_.sizes(), weight_.strides(), weight_.options().dtype(type_of(which)));
  addresses_[which] = nullptr;
}

void ParameterState::set_array(Array which, const at::Tensor& values) {
  if (!values.defined()) {
    arrays_[which].reset();
    addresses_[which] = nullptr;
    return;
  }
  allocate(which);
  record_stream(arrays_[which], current_stream(weight_.device()));
  write_to(unversioned(arrays_[which]), values);
}

void ParameterState::restore(Array which, const at::Tensor& whole, Shards& shards) {
  const at::Tensor values = whole.defined() ? shards.make_shard(whole) : whole;
  if (which != kMaster || !is_compact() || !values.defined()) return set_array(which, values);
  refresh_shard(shards);
  const at::Tensor master = fetched(values).detach();
  bool is_of_this_weight = true;
  for_each_slice({master, weight_.detach()}, [&](const Tensors& slices) {
    is_of_this_weight = is_of_this_weight && precise_values(slices[0], slices[1]).equal(slices[0].to(weight_.device()));
  });
  if (is_of_this_weight) return set_array(kMaster, master);
  // Low bits mean nothing without their weight, so the master stays whole until the next step.
  arrays_[kMaster] = laid_out_like_weight(master, at::kFloat);
  seen_type_ = at::ScalarType::Undefined;
}

void ParameterState::load(const at::Tensor& whole, Shards& shards) {
  const at::Tensor values = whole.detach().to(at::kFloat);
  const at::ScalarType type = parameter_.scalar_type();
  if (!is_narrow(type)) return shards.load(parameter_, values);
  const at::Tensor rounded = is_compact() ? compact_weight_of(values) : narrowed(values, type);
  shards.load(parameter_, rounded.where(values.isfinite(), values.to(type)));
  set_array(kMaster, shards.make_shard(values));
}

void ParameterState::set_master(const at::Tensor& whole, Shards& shards) {
  if (!is_narrow(parameter_.scalar_type()) || !(arrays_[kMaster].defined() || parameter_.requires_grad())) return;
  // A compact weight is half of its master, and has to be rounded as a step would round it.
  if (is_compact()) return load(whole, shards);
  set_array(kMaster, shards.make_shard(whole.to(at::kFloat)));
}

// The program may have cast the weight since the master was made, and low bits extend only a bf16 one.
bool ParameterState::has_master() const {
  const at::Tensor& master = arrays_[kMaster];
  return master.defined() && is_narrow(weight_.scalar_type()) &&
         (master.scalar_type() == at::kFloat || weight_.scalar_type() == at::kBFloat16);
}

at::Tensor ParameterState::weight_in_fp32() const {
  if (has_master()) return precise_values(arrays_[kMaster], weight_);
  return weight_.detach().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor ParameterState::precise_weight(Shards& shards) const {
  refresh_shard(shards);
  return weight_in_fp32();
}

ParameterState::Master ParameterState::borrowed_master(Shards& shards) const {
  refresh_shard(shards);
  Master master{.values = arrays_[kMaster]};
  bool agrees_with_weight = has_master() && master.values.scalar_type() == at::kFloat;
  if (has_master()) {
    for_each_slice({master.values, weight_.detach()}, [&](const Tensors& slices) {
      const at::Tensor stored = slices[0].to(weight_.device());
      const at::Tensor precise = precise_values(stored, slices[1]);
      agrees_with_weight = agrees_with_weight && precise.equal(stored);
      master.more_bits = master.more_bits || !precise.equal(slices[1].to(at::kFloat));
    });
  }
  if (!agrees_with_weight) {
    master.values =
        deferred(weight_.sizes(), at::kFloat, {[state = *this, &shards] { return state.precise_weight(shards); }});
  }
  return master;
}

void ParameterState::follow_weight() {
  if (weight_.const_data_ptr() == seen_data_ && weight_.scalar_type() == seen_type_ &&
      weight_.sizes().equals(seen_sizes_) && weight_.strides().equals(seen_strides_)) {
    return;
  }
  check_weight();
  addresses_ = {};
  if (!has_master()) arrays_[kMaster].reset();
  for (uint8_t index = 0; index < kArrayCount; ++index) {
    const auto which = static_cast<Array>(index);
    at::Tensor& array = arrays_[which];
    if (!array.defined()) continue;
    TORCH_CHECK(array.sizes() == weight_.sizes(), "ampguard: parameter '", name_, "' changed its shape from ",
                array.sizes(), " to ", weight_.sizes(), ", which its optimizer state cannot follow");
    const bool changes_type = array.scalar_type() != type_of(which);
    if (changes_type || array.device() != weight_.device() || !same_order(array, weight_)) {
      refuse_capture(weight_.device(), kFirstStep, kWarmUp);
      const at::Tensor values = which == kMaster && changes_type ? weight_in_fp32() : array;
      at::Tensor converted =
          at::empty_strided(weight_.sizes(), weight_.strides(), weight_.options().dtype(type_of(which)));
      write_to(converted, values);
      array = std::move(converted);
    }
  }
  seen_data_ = weight_.const_data_ptr();
  seen_type_ = weight_.scalar_type();
  seen_sizes_.assign(weight_.sizes().begin(), weight_.sizes().end());
  seen_strides_.assign(weight_.strides().begin(), weight_.strides().end());
}

// Returns a copy that the kernels can read, or an undefined tensor if they can read `gradient` as it is.
at::Tensor ParameterState::usable_gradient(const at::Tensor& gradient) const {
  TORCH_CHECK(gradient.sizes() == weight_.sizes() && gradient.device() == weight_.device(), "ampguard: parameter '",
              name_, "' is ", weight_.sizes(), " on ", weight_.device(), ", but its gradient is ", gradient.sizes(),
              " on ", gradient.device());
  if (gradient.layout() != at::kStrided) {
    refuse_capture(gradient.device(), "a sparse gradient", "Its number of rows changes from step to step.");
    // The gradient is widened first, because to_dense() sums repeated rows.
    return laid_out_like_weight(gradient.detach().to(at::kFloat).to_dense(), at::kFloat);
  }
  if (!has_kernel(gradient.scalar_type())) return laid_out_like_weight(gradient, at::kFloat);
  if (!same_order(gradient, weight_) || gradient.is_neg())
    return laid_out_like_weight(gradient, gradient.scalar_type());
  return {};
}

void* ParameterState::address(Array which, c10::Stream stream) {
  at::Tensor& array = arrays_[which];
  if (!array.defined()) {
    const bool from_weight = (which == kMaster && !is_compact()) || which == kAverage;
    set_array(which, from_weight ? weight_ : weight_.new_zeros({}, type_of(which)));
  }
  record_stream(array, stream);
  if (addresses_[which] == nullptr) addresses_[which] = array.mutable_data_ptr();
  return addresses_[which];
}

void ParameterState::prefetch_ahead(std::span<const ParameterState> coming) {
  if (coming.size() <= kPrefetchDistance + kPrefetchStage) return;
  const auto* state = reinterpret_cast<const char*>(&coming[kPrefetchDistance + kPrefetchStage]);
  for (size_t offset = 0; offset < sizeof(ParameterState); offset += 64) __builtin_prefetch(state + offset);
  internal::prefetch_ahead([&](size_t distance) -> const at::Tensor& { return coming[distance].weight_; });
}

void ParameterState::fill(kernels::TensorSlot& slot, const GroupPlan& group, FillContext& context) {
  const c10::Stream stream = context.stream;
  slot.size = weight_.numel();
  const at::Tensor& gradient = weight_.grad();
  const bool is_averaged = context.averaging && (parameter_.requires_grad() || arrays_[kAverage].defined());
  if (!gradient.defined() && !is_averaged) return;
  TORCH_CHECK(weight_.device() == stream.device(), "ampguard: parameter '", name_, "' is on ", weight_.device(),
              ", but this step runs on ", stream.device(), ". An optimizer and its scaler work on one device.");
  set_compact(group.compact);
  follow_weight();

  record_stream(weight_, stream);
  if (is_narrow(seen_type_)) {
    slot.narrow = weight_.mutable_data_ptr();
    slot.narrow_type = kernel_type(seen_type_);
    slot.master = address(kMaster, stream);
    slot.is_compact = is_compact() ? 1 : 0;
    slot.noise_seed = noise_seed_;
    slot.first_index = static_cast<uint32_t>(first_index_);
  } else {
    slot.master = weight_.mutable_data_ptr();
  }
  if (context.averaging) slot.average = static_cast<float*>(address(kAverage, stream));
  if (!gradient.defined()) return;

  at::Tensor converted = usable_gradient(gradient);
  const at::Tensor& source = converted.defined() ? context.temporaries.emplace_back(std::move(converted)) : gradient;
  record_stream(source, stream);
  slot.gradient = source.const_data_ptr();
  slot.gradient_type = kernel_type(source.scalar_type());
  if (group.first_moment) slot.first_moment = address(kFirstMoment, stream);
  if (group.second_moment) slot.second_moment = address(kSecondMoment, stream);
  if (group.max_second_moment) slot.max_second_moment = address(kMaxSecondMoment, stream);
  // The kernels write behind autograd's back, and a graph that saved the old weight has to notice.
  bump_version(weight_);
}

}  // namespace ampguard::internal
