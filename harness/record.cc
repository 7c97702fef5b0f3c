#include "harness/record.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/version.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "harness/witness.h"
#include "tools/build/source_digest.h"

namespace ampguard::harness {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

// JSON has no infinity or NaN.
Json number(double value) { return std::isfinite(value) ? Json(value) : Json(c10::str(value)); }

Json arm_record(const ArmRecord& arm) {
  Json steps = Json::array();
  for (const StepRecord& step : arm.steps) {
    steps.push_back({step.loss ? number(*step.loss) : Json(), number(step.scale), step.applied});
  }
  Json violations = Json::array();
  for (const Violation& violation : arm.violations) violations.push_back(violation.name + ": " + violation.detail);
  return {{"steps", steps},
          {"launches",
           {{"measure", arm.launches.measure_launches},
            {"decide", arm.launches.decide_launches},
            {"commit", arm.launches.commit_launches}}},
          {"error", arm.error.value_or("")},
          {"violations", violations}};
}

Json environment() {
  // Simulated devices must never be named as GPUs.
  const kernels::CudaEnvironment cuda =
      simulator::obstacle().empty() ? kernels::CudaEnvironment() : kernels::cuda_environment();
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  const int64_t cudnn = hooks.hasCuDNN() ? hooks.versionRuntimeCuDNN() : 0;
  return {{"libtorch", TORCH_VERSION},
          {"cuda", cuda.runtime_version},
          {"cudnn", cudnn > 0 ? c10::str(cudnn / 10000, ".", cudnn / 100 % 100, ".", cudnn % 100) : ""},
          {"driver", cuda.driver_version},
          {"gpus", cuda.gpus}};
}

}  // namespace

std::string make_record(const std::string& case_name, const Case& whole, const Check& check,
                        testing::BackendName backend, const Judgement& judgement) {
  Json all_checks = Json::array();
  for (const Check& each : whole.checks) all_checks.push_back(each.name);
  const Json record = {
      {"format", kFormatVersion},
      {"sources", source_digest()},
      {"case", case_name},
      {"check", check.name},
      {"checks", all_checks},
      {"backend", to_string(backend)},
      {"status", to_string(judgement.status)},
      {"reason", judgement.reason},
      {"report", {{"url", whole.report.url}, {"symptom", whole.report.symptom}, {"cause", whole.report.cause}}},
      {"recipe", check.recipe == Recipe::kStock ? "stock" : "modelled"},
      {"evidence", evidence_of(check)},
      {"reported", arm_record(judgement.reported)},
      {"fixed", arm_record(judgement.fixed)},
      {"environment", environment()},
  };
  return record.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace ampguard::harness
