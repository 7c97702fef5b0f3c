#include "tools/bench/measure.h"

#include <sys/resource.h>
#include <torch/cuda.h>
#include <torch/types.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "tools/bench/contenders.h"

namespace ampguard::bench {
namespace {

constexpr int kWarmUpRounds = 3;
// Each array takes 256 MiB, which is far more than any cache holds.
constexpr int64_t kStreamElements = int64_t{1} << 26;

double seconds_for(c10::Device device, const std::function<void()>& work) {
  const auto now = [&] {
    if (device.is_cuda()) torch::cuda::synchronize(device.index());
    return std::chrono::steady_clock::now();
  };
  const auto start = now();
  work();
  return std::chrono::duration<double>(now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Returns the bytes per second of three plain loops. Which is fastest depends on the hardware.
std::map<std::string, double> streaming_rates(const at::Tensor& a, const at::Tensor& b) {
  const auto rate = [&](int arrays, const std::function<void()>& work) {
    return arrays * static_cast<double>(a.nbytes()) / seconds_for(a.device(), work);
  };
  return {{"copy", rate(2, [&] { a.copy_(b); })},
          {"add", rate(3, [&] { b.add_(a); })},
          {"negate", rate(2, [&] { a.neg_(); })}};
}

// Rounding alone parts the contenders, and mostly in the few elements whose gradient is near zero.
void check_agreement(const std::string& name, const Tensors& theirs, const Tensors& ours, const Tensors& initial) {
  const at::Tensor our_weights = at::cat(ours);
  const auto error = ((at::cat(theirs) - our_weights).norm() / (our_weights - at::cat(initial)).norm()).item<double>();
  TORCH_CHECK(error < 1e-2, name, " and ours do not do the same work: their weights moved differently by ", error);
}

}  // namespace

nlohmann::ordered_json measure(const Workload& workload, c10::Device device, int rounds) {
  const at::NoGradGuard no_grad;
  torch::manual_seed(1);
  Tensors initial;
  Tensors gradients;
  for (const int64_t size : workload.sizes) {
    initial.push_back(torch::randn({size}, device).mul_(0.05).to(workload.type));
    gradients.push_back(torch::randn({size}, device).mul_(0.01 * kScale).to(workload.type));
  }
  std::vector<std::string> names = {"ours", "scaler"};
  if (workload.with_peers) names.insert(names.end(), {"stock", "chain", "tuned"});
  std::map<std::string, Contender> contenders;
  for (const std::string& name : names) contenders[name] = make_contender(name, initial, workload);
  const at::Tensor stream_a = torch::zeros({kStreamElements}, device);
  const at::Tensor stream_b = torch::zeros({kStreamElements}, device);

  std::map<std::string, std::vector<double>> seconds;
  std::map<std::string, std::vector<double>> rates;
  for (int round = -kWarmUpRounds; round < rounds; ++round) {
    std::ranges::rotate(names, names.begin() + 1);
    for (const std::string& name : names) {
      const Contender& contender = contenders[name];
      // The peers overwrite their gradients, so each step needs them anew.
      contender.take_gradients(gradients);
      const double taken = seconds_for(device, contender.step);
      if (round >= 0) seconds[name].push_back(taken);
    }
    for (const auto& [loop, rate] : streaming_rates(stream_a, stream_b)) {
      if (round >= 0) rates[loop].push_back(rate);
    }
  }
  // The floor is set by the fastest loop, so that it does not flatter.
  const auto fastest = std::ranges::max_element(rates, {}, [](const auto& loop) { return median(loop.second); });
  for (const double rate : fastest->second)
    seconds["floor"].push_back(static_cast<double>(workload.bytes_to_move()) / rate);

  nlohmann::ordered_json result = {{"parameters", workload.parameters()}, {"tensors", workload.sizes.size()}};
  for (const auto& [name, times] : seconds) {
    result["milliseconds"][name] = median(times) * 1e3;
    if (name == "ours") continue;
    // Ratios are taken round by round, so that a slow moment of the machine's falls on both sides of one.
    std::vector<double> ratios(times.size());
    std::ranges::transform(times, seconds["ours"], ratios.begin(), std::divides());
    result[name == "floor" ? "of_floor" : name == "scaler" ? "scaler_takes" : "vs_" + name] = median(ratios);
    if (name != "floor") check_agreement(name, contenders[name].masters(), contenders["ours"].masters(), initial);
  }
  for (const auto& [loop, measured] : rates) result["gigabytes_a_second"][loop] = median(measured) / 1e9;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  result["peak_host_mebibytes_so_far"] = usage.ru_maxrss / 1024;
  return result;
}

}  // namespace ampguard::bench
