#include "ampguard/amp/autocast.h"

#include <ATen/autocast_mode.h>

#include "ampguard/internal/autocast_rules.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/device.h"
#include "ampguard/internal/precision.h"

namespace ampguard {

Autocast::Autocast(c10::Device device, c10::ScalarType dtype) : device_type_(internal::resolve_device(device).type()) {
  const bool enable = internal::is_narrow(dtype);
  AMPGUARD_CHECK_OPTION(enable || dtype == at::kFloat, "Autocast's dtype", dtype, "Half, BFloat16 or Float");
  was_enabled_ = at::autocast::is_autocast_enabled(device_type_);
  was_caching_ = at::autocast::is_autocast_cache_enabled();
  previous_dtype_ = at::autocast::get_autocast_dtype(device_type_);

  internal::enter_autocast_rules(device_type_, rules_);
  // LibTorch's cache goes stale after a step, is shared between threads, and ignores a change of dtype.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_enabled(device_type_, enable);
  if (enable) at::autocast::set_autocast_dtype(device_type_, dtype);
}

Autocast::~Autocast() {
  at::autocast::set_autocast_dtype(device_type_, previous_dtype_);
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace ampguard
