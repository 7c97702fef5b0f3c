#include "harness/arm.h"

#include <gtest/gtest.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>

#include "ampguard/distributed/engines/watchdog.h"
#include "ampguard/testing/on_ranks.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::harness {
namespace {

using c10::ivalue::Tuple;

void run_in_this_process(const Arm& arm, testing::BackendName name, Run& run, ArmOutcome& result) {
  const testing::BackendScope scope(name);
  const kernels::Backend& backend = testing::backend_named(name);
  const kernels::Counters before = backend.counters();
  try {
    arm(run);
  } catch (const std::exception& error) {
    result.error = result.exception = message_of(error);
  }
  // On a rank, the simulator's findings stay where they are, and fail the job when the rank ends.
  for (const std::string& finding : run.ranks() ? std::vector<std::string>() : simulator::take_findings()) {
    result.trouble += "\n  " + finding;
  }
  const kernels::Counters after = backend.counters();
  result.launches = {.measure_launches = after.measure_launches - before.measure_launches,
                     .decide_launches = after.decide_launches - before.decide_launches,
                     .commit_launches = after.commit_launches - before.commit_launches};
}

// A rank writes all that it has after every change, because it may be killed at any time.
void write_rank(const std::filesystem::path& path, const Run& run, const ArmOutcome& result) {
  std::vector<c10::IValue> observations;
  for (const auto& [name, observation] : run.observations()) {
    c10::Dict<std::string, at::Tensor> values;
    for (const auto& item : observation.values) values.insert(item.key(), item->cpu().to_dense());
    observations.emplace_back(Tuple::create(name, observation.step, values));
  }
  std::vector<c10::IValue> steps;
  steps.reserve(run.steps().size());
  for (const StepRecord& step : run.steps())
    steps.emplace_back(Tuple::create({step.loss, step.scale, step.applied, step.grad_norm, step.stock_optimizer}));
  const kernels::Counters& launches = result.launches;
  const std::vector<char> bytes = torch::jit::pickle_save(
      Tuple::create({Tuple::create(observations), Tuple::create(steps), result.error, launches.measure_launches,
                     launches.decide_launches, launches.commit_launches}));
  const std::string partial = path.string() + ".part";
  std::ofstream(partial, std::ios::binary).write(bytes.data(), std::ssize(bytes));
  std::filesystem::rename(partial, path);
}

void read_rank(const std::filesystem::path& path, at::Device device, ArmOutcome& result) {
  const std::string bytes = testing::contents_of(path);
  if (bytes.empty()) {
    result.runs.emplace_back(device);
    return;
  }
  const auto saved = torch::jit::pickle_load({bytes.begin(), bytes.end()}).toTupleRef().elements().vec();
  std::map<std::string, Observation> observations;
  for (const c10::IValue& each : saved[0].toTupleRef().elements()) {
    const auto& fields = each.toTupleRef().elements();
    Observation& observation = observations[fields[0].toStringRef()];
    observation.step = fields[1].toInt();
    for (const auto& item : fields[2].toGenericDict()) {
      observation.values.insert(item.key().toStringRef(), item.value().toTensor());
    }
  }
  std::vector<StepRecord> steps;
  for (const c10::IValue& each : saved[1].toTupleRef().elements()) {
    const auto& fields = each.toTupleRef().elements();
    steps.push_back({.loss = fields[0].toOptional<double>(),
                     .scale = fields[1].toDouble(),
                     .applied = fields[2].toBool(),
                     .grad_norm = fields[3].toOptional<double>(),
                     .stock_optimizer = fields[4].toBool()});
  }
  if (saved[2].isString()) {
    if (!result.exception) result.exception = saved[2].toStringRef();
    result.error = c10::str(result.error.value_or(""), result.error ? "; " : "", "on rank ", result.runs.size(), ": ",
                            saved[2].toStringRef());
  }
  if (result.runs.empty()) {
    result.launches = {
        .measure_launches = saved[3].toInt(), .decide_launches = saved[4].toInt(), .commit_launches = saved[5].toInt()};
  }
  result.runs.emplace_back(device, std::move(observations), std::move(steps));
}

// The arms take turns in one job, because starting the ranks takes longer than most arms do.
std::vector<ArmOutcome> run_on_ranks(const std::vector<Arm>& arms, testing::BackendName backend, int count,
                                     bool expected_to_hang) {
  const testing::Scratch for_their_files;
  const at::Device device = testing::device_of(backend);
  const auto file_of = [&](size_t arm, int rank) { return for_their_files / c10::str(arm, "-seen-by-rank-", rank); };
  const auto timeout_file_of = [&](size_t arm, int rank) { return file_of(arm, rank).concat(".timeout"); };
  const auto end_file_of = [&](size_t arm, int rank) { return file_of(arm, rank).concat(".ended"); };
  std::vector<ArmOutcome> results(arms.size());
  const testing::Job job = testing::launch_ranks(count, [&] {
    for (size_t arm = 0; arm < arms.size(); ++arm) {
      const auto write = [&](const Run& run) { write_rank(file_of(arm, run.rank()), run, results[arm]); };
      Run run(join_ranks({.device = device.type(), .timeout = testing::kRankTimeout}), write, c10::str(arm, "-"));
      // The watchdog's thread writes a file of its own, because the rank's main thread may be writing the other one.
      internal::Watchdog::on_timeout = [file = timeout_file_of(arm, run.rank())](const char* call, Seconds timeout) {
        std::ofstream(file) << "a rank timed out after " << timeout.count() << " s in " << call;
      };
      // A GPU's libraries take seconds to start, and not equally long on each rank.
      if (expected_to_hang) run.ranks()->set_timeout(Seconds(backend == testing::BackendName::kCuda ? 15 : 1.5));
      run_in_this_process(arms[arm], backend, run, results[arm]);
      write(run);
      if (!::testing::Test::HasFailure()) std::ofstream(end_file_of(arm, run.rank())) << "ended";
    }
  });

  bool has_hung = false;
  ArmOutcome* first_to_fail = nullptr;
  for (size_t arm = 0; arm < arms.size(); ++arm) {
    ArmOutcome& result = results[arm];
    for (int rank = 0; rank < count; ++rank) read_rank(file_of(arm, rank), device, result);
    for (int rank = 0; rank < count && !result.hung; ++rank) {
      const std::string timeout = testing::contents_of(timeout_file_of(arm, rank));
      result.hung = !timeout.empty();
      if (result.hung && !result.error) result.error = timeout;
    }
    has_hung = has_hung || result.hung;
    for (int rank = 0; rank < count && first_to_fail == nullptr; ++rank) {
      if (!exists(end_file_of(arm, rank))) first_to_fail = &result;
    }
  }
  if (job.had_to_be_killed || (!job.succeeded && !has_hung)) {
    (first_to_fail != nullptr ? *first_to_fail : results.front()).trouble = "\n  the job failed:\n" + job.all_logs();
  }
  return results;
}

}  // namespace

ArmOutcome run_arm(const Arm& arm, testing::BackendName backend, int ranks, bool expected_to_hang) {
  if (ranks > 0) return run_on_ranks({arm}, backend, ranks, expected_to_hang).front();
  const testing::Scratch for_its_files;
  ArmOutcome result;
  run_in_this_process(arm, backend, result.runs.emplace_back(testing::device_of(backend)), result);
  return result;
}

std::vector<ArmOutcome> run_arms(const std::vector<Arm>& arms, testing::BackendName backend, int ranks) {
  if (ranks > 0) return run_on_ranks(arms, backend, ranks, /*expected_to_hang=*/false);
  std::vector<ArmOutcome> results;
  results.reserve(arms.size());
  for (const Arm& arm : arms) results.push_back(run_arm(arm, backend, /*ranks=*/0, /*expected_to_hang=*/false));
  return results;
}

}  // namespace ampguard::harness
