#include "harness/witness.h"

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <fstream>

#include "ampguard/testing/reference.h"
#include "harness/golden.h"

namespace ampguard::harness {

struct Witness {
  std::string bad_release;
  std::string good_release;
  testing::Json ranks;
};

namespace {

constexpr int kWitnessFormat = 1;

// A record has one number for elements that are all the same.
at::Tensor recorded_values(const testing::Json& data, int64_t elements) {
  if (!data.is_array()) return at::full({elements}, testing::to_number(data), at::kDouble);
  Values values;
  for (const testing::Json& element : data) values.push_back(testing::to_number(element));
  return at::tensor(values, at::kDouble);
}

std::string difference_from(const testing::Json& recorded, const std::string& name, const std::string& part,
                            const Run& run) {
  const at::Tensor* seen = run.has_observed(name) ? run.observations().at(name).values.find(part) : nullptr;
  if (seen == nullptr) return "only the witness observes it";
  const at::Tensor values = seen->to_dense().flatten();
  return testing::difference(values, recorded_values(recorded.at("values").at(part), values.numel()),
                             {.absolute = recorded.at("absolute"), .relative = recorded.at("relative")});
}

}  // namespace

void attach_witness(Case& failure, const std::filesystem::path& case_file) {
  const auto beside = [&](const char* extension) {
    return std::filesystem::path(case_file).replace_extension(extension);
  };
  if (!exists(beside(".json"))) {
    TORCH_CHECK(!exists(beside(".py")), "its witness has no record; run tools/witness on it");
    return;
  }
  const auto record = testing::Json::parse(std::ifstream(beside(".json")));
  TORCH_CHECK(record.at("format") == kWitnessFormat, "its witness's record has the unknown format ",
              record.at("format"));
  for (const auto& [name, ranks] : record.at("bad").at("checks").items()) {
    const auto check = std::ranges::find(failure.checks, name, &Check::name);
    TORCH_CHECK(check != failure.checks.end(), "its witness records '", name, "', which is not one of its checks");
    check->witness = std::make_shared<Witness>(
        Witness{.bad_release = record.at("bad").at("release"),
                .good_release = record.contains("good") ? record.at("good").at("release").get<std::string>() : "",
                .ranks = ranks});
  }
}

std::string disagreements(const Check& check, const ArmOutcome& reported, const std::vector<Violation>& violations) {
  if (!check.witness) return "";
  const testing::Json& ranks = check.witness->ranks;
  if (ranks.size() != reported.runs.size()) {
    return c10::str("\n  the witness ran in ", ranks.size(), " processes, and the arm in ", reported.runs.size());
  }
  std::string text;
  std::string error;
  bool hung = false;
  bool saw_a_wrong_value = false;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (error.empty()) error = ranks[rank].at("error");
    hung = hung || ranks[rank].at("hung").get<bool>();
    for (const auto& [name, recorded] : ranks[rank].at("observed").items()) {
      for (const auto& part : recorded.at("values").items()) {
        const std::string whole_name = name_of_tensor(name, part.key());
        saw_a_wrong_value = saw_a_wrong_value || std::ranges::count(violations, whole_name, &Violation::name) > 0;
        const std::string difference = difference_from(recorded, name, part.key(), reported.runs[rank]);
        if (!difference.empty()) text += c10::str("\n  ", whole_name, " (rank ", rank, "): ", difference);
      }
    }
  }
  if (hung != reported.hung) text += hung ? "\n  only the witness hung" : "\n  the witness did not hang";
  if (error.empty() != check.symptom.error.empty() || error.find(check.symptom.error) == std::string::npos) {
    text += c10::str("\n  the witness's error is '", error, "', and the symptom's '", check.symptom.error, "'");
  }
  if (!hung && error.empty() && !saw_a_wrong_value)
    text += "\n  the witness observes none of the values that are wrong";
  return text;
}

std::string reason_for_no_witness(const Check& check) {
  if (check.witness) return "";
  const bool is_a_faulty_loop = check.scenario && check.recipe == Recipe::kModelled && check.no_witness.empty();
  return is_a_faulty_loop ? "a scenario plants the mistake in a small loop of the suite's" : check.no_witness;
}

std::string evidence_of(const Check& check) {
  if (check.golden) return evidence_of(*check.golden);
  if (check.recorded) return "recorded failure";
  if (check.audited) return "audit, which reproduces no bug";
  const auto& version = check.fixed_upstream_in;
  if (check.recipe == Recipe::kStock) {
    return version ? c10::str("stock before ", version->first, ".", version->second) : "stock";
  }
  if (!check.witness) return "modelled";
  const std::string& good = check.witness->good_release;
  return "witnessed on " + check.witness->bad_release + (good.empty() ? "" : ", and mended in " + good);
}

}  // namespace ampguard::harness
