// This program times the tail of an optimizer step against LibTorch's own ways of doing it. docs/library/performance.md
// has the method.
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/cuda.h>
#include <torch/version.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "ampguard/core/internal/device_access.h"
#include "kernels/cpu/cpu_backend.h"
#include "tools/bench/measure.h"
#include "tools/build/source_digest.h"

namespace ampguard::bench {
namespace {

struct Request {
  std::filesystem::path json;
  c10::Device device = c10::kCPU;
  int rounds = 31;
  std::vector<std::string> workloads = {"fp32", "fp16", "bf16", "compact", "sgd", "small"};
};

void add_flags(CLI::App& app, Request& request) {
  const auto set_json = [&request](const std::string& file) {
    // `bazel run` starts a program in its own folder.
    const char* users_folder = std::getenv("BUILD_WORKING_DIRECTORY");
    request.json = std::filesystem::path(users_folder != nullptr ? users_folder : ".") / file;
    TORCH_CHECK_VALUE(std::filesystem::is_directory(request.json.parent_path()), "there is no folder for ", file);
  };
  const auto set_device = [&request](const std::string& name) { request.device = c10::Device(name); };
  app.add_option_function<std::string>("--json", set_json, "Also write the results to this file");
  app.add_option_function<std::string>("--device", set_device, "Run on cpu or cuda")->default_str("cpu");
  app.add_option_function<int>("--threads", at::set_num_threads, "Use this many threads")->check(CLI::Range(1, 1000));
  // Past 1000 rounds the scale would grow, and the fixed gradients would not match it.
  app.add_option("--rounds", request.rounds, "Time each contender this many times")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  app.add_option("--workloads", request.workloads, "Choose from fp32,fp16,bf16,compact,sgd,small,backward,ema,large")
      ->delimiter(',')
      ->capture_default_str();
}

std::string hardware_of(c10::Device device) {
  if (device.is_cuda()) {
    TORCH_CHECK(kernels::cuda_obstacle().empty(), "--device cuda: ", kernels::cuda_obstacle());
    return kernels::cuda_environment().gpus.at(std::max<int>(device.index(), 0));
  }
  std::ifstream info("/proc/cpuinfo");
  std::string model = "CPU";
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) model = line.substr(line.find(':') + 2);
  }
  return c10::str(model, ", ", at::get_num_threads(), " threads");
}

// ATEN_CPU_CAPABILITY=avx2 holds the peers to AVX2 on a processor with AVX-512, and so it holds our loops to that too.
std::string follow_libtorchs_vectors() {
  const std::vector<kernels::cpu::ChunkLoops> loops = kernels::cpu::available_loops();
  if (at::get_cpu_capability() != "AVX2" || std::string_view(loops.front().name) != "avx512") return "";
  static const std::unique_ptr<kernels::Backend> narrower = kernels::cpu::make_backend(loops.at(1));
  internal::replace_cpu_backend(narrower.get());
  return ", held to AVX2";
}

void run(const Request& request) {
#ifndef __OPTIMIZE__
  std::cerr << "This build is not optimised, so its figures mean little. Use -c opt.\n";
#endif
  std::vector<Workload> workloads;
  workloads.reserve(request.workloads.size());
  for (const std::string& name : request.workloads) workloads.push_back(workload_named(name));

  const std::time_t now = std::time(nullptr);
  std::tm utc = {};
  nlohmann::ordered_json all = {
      {"format", 1},
      {"date", c10::str(std::put_time(gmtime_r(&now, &utc), "%FT%TZ"))},
      {"sources", source_digest()},
      {"hardware", hardware_of(request.device) + (request.device.is_cpu() ? follow_libtorchs_vectors() : "")},
      {"libtorch", TORCH_VERSION},
      {"rounds", request.rounds}};
  std::cout << all["hardware"].get<std::string>() << ", LibTorch " TORCH_VERSION "\n"
            << std::fixed << std::setprecision(2);
  for (const Workload& workload : workloads) {
    const auto& result = all[workload.name] = measure(workload, request.device, request.rounds);
    std::cout << std::left << std::setw(9) << workload.name << result["milliseconds"]["ours"].get<double>() << " ms";
    for (const char* ratio : {"vs_stock", "vs_chain", "vs_tuned", "of_floor", "scaler_takes"}) {
      if (result.contains(ratio)) std::cout << "  " << ratio << ' ' << result[ratio].get<double>();
    }
    std::cout << '\n' << std::flush;
  }
  if (request.json.empty()) return;
  std::ofstream file(request.json);
  TORCH_CHECK(file << all.dump(2) << '\n' << std::flush, "cannot write ", request.json);
}

}  // namespace
}  // namespace ampguard::bench

int main(int argc, char** argv) try {
  ampguard::bench::Request request;
  CLI::App app("Times the tail of an optimizer step against LibTorch's own ways of doing it.", "bench");
  ampguard::bench::add_flags(app, request);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  ampguard::bench::run(request);
  return 0;
} catch (const c10::Error& error) {
  std::cerr << "bench: " << error.what_without_backtrace() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << "bench: " << error.what() << '\n';
  return 2;
}
