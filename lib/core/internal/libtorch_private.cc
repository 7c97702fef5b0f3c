#include "ampguard/core/internal/libtorch_private.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ConstexprCrc.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

namespace ampguard::internal {
namespace {

using c10::impl::VirtualGuardImpl;

// Every supported LibTorch can make a storage refuse all access, but only the newest can undo that. An explicit
// instantiation may name a private member, and stops compiling if that member ever goes.
bool c10::StorageImpl::* refusal_flag();

template <bool c10::StorageImpl::* kFlag>
struct RefusalFlag {
  friend bool c10::StorageImpl::* refusal_flag() { return kFlag; }
};
template struct RefusalFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

// A derived class may take a pointer to a protected member, and that pointer works on any object of the base class.
struct SchedulerAccess : torch::optim::LRScheduler {
  static unsigned& count_of(LRScheduler& any) { return any.*&SchedulerAccess::step_count_; }
  static std::vector<double> rates_of(const LRScheduler& any) { return (any.*&SchedulerAccess::get_current_lrs)(); }
};

struct OptimizerAccess : torch::optim::Optimizer {
  static auto& defaults_in(Optimizer& any) { return any.*&OptimizerAccess::defaults_; }
};

}  // namespace

bool is_sole_owner(const at::Tensor& tensor) {
  const bool holds_its_base = tensor.is_view() && tensor._base().use_count() == 1;
  return tensor.use_count() == 1 && tensor.storage().use_count() == (holds_its_base ? 2U : 1U);
}

at::Tensor unchecked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse));
}

at::Tensor checked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes,
                                 bool merged) {
  at::_validate_sparse_coo_tensor_args(indices, values, sizes, merged);
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse), merged);
}

at::Tensor checked_compressed_tensor(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                                     at::IntArrayRef sizes, at::Layout layout) {
  at::_validate_sparse_compressed_tensor_args(compressed, plain, values, sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(compressed, plain, values, sizes, values.options().layout(layout));
}

void take_memory(const at::Tensor& tensor, const char* why) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(why);
}

void give_memory(const at::Tensor& tensor, const at::Tensor& bytes) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.*refusal_flag() = false;
  storage.set_data_ptr_noswap(bytes.storage().set_data_ptr(at::DataPtr(nullptr, bytes.device())));
}

at::Device current_cuda_device() { return VirtualGuardImpl(at::kCUDA).getDevice(); }
void set_current_device(at::Device device) { VirtualGuardImpl(device.type()).setDevice(device); }
c10::Stream current_stream(at::Device device) { return VirtualGuardImpl(device.type()).getStream(device); }
c10::Stream high_priority_stream(at::Device device) {
  return VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

void on_each_libtorch_thread(const std::function<void()>& work) {
  const at::Tensor one_for_each = at::empty({at::get_num_threads()}, at::kByte);
  at::TensorIteratorConfig()
      .add_const_input(one_for_each)
      .check_all_same_dtype(false)
      .build()
      .for_each([&](char** /*data*/, const int64_t* /*strides*/, int64_t /*inner*/, int64_t /*outer*/) { work(); },
                /*grain_size=*/1);
}

void without_dispatch_key(c10::DispatchKey key, const std::function<void()>& work) {
  const c10::impl::ExcludeDispatchKeyGuard excluded(key);
  work();
}

std::shared_ptr<void> with_spare_dispatch_key() {
  return std::make_shared<c10::impl::IncludeDispatchKeyGuard>(kSpareDispatchKey);
}

bool convolves_in_onednn(c10::ArrayRef<c10::IValue> arguments) {
  const auto sizes = [&](size_t index) { return arguments[index].toSymIntVector(); };
  return at::native::select_conv_backend(arguments[0].toTensor(), arguments[1].toTensor(),
                                         arguments[2].toOptional<at::Tensor>(), sizes(3), sizes(4), sizes(5),
                                         arguments[6].toBool(), sizes(7), arguments[8].toSymInt(),
                                         std::nullopt) == at::native::ConvBackend::Mkldnn;
}

std::unique_ptr<torch::optim::OptimizerOptions>& defaults_of(torch::optim::Optimizer& optimizer) {
  return OptimizerAccess::defaults_in(optimizer);
}

unsigned& step_count_of(torch::optim::LRScheduler& scheduler) { return SchedulerAccess::count_of(scheduler); }
std::vector<double> rates_seen_by(const torch::optim::LRScheduler& scheduler) {
  return SchedulerAccess::rates_of(scheduler);
}

uint64_t crc64(uint64_t so_far, const void* data, size_t bytes) {
  return c10::util::detail::crc64impl(so_far, static_cast<const char*>(data), bytes);
}

}  // namespace ampguard::internal
