// This guard enters and leaves LibTorch's own autocast as Python's context manager does.
#pragma once

#include <ATen/autocast_mode.h>

#include <functional>

namespace ampguard::upstream {

class StockAutocast {
 public:
  // With kFloat, autocast stays off.
  StockAutocast(at::Device device, at::ScalarType dtype)
      : type_(device.type()),
        was_enabled_(at::autocast::is_autocast_enabled(type_)),
        previous_(at::autocast::get_autocast_dtype(type_)) {
    at::autocast::set_autocast_enabled(type_, dtype != at::kFloat);
    if (dtype != at::kFloat) at::autocast::set_autocast_dtype(type_, dtype);
  }
  ~StockAutocast() {
    at::autocast::clear_cache();
    at::autocast::set_autocast_dtype(type_, previous_);
    at::autocast::set_autocast_enabled(type_, was_enabled_);
  }
  StockAutocast(const StockAutocast&) = delete;
  StockAutocast& operator=(const StockAutocast&) = delete;

 private:
  at::DeviceType type_;
  bool was_enabled_;
  at::ScalarType previous_;
};

inline at::Tensor under_stock_autocast(at::Device device, at::ScalarType dtype,
                                       const std::function<at::Tensor()>& work) {
  const StockAutocast autocast(device, dtype);
  return work();
}

}  // namespace ampguard::upstream
