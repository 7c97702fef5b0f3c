#include "ampguard/diagnose/failure_recorder.h"

#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/root_model.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

class OwnLoop : public LibraryTest {
 protected:
  static std::vector<Batch> batches(size_t count) {
    std::vector<Batch> made;
    while (made.size() < count) made.push_back(RootModel::batch(device()));
    return made;
  }

  void expect_recording(const std::string& name, FailureKind kind, const std::string& operation, size_t window = 1) {
    const Recording recording(folder / name);
    RootModel fresh(device());
    EXPECT_EQ(recording.failure(), kind) << name;
    EXPECT_EQ(recording.batches().size(), window) << name;
    EXPECT_TRUE(recording.replay(fresh, fresh.loss_function()).same_losses) << name;
    EXPECT_EQ(recording.explain(fresh, fresh.loss_function()).operation, operation) << name;
  }

  Scratch scratch;
  fs::path folder = scratch / "failures";
  Warnings quiet;
  RootModel model{device()};
};
AMPGUARD_RUN_ON_EACH_BACKEND(OwnLoop);

TEST_P(OwnLoop, RecordsFailuresAndNoRoutineOverflowAndChangesNothing) {
  for (const bool stock : {false, true}) {
    std::vector<NamedTensors> states;
    fs::remove_all(folder);
    for (const bool records : {false, true}) {
      RootModel trained(device());
      load_into(trained, state_of(model));
      torch::manual_seed(1);
      const auto optimizer = optimizer_for(trained, stock);
      GradScaler scaler(device(), {.init_scale = 256});
      std::vector<Batch> data = batches(30);
      data[3] = RootModel::batch(device(), 1, 30000);
      data[20] = RootModel::batch(device(), 0);
      data[25] = RootModel::batch(device(), -1);
      data[29] = RootModel::batch(device(), 0);
      std::optional<FailureRecorder> recorder;
      if (records)
        recorder.emplace(trained, *optimizer, trained.loss_function(), folder,
                         FailureRecorderOptions{.precision = at::kHalf});
      const auto unwatched = [&](const Batch& batch) {
        const Autocast fp16(device(), at::kHalf);
        return trained.loss(batch);
      };
      for (size_t index = 0; index < data.size(); ++index) {
        std::optional<FailureGuard> guard;
        if (records) guard.emplace(*recorder, data[index]);
        scaler.scale(records ? guard->loss() : unwatched(data[index])).backward();
        if (index % 2 == 0) continue;
        scaler.step(*optimizer, 2);
        scaler.update();
        optimizer->zero_grad();
      }
      recorder.reset();
      states.push_back(state_of(trained));
    }
    EXPECT_TENSORS(states[1], states[0]);
    ASSERT_THAT(files_in(folder), ElementsAre("step-10.safetensors", "step-11.safetensors", "step-12.safetensors"));
    expect_recording("step-10.safetensors", FailureKind::kNonFiniteGradient, "SqrtBackward0", 2);
    expect_recording("step-11.safetensors", FailureKind::kNonFiniteLoss, "aten::sqrt", 2);
    expect_recording("step-12.safetensors", FailureKind::kNonFiniteGradient, "SqrtBackward0", 2);
  }
}

TEST_P(OwnLoop, KeepsTheWeightsThatABareStepSpoils) {
  for (const double under_the_root : {0, -1}) {
    RootModel trained(device());
    torch::optim::SGD optimizer(trained.parameters(), 0.01);
    fs::remove_all(folder);
    FailureRecorder recorder(trained, optimizer, trained.loss_function(), folder, {.recording = {.max_files = 1}});
    std::vector<Batch> data = batches(5);
    data[2] = RootModel::batch(device(), under_the_root);
    for (const Batch& batch : data) {
      FailureGuard guard(recorder, batch);
      optimizer.zero_grad();
      guard.loss().backward();
      optimizer.step();
    }
    EXPECT_TRUE(trained.head->bias.isnan().item<bool>());
    EXPECT_THAT(recorder.files(), ElementsAre(folder / "step-3.safetensors"));
    expect_recording("step-3.safetensors",
                     under_the_root == 0 ? FailureKind::kNonFiniteGradient : FailureKind::kNonFiniteLoss,
                     under_the_root == 0 ? "SqrtBackward0" : "aten::sqrt");
  }
}

TEST_P(OwnLoop, RecordsABatchThatTheLoopLeavesOutOrThrowsOn) {
  AdamW optimizer(model.named_parameters());
  FailureRecorder recorder(model, optimizer, model.loss_function(), folder, {.applied_steps = 100});
  std::vector<Batch> data = batches(6);
  data[1] = RootModel::batch(device(), -1);
  data[4][0] = torch::ones({6, 2}, device());
  for (const Batch& batch : data) {
    error_from([&] {
      FailureGuard guard(recorder, batch);
      const at::Tensor loss = guard.loss();
      if (!loss.isfinite().item<bool>()) return;
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
    });
  }
  ASSERT_EQ(recorder.files().size(), 2);
  expect_recording("step-102.safetensors", FailureKind::kNonFiniteLoss, "aten::sqrt");
  expect_recording("step-104.safetensors", FailureKind::kException, "aten::addmm");
  EXPECT_ERROR("already has a FailureRecorder", FailureRecorder(model, optimizer, model.loss_function(), folder));
}

TEST_P(OwnLoop, RecordsWithAGuardAroundOnlyTheForwardPass) {
  for (const bool stock : {false, true}) {
    fs::remove_all(folder);
    RootModel trained(device());
    const auto optimizer = optimizer_for(trained, stock);
    FailureRecorder recorder(trained, *optimizer, trained.loss_function(), folder);
    for (const Batch& batch : {RootModel::batch(device()), RootModel::batch(device(), 0)}) {
      optimizer->zero_grad();
      const at::Tensor loss = FailureGuard(recorder, batch).loss();
      loss.backward();
      optimizer->step();
    }
    ASSERT_EQ(recorder.files().size(), 1);
    expect_recording("step-2.safetensors", FailureKind::kNonFiniteGradient, "SqrtBackward0");
  }
}

TEST_P(OwnLoop, RecordsNoOverflowOfALossThatTheLoopHasWeighted) {
  AdamW optimizer(model.named_parameters());
  GradScaler scaler(device(), {.init_scale = 2});
  FailureRecorder recorder(model, optimizer, model.loss_function(), folder, {.precision = at::kHalf});
  const Batch batch = RootModel::batch(device());
  {
    FailureGuard guard(recorder, batch);
    scaler.scale(guard.loss() * 1e8).backward();
    EXPECT_EQ(scaler.step(optimizer, 1e8).outcome(), StepOutcome::kOverflow);
  }
  EXPECT_THAT(recorder.files(), ::testing::IsEmpty());
}

TEST_P(OwnLoop, RecordsAStatisticThatOverflows) {
  Blocks blocks(1, device());
  AdamW optimizer(blocks.named_parameters());
  FailureRecorder recorder(blocks, optimizer, blocks.loss_function(), folder);
  const Batch batch = batch_of(device(), 4, 1e20);
  {
    FailureGuard guard(recorder, batch);
    guard.loss().backward();
    optimizer.step();
  }
  const Recording recording(recorder.files().at(0));
  EXPECT_EQ(recording.failure(), FailureKind::kNonFiniteStatistics);
  const Diagnosis diagnosis = recording.explain(blocks, blocks.loss_function());
  EXPECT_EQ(diagnosis.operation, "aten::batch_norm");
  EXPECT_EQ(diagnosis.module, "layers.1");
}

class OwnLoopCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(OwnLoopCost);

TEST_P(OwnLoopCost, AHealthyLoopWaitsOnlyForTheForwardPassOfEachStep) {
  const Scratch scratch;
  RootModel model(device());
  AdamW optimizer(model.named_parameters());
  GradScaler scaler(device(), {.init_scale = 8});
  FailureRecorder recorder(model, optimizer, model.loss_function(), scratch / "failures", {.precision = at::kHalf});
  for (int index = 0; index < 8; ++index) {
    const Batch batch = RootModel::batch(device());
    const int64_t waits = count_of(simulator::waits, [&] {
      FailureGuard guard(recorder, batch);
      scaler.scale(guard.loss()).backward();
      if (index % 4 == 0) return;
      scaler.step(optimizer);
      scaler.update();
      optimizer.zero_grad();
    });
    if (index > 1) {
      EXPECT_EQ(waits, index % 4 == 0 ? 0 : 1) << index;
    }
  }
}

}  // namespace
}  // namespace ampguard::testing
