// With leave_out_frozen a file lacks the frozen base, and nothing else.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

constexpr CheckpointOptions kLeaveOut = {.leave_out_frozen = true};

// The base has a tied weight and an integer one. Its values are the same on any machine.
struct Adapted : nn::Module {
  explicit Adapted(at::Device device = at::kCPU, at::ScalarType type = at::kFloat) {
    const auto sevenths = [](int64_t first) {
      return torch::arange(first, first + 9, at::kDouble).div(7).view({3, 3});
    };
    base = register_module("base", nn::Linear(3, 3));
    base->weight.requires_grad_(false).copy_(sevenths(-4));
    base->bias.requires_grad_(false).fill_(0.25);
    register_parameter("tied", base->weight, false);
    codes = register_parameter("codes", torch::tensor({1, -2, 3}, at::kChar), false);
    adapter = register_parameter("adapter", sevenths(-2).to(at::kFloat));
    register_buffer("table", torch::ones(2));
    to(device);
    cast_weights(*this, type);
  }
  at::Tensor loss(const at::Tensor& rows) {
    const Gathered weights(*base);
    const at::Tensor input = rows.to(adapter.options());
    return (base(input) * codes + input.matmul(adapter)).to(at::kFloat).square().mean();
  }
  NamedTensors whole() const {
    const Gathered weights(*this);
    return state_of(*this);
  }
  NamedTensors floating() const {
    NamedTensors all = named_parameters();
    all.erase("codes");
    return all;
  }

  nn::Linear base = nullptr;
  at::Tensor codes;
  at::Tensor adapter;
};

Batch rows() { return {torch::arange(6.0).view({2, 3}).div(4)}; }

// The optimizer has the frozen weights too.
struct Tuning {
  explicit Tuning(at::Device device, TrainerOptions options = {.leave_out_frozen = true},
                  at::ScalarType type = at::kFloat, const SharedRanks& ranks = nullptr, Split split = Split::kNothing)
      : model(device, type), optimizer(model.floating(), {.lr = 0.1}) {
    optimizer.enable_ema(0.5);
    options.progress_bar = false;
    trainer.emplace(
        model, optimizer, [this](const Batch& batch) { return model.loss(batch[0]); },
        with_ranks(options, ranks, split, {model.base.get()}));
  }
  void train(int steps) {
    for (int step = 0; step < steps; ++step) trainer->train_batch(rows());
  }

  Adapted model;
  AdamW optimizer;
  std::optional<Trainer> trainer;
};

std::vector<std::string> weights_in(const std::filesystem::path& path, const std::string& part = "model/") {
  std::vector<std::string> names;
  for (const std::string& key : read_checkpoint(path).keys()) {
    if (key.starts_with(part) && !key.ends_with("/frozen_hash")) names.push_back(key.substr(part.size()));
  }
  return names;
}

auto lacks_the_base() { return UnorderedElementsAre("adapter", "table"); }
auto holds_the_bias() { return UnorderedElementsAre("adapter", "table", "base.bias"); }

class LeaveOutFrozen : public LibraryTest {
 protected:
  const Scratch scratch_;
  const std::filesystem::path file_ = scratch_ / "run";
  Warnings warnings_;
};
AMPGUARD_RUN_ON_EACH_BACKEND(LeaveOutFrozen);

TEST_P(LeaveOutFrozen, ResumesExactlyWithOrWithoutTheOption) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const TrainerOptions options = {.swa = SwaOptions{.start_epoch = 0}, .leave_out_frozen = true};
    const std::vector<Batch> data = {rows(), rows()};
    Tuning unbroken(device(), options, type);
    unbroken.trainer->fit(data, {.epochs = 3});
    const std::filesystem::path best = scratch_ / c10::toString(type);
    std::filesystem::remove(file_);
    Tuning(device(), options, type)
        .trainer->fit(data, {.epochs = 2, .validation = data, .save_best_to = best, .save_to = file_});
    EXPECT_THAT(weights_in(best), lacks_the_base());
    EXPECT_THAT(weights_in(file_), lacks_the_base());
    for (const std::string& key : read_checkpoint(file_).keys()) {
      if (key.find("base.") == std::string::npos) continue;
      EXPECT_THAT(key, ::testing::ContainsRegex("/(frozen_hash|counts)$"));
    }
    for (const bool leave_out : {true, false}) {
      Tuning resumed(device(), {.swa = options.swa, .leave_out_frozen = leave_out}, type);
      EXPECT_THAT(resumed.trainer->load(file_).changed, IsEmpty());
      resumed.trainer->fit(data, {.epochs = 3});
      EXPECT_TENSORS(resumed.model.whole(), unbroken.model.whole());
      EXPECT_TENSORS(resumed.trainer->weights(Weights::kEma), unbroken.trainer->weights(Weights::kEma));
      resumed.trainer->save(scratch_ / "next");
      EXPECT_EQ(weights_in(scratch_ / "next").size(), leave_out ? 2 : 6);
    }
  }
  EXPECT_THAT(warnings_.messages, IsEmpty());
}

TEST_P(LeaveOutFrozen, RefusesAnotherBaseAndChangesNothing) {
  Tuning saved(device());
  saved.train(2);
  saved.trainer->save(file_);
  const std::vector<std::pair<std::string, std::function<void(Adapted&)>>> changes = {
      {"codes", [](Adapted& model) { model.codes[1].add_(1); }},
      {"codes", [](Adapted& model) { model.codes.set_data(model.codes.view({1, 3})); }},
      {"codes", [](Adapted& model) { model.codes.set_data(model.codes.view(at::kByte)); }},
      {"base.bias", [](Adapted& model) { model.base->bias.view(at::kInt)[2].add_(1); }},
      {"tied", [](Adapted& model) { model.base->weight.set_data(model.base->weight.t()); }}};
  for (const auto& [name, change] : changes) {
    Tuning other(device(), {});
    change(other.model);
    const NamedTensors before = other.model.whole();
    EXPECT_ERROR("frozen weight 'model/" + name + "', and was saved on another base",
                 other.trainer->load(file_, {.other_precision = true, .other_groups = true, .other_parts = true}));
    EXPECT_TENSORS(other.model.whole(), before);
    EXPECT_EQ(other.trainer->applied_steps(), 0);
  }
}

TEST_P(LeaveOutFrozen, SavesWhatHasChangedEvenAfterResumes) {
  const std::vector<std::function<void(Tuning&)>> changes = {
      [](Tuning& run) { run.model.base->bias.data().add_(1); },
      [](Tuning& run) { run.model.base->bias.requires_grad_(true); },
      [](Tuning& run) {
        run.model.base->bias.requires_grad_(true);
        run.train(1);
        run.model.base->bias.requires_grad_(false);
      }};
  for (const auto& change : changes) {
    Tuning first(device());
    first.train(1);
    change(first);
    first.trainer->save(file_);
    EXPECT_THAT(weights_in(file_), holds_the_bias());
    for (const bool leave_out : {true, false, true}) {
      Tuning next(device(), {.leave_out_frozen = leave_out});
      next.trainer->load(file_);
      EXPECT_TENSORS(next.model.whole(), first.model.whole());
      next.trainer->save(file_);
      if (!leave_out) continue;
      EXPECT_THAT(weights_in(file_), holds_the_bias());
    }
  }
}

TEST_P(LeaveOutFrozen, ShrinksTheFilesOfARunThatBeganWithoutIt) {
  Tuning first(device(), {});
  first.train(1);
  first.trainer->save(file_);
  Tuning next(device());
  next.trainer->load(file_);
  next.trainer->save(file_);
  EXPECT_THAT(weights_in(file_), lacks_the_base());
}

TEST_P(LeaveOutFrozen, KeepsWhatItLoadsOntoTheModelThatSavedIt) {
  for (const bool leave_out : {true, false}) {
    Adapted model(device());
    model.base->bias.requires_grad_(true);
    Checkpoint first({.leave_out_frozen = leave_out});
    first.add("model", model);
    model.base->bias.requires_grad_(false).add_(1);
    first.save(file_);
    Checkpoint second(kLeaveOut);
    second.add("model", model).load(file_);
    second.save(file_);
    EXPECT_THAT(weights_in(file_), holds_the_bias());
  }
}

TEST_P(LeaveOutFrozen, SavesEverythingIfItCameTooLate) {
  const auto check = [&](Adapted& model, torch::optim::Optimizer& optimizer) {
    model.base->bias.requires_grad_(true);
    model.loss(rows()[0]).backward();
    optimizer.step();
    model.base->bias.requires_grad_(false);
    Checkpoint(kLeaveOut).add("model", model).save(file_);
    EXPECT_THAT(weights_in(file_), Contains("base.bias"));
    optimizer.zero_grad();
    Checkpoint(kLeaveOut).add("model", model).add("optimizer", optimizer).save(file_);
    EXPECT_THAT(weights_in(file_), Contains("base.bias"));
    Checkpoint(kLeaveOut).add("optimizer", optimizer).add("model", model).save(file_);
    EXPECT_THAT(weights_in(file_), Contains("base.bias"));
    const auto warning = HasSubstr("in spite of leave_out_frozen");
    EXPECT_THAT(std::exchange(warnings_.messages, {}), ElementsAre(warning, warning, warning));
  };
  Adapted model(device());
  SGD ours(model.floating(), {.lr = 0.1});
  check(model, ours);
  torch::optim::Adam stock(std::vector{model.adapter, model.base->bias});
  check(model, stock);
}

TEST_P(LeaveOutFrozen, SavesWhatWasCastLaterAndWarnsOnce) {
  Adapted model(device());
  Checkpoint checkpoint(kLeaveOut);
  checkpoint.add("model", model);
  cast_weights(model, at::kBFloat16);
  checkpoint.save(file_);
  checkpoint.save(file_);
  EXPECT_THAT(weights_in(file_), UnorderedElementsAre("adapter", "table", "base.bias", "base.weight", "tied"));
  EXPECT_THAT(warnings_.messages, ElementsAre(HasSubstr("Load, cast and freeze the base first")));
}

TEST_P(LeaveOutFrozen, KnowsItsBaseInAnotherPrecision) {
  for (const auto& [then, now] : {std::pair(at::kFloat, at::kBFloat16), std::pair(at::kHalf, at::kFloat)}) {
    Adapted saved(device(), then);
    Checkpoint(kLeaveOut).add("model", saved).save(file_);
    Adapted model(device(), now);
    // The adapter is not what is refused.
    model.adapter.set_data(saved.adapter.clone());
    const Checkpoint checkpoint = Checkpoint().add("model", model);
    EXPECT_ERROR("load it with other_precision", checkpoint.load(file_));
    EXPECT_THAT(checkpoint.load(file_, {.other_precision = true}).changed, ElementsAre(HasSubstr("3 weights")));
    EXPECT_TENSORS(model.base->weight, Adapted(device(), now).base->weight);
    model.base->bias.add_(1);
    EXPECT_ERROR("another base", checkpoint.load(file_, {.other_precision = true}));
  }
}

TEST_P(LeaveOutFrozen, RefusesToTieWeightsThatDiffered) {
  nn::Module untied;
  nn::Module tied;
  const at::Tensor one = torch::ones(2, device());
  for (const char* name : {"a", "b"}) {
    untied.register_parameter(name, one.clone(), false);
    tied.register_parameter(name, one, false);
  }
  const Checkpoint checkpoint = Checkpoint(kLeaveOut).add("model", untied);
  untied.named_parameters()["b"].add_(1);
  checkpoint.save(file_);
  EXPECT_ERROR("'b' and 'a' differ", Checkpoint().add("model", tied).load(file_));
}

TEST_P(LeaveOutFrozen, HoldsForEachCheckpointThatHasTheOption) {
  Adapted teacher(device());
  Tuning run(device(), {.also_saved = Checkpoint(kLeaveOut).add("teacher", teacher), .leave_out_frozen = true});
  run.train(1);
  Checkpoint(kLeaveOut).add("trainer", *run.trainer).save(file_);
  EXPECT_THAT(weights_in(file_, "trainer/model/"), lacks_the_base());
  EXPECT_THAT(weights_in(file_, "trainer/user/teacher/"), lacks_the_base());
  teacher.codes.add_(1);
  EXPECT_ERROR("'trainer/user/teacher/codes'", Checkpoint().add("trainer", *run.trainer).load(file_));
  Tuning plain(device(), {});
  EXPECT_ERROR("needs leave_out_frozen too", Checkpoint(kLeaveOut).add("trainer", *plain.trainer));
}

TEST_P(LeaveOutFrozen, LetsLoadWeightsCheckTheBase) {
  Tuning run(device());
  run.train(1);
  run.trainer->save(file_);
  NamedTensors weights;
  for (const auto& item : read_checkpoint(file_)) {
    if (item.key().starts_with("model/")) weights.insert(item.key(), *item);
  }
  const Rename rename = [](const std::string& name) { return name.substr(name.rfind('/') + 1); };
  Adapted model(device());
  load_weights(model, weights, {.rename = rename});
  EXPECT_TENSORS(model.whole(), run.model.whole());

  Adapted other(device());
  other.codes.add_(1);
  const NamedTensors before = other.whole();
  EXPECT_ERROR("leave out the frozen 'codes'", load_weights(other, weights, {.strict = false, .rename = rename}));
  EXPECT_TENSORS(other.whole(), before);
  load_weights(other, weights, {.rename = rename, .skip = {"codes"}});
  EXPECT_TENSORS(other.adapter, run.model.adapter);
}

// The file was written on a CPU, from contiguous weights. Never write it again: it stands for what users have stored.
TEST_P(LeaveOutFrozen, LoadsAStoredFileOnAnyDeviceAndStrides) {
  const std::filesystem::path stored = "lib/testing/saved/frozen_v2.safetensors";
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    Adapted model(device(), type);
    model.base->weight.set_data(model.base->weight.t().contiguous().t());
    const Checkpoint checkpoint = Checkpoint().add("model", model);
    checkpoint.load(stored, {.other_precision = type != at::kFloat});
    EXPECT_TENSORS(model.adapter, torch::full({3, 3}, 5, type));
    model.codes.neg_();
    EXPECT_ERROR("another base", checkpoint.load(stored, {.other_precision = true}));
  }
}

TEST(LeaveOutFrozenOnRanks, GivesFilesThatAnySplitLoads) {
  const Scratch scratch;
  const auto file_of = [&](Split split) { return scratch / std::to_string(static_cast<int>(split)); };
  on_ranks(2, at::kCPU, [&](const SharedRanks& ranks) {
    const TrainerOptions options = {.leave_out_frozen = true};
    for (const Split split : kAllSplits) {
      Tuning saved(at::kCPU, options, at::kFloat, ranks, split);
      saved.train(1);
      {
        const Gathered weights(saved.model);
        saved.model.base->bias.add_(1);
      }
      saved.trainer->save(file_of(split));
      EXPECT_THAT(weights_in(file_of(split)), holds_the_bias());
      saved.train(1);
      Tuning resumed(at::kCPU, options, at::kFloat, ranks, Split::kModulesToo);
      resumed.trainer->load(file_of(split));
      resumed.train(1);
      EXPECT_TENSORS(resumed.model.whole(), saved.model.whole());
    }
    // The bias that is left out here is split over the ranks.
    Tuning wrapped(at::kCPU, options, at::kFloat, ranks, Split::kModulesToo);
    wrapped.trainer->save(scratch / "wrapped");
    EXPECT_THAT(weights_in(scratch / "wrapped"), lacks_the_base());
    wrapped.trainer->load(scratch / "wrapped");
    // One rank's refusal reaches the other, which is about to gather.
    if (ranks->rank() == 1) wrapped.model.codes.add_(1);
    EXPECT_ERROR("'model/codes'", wrapped.trainer->load(scratch / "wrapped"));
    wrapped.trainer->save(scratch / "differing");
    EXPECT_THAT(weights_in(scratch / "differing"), Contains("codes"));
    EXPECT_ERROR("the same on all ranks",
                 Tuning(at::kCPU, {.leave_out_frozen = ranks->rank() == 0}, at::kFloat, ranks));
  });
  Tuning alone(at::kCPU);
  alone.trainer->load(scratch / "wrapped");
  alone.trainer->load(file_of(Split::kModulesToo));
  EXPECT_EQ(alone.trainer->applied_steps(), 1);
}

}  // namespace
}  // namespace ampguard::testing
