#include "tools/bench/workloads.h"

#include <numeric>
#include <random>
#include <stdexcept>

namespace ampguard::bench {
namespace {

// ResNet-50 without its last bias has 160 tensors, from 64 elements to 2.4 million.
std::vector<int64_t> resnet50_sizes() {
  std::vector<int64_t> sizes;
  const auto add_convolution = [&](int64_t in, int64_t out, int64_t side) {
    sizes.insert(sizes.end(), {in * out * side * side, out, out});
  };
  add_convolution(3, 64, 7);
  int64_t channels = 64;
  for (const auto& [width, blocks] : {std::pair<int64_t, int>{64, 3}, {128, 4}, {256, 6}, {512, 3}}) {
    add_convolution(channels, 4 * width, 1);
    for (int block = 0; block < blocks; ++block) {
      add_convolution(channels, width, 1);
      add_convolution(width, width, 3);
      add_convolution(width, 4 * width, 1);
      channels = 4 * width;
    }
  }
  sizes.push_back(channels * 1000);
  return sizes;
}

}  // namespace

int64_t Workload::parameters() const { return std::accumulate(sizes.begin(), sizes.end(), int64_t{0}); }

Workload workload_named(const std::string& name) {
  Workload workload{.name = name, .sizes = resnet50_sizes()};
  if (name == "fp16") {
    workload.type = c10::kHalf;
  } else if (name == "bf16" || name == "compact") {
    workload.compact = name == "compact";
    workload.type = c10::kBFloat16;
  } else if (name == "sgd") {
    workload.sgd = true;
  } else if (name == "small" || name == "backward") {
    workload.by_backward = name == "backward";
    workload.with_peers = !workload.by_backward;
    std::mt19937 random(1);
    workload.sizes.resize(5000);
    for (int64_t& size : workload.sizes) size = 900 + static_cast<int64_t>(random() % 201);
  } else if (name == "ema") {
    workload.ema = true;
    workload.with_peers = false;
  } else if (name == "large") {
    for (int64_t& size : workload.sizes) size *= 10;
    workload.with_peers = false;
  } else if (name != "fp32") {
    throw std::invalid_argument("there is no workload named '" + name +
                                "'; choose from fp32, fp16, bf16, compact, sgd, small, backward, ema, large");
  }
  return workload;
}

}  // namespace ampguard::bench
