#include "harness/record.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "ampguard/testing/environment.h"
#include "harness/curve.h"
#include "harness/witness.h"
#include "tools/build/source_digest.h"

namespace ampguard {
namespace {

using HashOfEachFile = std::map<std::string, std::string>;

HashOfEachFile& hashed_files(bool are_ours) {
  static std::array<HashOfEachFile, 2> files;
  return files.at(are_ours ? 0 : 1);
}

bool add_hashes(HashOfEachFile& files, const char* hashes) {
  std::istringstream lines(hashes);
  for (std::string line; std::getline(lines, line);) {
    const size_t gap = line.find("  ");
    files[line.substr(gap + 2)] = line.substr(0, gap);
  }
  return true;
}

}  // namespace

bool add_our_files(const char* hashes) noexcept { return add_hashes(hashed_files(/*are_ours=*/true), hashes); }
bool add_own_files(const char* hashes) noexcept { return add_hashes(hashed_files(/*are_ours=*/false), hashes); }

}  // namespace ampguard

namespace ampguard::harness {
namespace {

using Json = nlohmann::ordered_json;

Json arm_record(const ArmRecord& arm) {
  Json violations = Json::array();
  for (const Violation& violation : arm.violations) violations.push_back(violation.name + ": " + violation.detail);
  return {{"steps", curve_to_json(arm.steps)},
          {"launches",
           {{"measure", arm.launches.measure_launches},
            {"decide", arm.launches.decide_launches},
            {"commit", arm.launches.commit_launches}}},
          {"error", arm.error.value_or("")},
          {"violations", violations}};
}

}  // namespace

Json record_of(const Report& report) {
  return {{"url", report.url}, {"ticket", report.ticket}, {"symptom", report.symptom}, {"cause", report.cause}};
}

std::string with_its_sources(Json record, const testing::Environment& environment) {
  record["own_sources"] = own_digest != nullptr ? own_digest() : "";
  record["files"] = hashed_files(/*are_ours=*/true);
  record["own_files"] = hashed_files(/*are_ours=*/false);
  return testing::serialize_record(std::move(record), source_digest(), environment);
}

std::string make_record(const std::string& case_name, const Case& whole, const Check& check,
                        testing::BackendName backend, const Judgement& judgement) {
  Json all_checks = Json::array();
  for (const Check& each : whole.checks) all_checks.push_back(each.name);
  const Json record = {
      {"case", case_name},
      {"check", check.name},
      {"checks", all_checks},
      {"backend", to_string(backend)},
      {"status", to_string(judgement.status)},
      {"reason", judgement.reason},
      {"exception", judgement.exception},
      {"report", record_of(whole.report)},
      {"is_golden_run", check.golden != nullptr},
      {"evidence", evidence_of(check)},
      {"no_witness", reason_for_no_witness(check)},
      {"reported", arm_record(judgement.reported)},
      {"fixed", arm_record(judgement.fixed)},
      {"parts_at", judgement.parts_at},
  };
  return with_its_sources(record, testing::environment());
}

}  // namespace ampguard::harness
