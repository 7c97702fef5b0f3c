// A golden run asks whether a model still trains as it did. docs/suite/golden_runs.md shows how to write and
// record one.
//
//   AMPGUARD_CASE(failure) {
//     add_golden_run(failure, "fp16", [](Run& run) { trainer_for(run, model, optimizer, loss).fit(batches); });
//   }
//
// Its curve is the loss, gradient norm and scale of each step that the run records.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>

#include "harness/check.h"
#include "harness/curve.h"
#include "harness/judge.h"

namespace ampguard::harness {

struct RecordedCurve {
  std::string environment;
  Curve curve;
};

struct GoldenRun {
  CurveTolerance tolerance;
  std::string environment;                                // This names the current environment.
  std::map<std::string, RecordedCurve> recordings = {};   // Each back end has its own recording.
  std::optional<RecordedCurve> reference = std::nullopt;  // Another program has recorded this curve.
};

Check& add_golden_run(Case& failure, const std::string& name, Arm run, const CurveTolerance& tolerance = {},
                      Where where = Where::current());

// This function gives each golden run its part of <name>.golden.json and <name>.reference.json beside the case's file.
void attach_curves(Case& failure, const std::filesystem::path& case_file);

// This function writes <name>.golden.json anew for each back end that runs here. It throws, and writes nothing, unless
// every golden run repeats bit for bit and agrees with its reference.
void record_curves(const Case& failure, const std::filesystem::path& case_file, std::ostream& out);

Judgement judge_golden_run(const Check& check, testing::BackendName backend);

std::string evidence_of(const GoldenRun& golden);

}  // namespace ampguard::harness
