#include "ampguard/amp/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

#include "ampguard/amp/internal/autocast_rules.h"
#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard {
namespace {

// Autograd's CUDA threads take over autocast from the caller of backward(), but not the switch for its cache. They
// do take over observers of operators, so this pair turns the cache off around each operator there.
std::unique_ptr<at::ObserverContext> pause_cache(const at::RecordFunction& /*op*/) {
  if (!at::autocast::is_autocast_cache_enabled()) return nullptr;
  at::autocast::set_autocast_cache_enabled(false);
  struct Paused : at::ObserverContext {};
  return std::make_unique<Paused>();
}

void resume_cache(const at::RecordFunction& /*op*/, at::ObserverContext* paused) {
  if (paused != nullptr) at::autocast::set_autocast_cache_enabled(true);
}

}  // namespace

Autocast::Autocast(c10::Device device, c10::ScalarType dtype) : device_type_(internal::resolve_device(device).type()) {
  const bool enable = internal::is_narrow(dtype);
  AMPGUARD_CHECK_OPTION(enable || dtype == at::kFloat, "Autocast's dtype", dtype, "Half, BFloat16 or Float");
  was_enabled_ = at::autocast::is_autocast_enabled(device_type_);
  was_caching_ = at::autocast::is_autocast_cache_enabled();
  previous_dtype_ = at::autocast::get_autocast_dtype(device_type_);

  at_any_precision_ = internal::with_spare_dispatch_key();
  internal::enter_autocast_rules(device_type_, rules_);
  // LibTorch's cache goes stale after a step, is shared between threads, and ignores a change of dtype.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_enabled(device_type_, enable);
  if (enable) at::autocast::set_autocast_dtype(device_type_, dtype);
  if (enable && device_type_ == at::kCUDA) {
    cache_callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(pause_cache, resume_cache).scopes({at::RecordScope::FUNCTION}));
  }
}

Autocast::~Autocast() {
  if (cache_callback_) at::removeCallback(*cache_callback_);
  at::autocast::set_autocast_dtype(device_type_, previous_dtype_);
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace ampguard
