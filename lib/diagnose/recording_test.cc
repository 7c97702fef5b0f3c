// Tests what a Trainer records, what that costs the run, and what a Recording does with the file.
#include <sys/resource.h>
#include <torch/torch.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/root_model.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;
using Json = nlohmann::json;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Recordings : public LibraryTest {
 protected:
  TrainerOptions recording(TrainerOptions options = {}) const {
    options.record_failures_to = folder;
    return options;
  }
  static Batch good() { return RootModel::batch(device()); }
  static Batch root_of_zero() { return RootModel::batch(device(), 0); }
  static Batch nan_loss() { return RootModel::batch(device(), -1); }

  std::vector<Json> logged(const std::string& event, const std::string& field) const {
    std::vector<Json> values;
    std::ifstream lines(scratch / "log");
    for (std::string line; std::getline(lines, line);) {
      if (const Json entry = Json::parse(line); entry["event"] == event) values.push_back(entry[field]);
    }
    return values;
  }

  Scratch scratch;
  fs::path folder = scratch / "failures";
  Warnings warnings;
  RootModel model{device()};
  AdamW optimizer{model.named_parameters()};
};
AMPGUARD_RUN_ON_EACH_BACKEND(Recordings);

TEST_P(Recordings, TheLogTellsAFailureFromARoutineOverflow) {
  Trainer trainer(model, optimizer, model.loss_function(),
                  recording({.precision = at::kHalf, .scaler = {{.init_scale = 256}}, .log = scratch / "log"}));
  trainer.train_batch(good());
  trainer.train_batch(RootModel::batch(device(), 1, 30000));
  EXPECT_FALSE(fs::exists(folder));
  EXPECT_THAT(warnings.messages, IsEmpty());
  trainer.train_batch(root_of_zero());
  EXPECT_THAT(logged("step", "outcome"), ElementsAre("applied", "overflow", "non_finite_gradient"));
  EXPECT_THAT(logged("failure", "recording"), ElementsAre((folder / "step-2.safetensors").string()));
  EXPECT_THAT(warnings.messages, ElementsAre(HasSubstr("step-2.safetensors")));
}

TEST_P(Recordings, AreWrittenOnlyIfAskedForAndLeaveTheRunAsItWas) {
  std::vector<NamedTensors> states;
  for (const bool records : {false, true}) {
    torch::manual_seed(1);
    RootModel trained(device());
    AdamW adam(trained.named_parameters());
    int calls = 0;
    const auto loss = [&](const Batch& batch) {
      calls += is_replaying() ? 0 : 1;
      return trained.loss(batch);
    };
    const TrainerOptions options = {.precision = at::kHalf, .accumulate = 2};
    Trainer trainer(trained, adam, loss, records ? recording(options) : options);
    for (int index = 0; index < 24; ++index)
      trainer.train_batch(index == 12 ? root_of_zero() : (index == 17 ? nan_loss() : good()));
    states.push_back(state_of(trained));
    EXPECT_EQ(calls, 24);
    EXPECT_EQ(files_in(folder).size(), records ? 2 : 0);
  }
  EXPECT_TENSORS(states[1], states[0]);
}

TEST_P(Recordings, ASpikeReplaysWithTheGradientsThatTheRunHad) {
  for (const int64_t accumulate : {1, 3}) {
    NamedTensors seen;
    std::vector<std::optional<double>> losses(accumulate);
    fs::remove_all(folder);
    Trainer trainer(model, optimizer, model.loss_function(),
                    recording({.precision = at::kHalf,
                               .accumulate = accumulate,
                               .scaler = {{.init_scale = 2}},
                               .callbacks = {.before_step = [&](const NamedTensors& each) { seen = copies_of(each); }},
                               .skip_spikes = {{.history = 16}}}));
    for (int index = 0; index < 10 * accumulate; ++index) trainer.train_batch(good());
    for (int index = 0; index < accumulate; ++index)
      losses[index] = trainer.train_batch(RootModel::batch(device(), 1, index == 0 ? 3000 : 1)).loss;

    RootModel fresh(device());
    const NamedTensors before = state_of(fresh);
    const ReplayResult again = Recording(folder / "step-11.safetensors").replay(fresh, fresh.loss_function());
    EXPECT_EQ(again.failure, FailureKind::kSpike);
    EXPECT_EQ(again.losses, losses);
    EXPECT_TENSORS(again.gradients, seen);
    EXPECT_TENSORS(state_of(fresh), before);
  }
}

TEST_P(Recordings, AnExceptionAndAStallAreRecordedAndStillThrown) {
  const auto loss = [&](const Batch& batch) {
    TORCH_CHECK(batch[2].max().item<double>() < 5, "a weight of ", batch[2].max().item<double>(), " is too large");
    return model.loss(batch);
  };
  Trainer trainer(model, optimizer, loss, recording({.max_non_finite_losses = 2}));
  EXPECT_ERROR("of 7 is too large", trainer.train_batch(RootModel::batch(device(), 1, 7)));
  const Recording thrown(folder / "step-1.safetensors");
  EXPECT_EQ(thrown.failure(), FailureKind::kException);
  EXPECT_EQ(thrown.replay(model, loss).error, "a weight of 7 is too large");
  EXPECT_EQ(thrown.shrink(model, loss).batches().at(0).at(0).size(0), 2) << "BatchNorm needs two rows";

  trainer.train_batch(nan_loss());
  EXPECT_THROW(trainer.train_batch(nan_loss()), StalledError);
  const Recording stalled(folder / "step-1-4.safetensors");
  EXPECT_EQ(stalled.failure(), FailureKind::kStall);
  EXPECT_EQ(stalled.explain(model, loss).operation, "aten::sqrt");
}

TEST_P(Recordings, AStallAtTheFloorOrWithNoGradientSaysWhy) {
  Trainer floored(model, optimizer, model.loss_function(),
                  recording({.precision = at::kHalf,
                             .scaler = {{.init_scale = 0x1p24, .max_overflows_at_floor = 2, .dynamic = false}}}));
  floored.train_batch(good());
  EXPECT_THROW(floored.train_batch(good()), StalledError);
  const Recording at_the_floor(folder / "step-1.safetensors");
  EXPECT_EQ(at_the_floor.replay(model, model.loss_function()).failure, FailureKind::kStall);
  EXPECT_THAT(at_the_floor.explain(model, model.loss_function()).text, HasSubstr("cannot go lower"));
  EXPECT_EQ(at_the_floor.replay(model, model.loss_function(), {.scale = 8}).failure, std::nullopt);
  EXPECT_EQ(at_the_floor.replay(model, model.loss_function(), {.precision = at::kBFloat16}).failure, std::nullopt);

  const auto no_loss = [](const Batch& /*batch*/) { return std::optional<Loss>(); };
  EXPECT_THROW(Trainer(model, optimizer, no_loss, recording()).fit(std::vector<Batch>{good()}), StalledError);
  const Recording idle(folder / "step-1-2.safetensors");
  EXPECT_EQ(idle.explain(model, no_loss).cause, Cause::kNoGradient);
  EXPECT_EQ(idle.replay(model, model.loss_function()).failure, std::nullopt);
}

TEST_P(Recordings, AreCappedInNumberAndSize) {
  for (int run = 0; run < 2; ++run) {
    Trainer trainer(model, optimizer, model.loss_function(), recording({.recording = {.max_files = 2}}));
    for (int index = 0; index < 4; ++index) trainer.train_batch(root_of_zero());
  }
  EXPECT_THAT(files_in(folder), ElementsAre("step-1-2.safetensors", "step-1.safetensors"));
  EXPECT_THAT(warnings.messages,
              Contains(HasSubstr("is not recorded: " + folder.string() + " already holds 2")).Times(2));

  const auto whole = static_cast<int64_t>(fs::file_size(folder / "step-1.safetensors"));
  for (const int64_t most : {whole - 100, int64_t{100}}) {
    fs::remove_all(folder);
    Trainer(model, optimizer, model.loss_function(), recording({.recording = {.max_bytes = most}}))
        .train_batch(root_of_zero());
    if (most > 100) {
      EXPECT_LE(fs::file_size(folder / "step-1.safetensors"), most);
    }
  }
  EXPECT_THAT(files_in(folder), IsEmpty());
  EXPECT_THAT(warnings.messages, Contains(HasSubstr("recording.max_bytes is 100")).Times(2)) << "at the start, too";
  EXPECT_ERROR("recording.max_files must be at least 1",
               Trainer(model, optimizer, model.loss_function(), recording({.recording = {.max_files = 0}})));
}

TEST_P(Recordings, AFullDiskOrABadFolderCostsOnlyTheRecording) {
  Trainer trainer(model, optimizer, model.loss_function(), recording());
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tiny = {.rlim_cur = 1000, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  const std::string error = error_from([&] { trainer.train_batch(root_of_zero()); });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(error, "no error");
  EXPECT_THAT(files_in(folder), IsEmpty());
  EXPECT_THAT(warnings.messages, ElementsAre(HasSubstr("File too large")));
  EXPECT_TRUE(trainer.train_batch(good()).step->applied());

  std::ofstream(scratch / "file") << "text";
  Trainer nowhere(model, optimizer, model.loss_function(), {.record_failures_to = scratch / "file" / "failures"});
  EXPECT_THAT(warnings.messages.back(), HasSubstr("file is not a folder that can be written"));
  EXPECT_FALSE(nowhere.train_batch(root_of_zero()).step->applied());
}

TEST_P(Recordings, RefuseADamagedFileAndAnotherModel) {
  Trainer trainer(model, optimizer, model.loss_function(), recording());
  trainer.train_batch(root_of_zero());
  const fs::path file = folder / "step-1.safetensors";
  const auto read_as = [&](const std::string& bytes) {
    std::ofstream(scratch / "other", std::ios::binary) << bytes;
    return error_from([&] { Recording(scratch / "other"); });
  };
  std::string bytes = contents_of(file);
  EXPECT_THAT(read_as(bytes.substr(0, bytes.size() - 1)), HasSubstr("it is truncated"));
  bytes.back() ^= 1;
  EXPECT_THAT(read_as(bytes), HasSubstr("its checksum does not match"));
  NamedTensors newer = read_checkpoint(file);
  newer["recording"].fill_(2);
  write_checkpoint(scratch / "other", newer);
  EXPECT_ERROR("format version 2, and this release reads version 1", Recording(scratch / "other"));
  trainer.save(scratch / "other");
  EXPECT_ERROR("it is a checkpoint, and not the recording of a failure", Recording(scratch / "other"));
  EXPECT_THROW(trainer.load(file), CheckpointError);

  RootModel other(device());
  other.head = other.replace_module("head", nn::Linear(nn::LinearOptions(4, 1).bias(false)));
  other.register_parameter("gain", torch::ones({2}, device()));
  other.to(device());
  const Recording recorded(file);
  EXPECT_ERROR("it was recorded from another model. Only this model has gain. Only the recording has head.bias.",
               recorded.replay(other, other.loss_function()));
  EXPECT_EQ(recorded.explain(other, other.loss_function(), {.changed = {"gain", "head"}}).operation, "SqrtBackward0");
  EXPECT_ERROR("`changed` has 'haed'", recorded.replay(model, model.loss_function(), {.changed = {"haed"}}));
  other.layer = other.replace_module("layer", nn::Linear(2, 4));
  EXPECT_ERROR("layer.weight is [4, 2] and was [4, 3]", recorded.explain(other, other.loss_function()));
}

TEST_P(Recordings, AVersion1FileStillFailsOnAnyDeviceUntilTheModelIsMended) {
  const Recording stored("lib/testing/saved/recording_v1.safetensors");
  EXPECT_EQ(stored.step(), 2);
  EXPECT_EQ(stored.batches().size(), 2);
  const Diagnosis diagnosis = stored.explain(model, model.loss_function());
  EXPECT_EQ(diagnosis.operation, "SqrtBackward0");
  EXPECT_EQ(diagnosis.batch, 1);
  model.epsilon = 1e-3;
  EXPECT_EQ(stored.replay(model, model.loss_function()).failure, std::nullopt);
  EXPECT_THAT(stored.explain(model, model.loss_function()).text, HasSubstr("does not recur"));
  EXPECT_ERROR("needs a window that fails", stored.shrink(model, model.loss_function()));
}

TEST_P(Recordings, KeepABatchThatALoaderRefillsOrTheLossFunctionChanges) {
  for (const bool refills : {false, true}) {
    fs::remove_all(folder);
    const auto loss = [&](const Batch& batch) {
      return model.loss({refills ? batch[0] : batch[0].mul_(2), batch[1], batch[2]});
    };
    Trainer trainer(model, optimizer, loss, recording({.accumulate = 2}));
    const Batch reused = good();
    for (int index = 0; index < 40; ++index) {
      const Batch next = index == 38 ? root_of_zero() : good();
      for (size_t each = 0; each < next.size(); ++each) reused[each].data().copy_(next[each]);
      trainer.train_batch(refills ? reused : next);
    }
    const ReplayResult again = Recording(folder / "step-20.safetensors").replay(model, loss);
    EXPECT_EQ(again.failure, FailureKind::kNonFiniteGradient) << refills;
    EXPECT_TRUE(again.same_losses) << refills;
  }
}

TEST_P(Recordings, KeepTheDrawsBesideAnotherThreadsOrFromAGeneratorOfTheProgramsOwn) {
  at::Generator own = at::make_generator<at::CPUGeneratorImpl>(5);
  std::set<double> theirs;
  const auto loss = [&](const Batch& batch) {
    const at::Tensor noise = torch::randn(batch[0].sizes()) + torch::rand(batch[0].sizes(), own);
    std::thread([&] { EXPECT_TRUE(theirs.insert(torch::rand({}, at::kDouble).item<double>()).second); }).join();
    return model.loss({batch[0] + noise.to(device()), batch[1], batch[2]});
  };
  Trainer(model, optimizer, loss, recording()).train_batch(root_of_zero());
  at::Generator once = at::make_generator<at::CPUGeneratorImpl>(5);
  torch::rand({6, 3}, once);
  EXPECT_TENSORS(own.get_state(), once.get_state());
  EXPECT_TRUE(Recording(folder / "step-1.safetensors").replay(model, loss).same_losses);
}

TEST_P(Recordings, TakeTheRunsTypesModesAndRecomputedBlocks) {
  const auto loss_of = [](RootModel& net) {
    return [&net](const Batch& batch) {
      return recompute(net, [&](const Tensors& given) { return Tensors{net.loss(given)}; }, batch).front();
    };
  };
  RootModel narrow(device());
  cast_weights(narrow, at::kHalf);
  narrow.norm->eval();
  narrow.layer->weight.requires_grad_(false);
  SGD sgd(narrow.named_parameters());
  Trainer trainer(narrow, sgd, loss_of(narrow), recording({.precision = at::kHalf}));
  for (int index = 0; index < 6; ++index) trainer.train_batch(good());
  EXPECT_FALSE(fs::exists(folder));
  trainer.train_batch(root_of_zero());
  const Recording recorded(fs::directory_iterator(folder)->path());
  EXPECT_TRUE(recorded.replay(model, loss_of(model)).same_losses);
  const Diagnosis diagnosis = recorded.explain(model, loss_of(model));
  EXPECT_EQ(diagnosis.operation, "SqrtBackward0");
  EXPECT_THAT(diagnosis.text, HasSubstr("they are frozen, and require no gradient: layer.weight."));
  EXPECT_EQ(model.head->weight.scalar_type(), at::kFloat);
  EXPECT_TRUE(model.norm->is_training() && model.layer->weight.requires_grad());
}

TEST_P(Recordings, PutBackAWeightThatTheForwardPassWrites) {
  const at::Tensor teacher = model.register_parameter("teacher", torch::ones({2}, device()), /*requires_grad=*/false);
  const at::Tensor other = model.register_parameter("other", torch::ones({2}, device()), /*requires_grad=*/false);
  const auto loss = [&](const Batch& batch) {
    teacher.data().mul_(2);
    other.set_data(other * 2);
    return model.loss(batch);
  };
  Trainer(model, optimizer, loss, recording()).train_batch(root_of_zero());
  EXPECT_THAT(files_in(folder), ElementsAre("step-1.safetensors"));
  EXPECT_TENSORS(torch::cat({teacher, other}), torch::full({4}, 2.0));
}

TEST_P(Recordings, TellAGradientPenaltysOverflowFromItsNan) {
  const GradScaler* scaler = nullptr;
  const auto loss = [&](const Batch& batch) {
    const at::Tensor rows = batch[0].detach().requires_grad_();
    const Tensors slope = torch::autograd::grad({scaler->scale(model.layer(rows).sum())}, {rows}, {}, true, true);
    return scaler->unscaled(slope)[0].square().mean() * batch[1].sqrt().mean();
  };
  Trainer trainer(model, optimizer, loss, recording({.precision = at::kHalf, .scaler = {{.init_scale = 0x1p20}}}));
  scaler = &trainer.scaler();
  EXPECT_EQ(trainer.train_batch(good()).status, BatchStatus::kNonFiniteLoss);
  EXPECT_EQ(trainer.diagnoser().explain().cause, Cause::kScaleTooHigh);
  EXPECT_THAT(files_in(folder), IsEmpty());
  trainer.train_batch(nan_loss());
  EXPECT_EQ(Recording(folder / "step-1.safetensors").explain(model, loss).operation, "aten::sqrt");
}

TEST_P(Recordings, AreGreenAfterAMendThatIgnoresTheBadRowOrNarrowsADraw) {
  bool is_mended = false;
  const LossFunction ignores = [&](const Batch& batch) {
    const at::Tensor losses = model.layer(batch[0]).mean(1);
    return is_mended ? losses.masked_select(batch[1] > 0).mean() : (losses * batch[1].log()).mean();
  };
  const LossFunction draws = [&](const Batch& batch) {
    return (model.layer(batch[0]).mean(1) / torch::randint_like(batch[1], is_mended ? 1 : 0, is_mended ? 3 : 1)).mean();
  };
  for (const LossFunction& loss : {ignores, draws}) {
    fs::remove_all(folder);
    is_mended = false;
    Trainer(model, optimizer, loss, recording()).train_batch(nan_loss());
    const Recording shrunk = Recording(folder / "step-1.safetensors").shrink(model, loss);
    EXPECT_EQ(shrunk.batches().at(0).at(0).size(0), 1);
    EXPECT_EQ(shrunk.replay(model, loss).failure, FailureKind::kNonFiniteLoss);
    is_mended = true;
    EXPECT_EQ(shrunk.replay(model, loss).failure, std::nullopt);
  }
}

TEST_P(Recordings, AnOverflowHidesNoFailureOfTheSameWindow) {
  Trainer trainer(model, optimizer, model.loss_function(),
                  {.precision = at::kHalf, .accumulate = 2, .scaler = {{.init_scale = 0x1p24}}});
  trainer.train_batch(good());
  trainer.train_batch(root_of_zero());
  EXPECT_EQ(trainer.diagnoser().explain().operation, "SqrtBackward0");
}

// The ranks are processes of their own, so this process has seen nothing of the run.
TEST_P(Recordings, OfSeveralRanksAreOneFileThatOneProcessReplays) {
  const auto folder_of = [&](Split split) { return folder / std::to_string(static_cast<int>(split)); };
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      torch::manual_seed(2);
      RootModel own(ranks->device(), ranks);
      AdamW adam(own.named_parameters());
      const auto save = [&](const NamedTensors& gradients) {
        if (ranks->rank() == 0 && split == Split::kNothing) write_checkpoint(scratch / "gradients", gradients);
      };
      const auto loss = [&](const Batch& batch) {
        TORCH_CHECK(batch[2].min().item<double>() > 0, "a weight is not positive");
        return own.loss(batch);
      };
      Trainer trainer(own, adam, loss,
                      with_ranks({.precision = at::kHalf,
                                  .accumulate = 2,
                                  .scaler = {{.init_scale = 0x1p22, .backoff_factor = 0x1p-10}},
                                  .callbacks = {.before_step = save},
                                  .record_failures_to = folder_of(split),
                                  .skip_spikes = {{.history = 16}}},
                                 ranks, split, {own.layer.get()}));
      ranks->seed_each_rank(3);
      const auto window = [&](double under_the_root, double on_the_loss) {
        trainer.train_batch(RootModel::batch(ranks->device()));
        const bool is_bad = ranks->rank() == 1;
        return trainer
            .train_batch(RootModel::batch(ranks->device(), is_bad ? under_the_root : 1, is_bad ? on_the_loss : 1))
            .step->outcome();
      };
      EXPECT_EQ(window(1, 1), StepOutcome::kOverflow);
      EXPECT_EQ(window(0, 1), StepOutcome::kOverflow);
      for (int index = 0; index < 9; ++index) EXPECT_EQ(window(1, 1), StepOutcome::kApplied);
      EXPECT_ERROR("is not positive", window(1, -1));
      trainer.finish_window();
      EXPECT_EQ(window(1, 2000), StepOutcome::kSpike);
    }
  });
  for (const Split split : kAllSplits) {
    SCOPED_TRACE(static_cast<int>(split));
    EXPECT_THAT(files_in(folder_of(split)),
                ElementsAre("step-1.safetensors", "step-10.safetensors", "step-11.safetensors"));
    const Recording root(folder_of(split) / "step-1.safetensors");
    EXPECT_EQ(root.batches().size(), 4);
    EXPECT_TRUE(root.replay(model, model.loss_function()).same_losses);
    EXPECT_THAT(root.explain(model, model.loss_function()).text,
                ::testing::AllOf(HasSubstr("SqrtBackward0"), HasSubstr("micro-batch 1 of the window, on rank 1")));
    EXPECT_EQ(root.shrink(model, model.loss_function()).batches().at(0).at(0).size(0), 1);
    const ReplayResult spike = Recording(folder_of(split) / "step-11.safetensors").replay(model, model.loss_function());
    EXPECT_EQ(spike.failure, FailureKind::kSpike);
    EXPECT_TRUE(spike.same_losses);
    if (split == Split::kNothing) {
      EXPECT_TENSORS(spike.gradients, read_checkpoint(scratch / "gradients"));
    }
  }
}

class RecordingsOnAGpu : public CudaTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RecordingsOnAGpu);

// Another mask would move the loss by far more than the devices' rounding does.
TEST_P(RecordingsOnAGpu, HaveTheDrawsOfTheOtherKindOfDevice) {
  const Scratch scratch;
  const Warnings quiet;
  nn::LSTM lstm(nn::LSTMOptions(3, 4).num_layers(2).bidirectional(true).batch_first(true));
  for (const bool starts_on_the_cpu : {true, false}) {
    // A GPU's fused operators show no mask, so only the CPU's can be kept.
    const double fused = starts_on_the_cpu ? 0.5 : 0;
    lstm->options.dropout(fused);
    const auto loss = [&](const Batch& batch) {
      const at::Tensor rows = torch::dropout(batch[0] + torch::randn_like(batch[0]), 0.5, true);
      const at::Tensor states = std::get<0>(lstm(rows)).unsqueeze(1);
      const at::Tensor mixed = at::scaled_dot_product_attention(states, states, states, {}, fused);
      return mixed.abs().mean() + (mixed.sum() * 0).sqrt();
    };
    const at::Device first = starts_on_the_cpu ? at::Device(at::kCPU) : device();
    lstm->to(first);
    SGD optimizer(lstm->named_parameters());
    const fs::path folder = scratch / std::to_string(fused);
    const auto recorded = Trainer(lstm, optimizer, loss, {.record_failures_to = folder})
                              .train_batch({torch::randn({2, 5, 3}, first)})
                              .loss;
    lstm->to(starts_on_the_cpu ? device() : at::Device(at::kCPU));
    EXPECT_NEAR(Recording(folder / "step-1.safetensors").replay(lstm, loss).losses.at(0).value_or(NAN),
                recorded.value_or(NAN), 1e-6);
  }
}

class RecordingCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RecordingCost);

TEST_P(RecordingCost, AHealthyRunWaitsAndLaunchesNoMore) {
  const Scratch scratch;
  for (const auto counter : {simulator::waits, simulator::launches}) {
    std::vector<int64_t> counts;
    for (const bool is_on : {false, true}) {
      RootModel model(device());
      AdamW optimizer(model.named_parameters());
      Trainer trainer(model, optimizer, model.loss_function(),
                      {.accumulate = 2,
                       .record_failures_to = is_on ? scratch / "failures" : fs::path(),
                       .skip_spikes = is_on ? std::optional(SpikeOptions{}) : std::nullopt});
      counts.push_back(count_of_second_window(counter, trainer, RootModel::batch(device())));
    }
    EXPECT_EQ(counts[1], counts[0]);
  }
}

}  // namespace
}  // namespace ampguard::testing
