// This training job draws its options, model and source of data at random. train/combinations_test.cc runs it.
#pragma once

#include <torch/torch.h>

#include "ampguard/testing/dice.h"
#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {

struct Recipe {
  enum Source : uint8_t { kSampler, kList, kStream, kShuffled, kLoader };
  enum Norm : uint8_t { kNoNorm, kSharedNorm, kOwnNorm };

  // A `neutral` job has the same result on any number of ranks, but for the order of its sums.
  Recipe(int its_seed, bool is_neutral, bool has_ranks)
      : seed(its_seed), neutral(is_neutral), dice(its_seed), on_ranks(has_ranks) {}

  int seed;
  bool neutral;
  Dice dice;
  bool on_ranks;
  int optimizer = dice.below(6);  // The first three are ours.
  bool muon = dice.one_in(2);     // Muon takes the matrices, and is combined with that optimizer.
  bool compact = !neutral && optimizer < 3 && dice.one_in(2);
  bool grouped = optimizer < 3 && dice.one_in(2);
  at::ScalarType precision = neutral   ? at::kFloat
                             : compact ? at::kBFloat16
                                       : std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(dice.below(3));
  bool narrow_weights = compact || (precision != at::kFloat && dice.one_in(2));
  int64_t accumulate = 1 + dice.below(3);
  int schedule = dice.below(4);
  bool plateau = dice.one_in(3);
  bool by_epoch = dice.one_in(3);
  int swa = dice.below(4);                        // Weight averaging is off below 2.
  bool swa_has_a_rate = dice.one_in(2) && !muon;  // One rate for both members is refused.
  bool ema = optimizer < 3 && dice.one_in(2);
  int clipping = dice.below(3);
  Source source = static_cast<Source>(dice.below(neutral ? 3 : on_ranks ? 4 : 5));
  Norm norm = static_cast<Norm>(dice.below(neutral ? 2 : 3));
  int64_t batch_size = 6 + dice.below(3);
  // A last batch of 2 rows leaves a third rank with none, which would give its stream a place of its own.
  int64_t rows = (3 * batch_size) + (norm == kOwnNorm ? 6 : (source == kStream ? 3 : 2) + dice.below(4));
  bool dropout = !neutral && dice.one_in(2);
  bool own_seeds = source != kShuffled && dice.one_in(2);
  bool sparse = optimizer < 4 && dice.one_in(3);
  bool retry = dice.one_in(3);
  bool before_step = dice.one_in(3);
  bool bad_batches = !dice.one_in(4);
  bool gives_back = !dice.one_in(4);
  bool anomalies = !bad_batches && dice.one_in(3);
  int late_layer = dice.below(3);  // 1 unfreezes the layer in mid-run, and 2 also gives it a group then.
  bool validates = plateau || !dice.one_in(4);
  int64_t validate_every = validates && dice.one_in(2) ? 1 + dice.below(3) : 0;
  bool validates_ema = validates && ema && dice.one_in(2);
  std::optional<int64_t> patience =
      validates && dice.one_in(3) ? std::optional<int64_t>(2 + dice.below(3)) : std::nullopt;
  std::optional<int64_t> max_steps = dice.one_in(3) ? std::optional<int64_t>(3 + dice.below(6)) : std::nullopt;
  int64_t save_every = dice.below(3);
  int64_t bucket_bytes = dice.one_in(2) ? 64 : 1 << 20;
  bool skips_spikes = !neutral && dice.one_in(2);
  bool records = dice.one_in(2);
  bool leaves_out_frozen = dice.one_in(2);
  int64_t keep_last = dice.below(3);
  bool stops_by_signal = dice.one_in(2);
};

struct RandomNet : torch::nn::Module {
  RandomNet(const Recipe& recipe, const SharedRanks& ranks) : has_dropout(recipe.dropout) {
    namespace nn = torch::nn;
    torch::manual_seed(recipe.seed);
    table = register_module("table", nn::Embedding(nn::EmbeddingOptions(5, 3).sparse(recipe.sparse)));
    first = register_module("first", nn::Linear(3, 5));
    if (recipe.norm == Recipe::kSharedNorm)
      norm = nn::AnyModule(register_module("norm", SyncBatchNorm(nn::BatchNormOptions(5), ranks)));
    if (recipe.norm == Recipe::kOwnNorm) norm = nn::AnyModule(register_module("norm", nn::BatchNorm1d(5)));
    head = register_module("head", nn::Linear(5, 1));
    late = register_module("late", nn::Linear(5, 1));
    seen = register_buffer("seen", torch::zeros({}, at::kLong));
    told = register_buffer("told", torch::zeros({}, at::kLong));
    top = register_buffer("top", torch::zeros({}, at::kLong));
    own = register_buffer("own", torch::zeros({}, at::kLong));
  }

  at::Tensor forward(const at::Tensor& rows, const at::Tensor& inputs) {
    const auto through = [](auto& module, const at::Tensor& input) {
      const Gathered weights(*module);
      return module(input);
    };
    at::Tensor hidden = through(first, inputs + through(table, rows % 5)).tanh().to(at::kFloat);
    if (!norm.is_empty()) hidden = norm.forward(hidden);
    if (has_dropout) hidden = torch::dropout(hidden, 0.2, is_training());
    seen += rows.size(0);
    top.copy_(top.maximum(rows.max()));
    own += rows.sum();
    return (through(head, hidden) + late(hidden)).to(at::kFloat).squeeze(1);
  }

  bool has_dropout;
  torch::nn::Embedding table = nullptr;
  torch::nn::Linear first = nullptr;
  torch::nn::AnyModule norm;
  torch::nn::Linear head = nullptr;
  torch::nn::Linear late = nullptr;
  at::Tensor seen;
  at::Tensor told;
  at::Tensor top;
  at::Tensor own;
};

// This stream goes round the rows, from one row further on in each epoch.
struct RowStream : Stateful {
  NamedTensors state_dict() const override { return {{"place", torch::tensor({epoch, next})}}; }
  void load_state_dict(const NamedTensors& state) override {
    epoch = state["place"][0].item<int64_t>();
    next = state["place"][1].item<int64_t>();
  }
  int64_t epoch = 0;
  int64_t next = 0;
};

class RandomJob {
 public:
  static constexpr int64_t kEpochs = 3;
  enum class Place : uint8_t { kSource, kLoss, kValidation, kOnBatch, kOnStep, kOnValidation, kOnEpoch };

  // These values outlive a job, as a log would.
  struct Story {
    std::vector<std::string> events;
    std::vector<std::string> validations;
    std::vector<int64_t> rows;       // These are this rank's rows, as on_batch got them.
    std::filesystem::path failures;  // A job whose recipe records writes to this folder, unless it is empty.
  };

  RandomJob(const Recipe& recipe, at::Device device, const SharedRanks& ranks, Split split, Story& story)
      : recipe_(recipe), device_(device), ranks_(ranks), story_(story), net_(recipe, ranks) {
    net_.to(device);
    if (ranks && recipe.own_seeds) ranks->seed_each_rank(recipe.seed);
    make_optimizer();
    if (recipe.narrow_weights) cast_weights(net_, recipe.precision);
    make_schedule();
    if (recipe.source == Recipe::kLoader)
      loader_ = torch::data::make_data_loader(
          torch::data::datasets::TensorDataset(torch::arange(recipe.rows)).map(Stack()), recipe.batch_size);
    trainer.emplace(
        net_, *optimizer_, [this](const Batch& batch) { return loss(batch); },
        options(recipe.optimizer < 3 ? split : Split::kNothing));
  }

  FitOptions plan() {
    FitOptions plan{.epochs = kEpochs, .max_steps = recipe_.max_steps, .validate_every = recipe_.validate_every};
    if (!recipe_.validates) return plan;
    plan.validation = Sampler(13, {.batch_size = 7, .ranks = ranks_}).batches([](const at::Tensor& rows) {
      return batch_of(rows + 100);
    });
    plan.monitor.patience = recipe_.patience;
    if (recipe_.validates_ema) plan.validate_with.weights = Weights::kEma;
    if (recipe_.swa >= 2 && recipe_.validate_every > 0) plan.validate_with.refresh_batch_norm_on = plan.validation;
    return plan;
  }

  Batches data() {
    const auto load = [this](const at::Tensor& rows) {
      reach(Place::kSource);
      Batch batch = batch_of(rows);
      if (!recipe_.neutral) batch[1] += torch::rand_like(batch[1]) / 8;
      return batch;
    };
    const auto deal = [this](const at::Tensor& rows) {
      return ranks_ ? rows.tensor_split(ranks_->size())[ranks_->rank()] : rows;
    };
    if (recipe_.source == Recipe::kSampler)
      return Sampler(recipe_.rows, {.batch_size = recipe_.batch_size, .ranks = ranks_}).batches(load);
    if (recipe_.source == Recipe::kLoader) {
      return Batches::from(*loader_, [load](const auto& example) { return load(example.data); });
    }
    if (recipe_.source == Recipe::kStream) {
      return Batches::stateful(stream_, [=, this](const Batches::Visitor& visit) {
        while (stream_.next < recipe_.rows) {
          const int64_t first = std::exchange(stream_.next, std::min(stream_.next + recipe_.batch_size, recipe_.rows));
          if (const at::Tensor mine = deal((torch::arange(first, stream_.next) + stream_.epoch) % recipe_.rows);
              mine.numel() > 0)
            visit(load(mine));
        }
        ++stream_.epoch;
        stream_.next = 0;
      });
    }
    // Every rank draws the same order and the same noise, and takes its share.
    return Batches([=, this](const Batches::Visitor& visit) {
      const bool shuffles = recipe_.source == Recipe::kShuffled;
      for (const at::Tensor& rows :
           (shuffles ? torch::randperm(recipe_.rows) : torch::arange(recipe_.rows)).split(recipe_.batch_size)) {
        reach(Place::kSource);
        Batch batch = batch_of(deal(rows));
        if (shuffles) batch[1] += torch::rand({3}) / 8;
        if (batch[0].numel() > 0) visit(batch);
      }
    });
  }

  // All ranks have to call this method.
  NamedTensors ending() {
    NamedTensors all;
    for (const auto& item : trainer->weights(Weights::kLive)) all.insert("master of " + item.key(), *item);
    for (const auto& item : recipe_.ema ? trainer->weights(Weights::kEma) : NamedTensors())
      all.insert("EMA of " + item.key(), *item);
    const Gathered whole(net_);
    all.update(state_of(net_));
    if (recipe_.neutral) all.erase("own");
    // What on_batch has added since the last step is merged only with the next.
    if (recipe_.neutral) all.erase("told");
    if (recipe_.neutral) all.insert("told of earlier", torch::tensor(told_at_last_step_));
    all.insert("counts", torch::tensor({turns_, trainer->applied_steps(), trainer->epochs_done()}));
    all.insert("rate and scale",
               torch::tensor({optimizer_->param_groups().back().options().get_lr(), trainer->scaler().get_scale()}));
    return all;
  }

  std::function<void(Place)> reach = [](Place /*place*/) {};

 private:
  using Stack = torch::data::transforms::Stack<torch::data::TensorExample>;
  using Loader =
      torch::data::StatelessDataLoader<torch::data::datasets::MapDataset<torch::data::datasets::TensorDataset, Stack>,
                                       torch::data::samplers::RandomSampler>;

  static Batch batch_of(const at::Tensor& rows) {
    return {rows, torch::stack({rows.sin(), rows.cos(), (rows * 2).sin()}, 1)};
  }

  std::optional<Loss> loss(const Batch& batch) {
    const at::Tensor rows = batch[0].to(device_);
    at::Tensor mean = (net_.forward(rows, batch[1].to(device_)) - (rows * 3).cos()).square().mean();
    if (!at::GradMode::is_enabled()) reach(Place::kValidation);
    // An exception from a retry would skip its window.
    if (at::GradMode::is_enabled() && !recipe_.retry && !is_replaying()) reach(Place::kLoss);
    const bool is_hit =
        recipe_.bad_batches && at::GradMode::is_enabled() && (recipe_.neutral || !ranks_ || ranks_->rank() == 1);
    const int64_t kind = is_hit ? (turns_ + recipe_.seed) % 11 : -1;
    if (kind == 1) return std::nullopt;
    if (kind == 5) return mean * NAN;
    // This batch's loss is finite, and its gradient overflows.
    if (kind == 8) return mean + ((mean - mean.detach()) * 1e30 * 1e30);
    return mean;
  }

  void make_optimizer() {
    namespace optim = torch::optim;
    NamedTensors trained = net_.named_parameters();
    for (const auto& item : recipe_.late_layer > 0 ? net_.late->named_parameters() : NamedTensors()) {
      item->set_requires_grad(false);
      if (recipe_.late_layer == 2) trained.erase("late." + item.key());
    }
    NamedTensors matrices;
    for (const auto& item : recipe_.muon ? split_for_muon(net_).matrices : NamedTensors()) {
      if (!trained.contains(item.key())) continue;
      matrices.insert(item.key(), *item);
      trained.erase(item.key());
    }
    const bool compact = recipe_.compact;
    const auto groups_of = [&](const NamedTensors& parameters) {
      return recipe_.grouped ? group_parameters(parameters, {.layers = {"first", "head"}, .layer_decay = 0.5})
                             : ParameterGroups{{.parameters = parameters}};
    };
    // One flipped bf16 rounding moves Muon's step by a percent, so a job that sums in any order needs a low rate.
    const MuonOptions muon = {.lr = recipe_.neutral ? 1e-3 : 0.02, .compact = compact};
    const auto build = [&]<class Kind>(std::type_identity<Kind> /*kind*/, const auto& parameters, const auto& options) {
      if (!recipe_.muon) {
        optimizer_ = std::make_unique<Kind>(parameters, options);
        return;
      }
      using Combined = decltype(combine(Muon(matrices), Kind(parameters, options)));
      optimizer_ = std::make_unique<Combined>(Muon(groups_of(matrices), muon), Kind(parameters, options));
    };
    using std::type_identity;
    const int kind = recipe_.optimizer;
    const ParameterGroups groups = groups_of(trained);
    if (kind == 0) build(type_identity<SGD>(), groups, SGDOptions{.lr = 0.05, .momentum = 0.9, .compact = compact});
    if (kind == 1) build(type_identity<AdamW>(), groups, AdamWOptions{.lr = 0.02, .eps = 1e-2, .compact = compact});
    if (kind == 2)
      build(type_identity<Adam>(), groups, AdamOptions{.lr = 0.02, .eps = 1e-2, .amsgrad = true, .compact = compact});
    if (kind == 3) build(type_identity<optim::SGD>(), trained.values(), optim::SGDOptions(0.05).momentum(0.9));
    if (kind == 4) build(type_identity<optim::AdamW>(), trained.values(), optim::AdamWOptions(0.02).eps(1e-2));
    if (kind == 5)
      build(type_identity<optim::RMSprop>(), trained.values(), optim::RMSpropOptions(0.005).eps(1e-2).momentum(0.5));
    if (recipe_.ema) dynamic_cast<Optimizer&>(*optimizer_).enable_ema(0.7);
  }

  void make_schedule() {
    if (recipe_.schedule == 1)
      schedule_ = std::make_unique<WarmupCosine>(*optimizer_, WarmupOptions{.warmup = 2, .steps = 14});
    if (recipe_.schedule == 2) schedule_ = std::make_unique<OneCycle>(*optimizer_, OneCycleOptions{.steps = 14});
    if (recipe_.schedule == 3) schedule_ = std::make_unique<torch::optim::StepLR>(*optimizer_, 2, 0.7);
    if (recipe_.plateau) plateau_.emplace(*optimizer_, PlateauOptions{.factor = 0.5, .patience = 0, .threshold = 0.05});
  }

  template <class... Words>
  static std::string line(const Words&... words) {
    std::ostringstream text;
    ((text << std::setprecision(17) << words << ' '), ...);
    return text.str();
  }

  void on_step(const StepResult& step) {
    const StepProgress& progress = step.progress();
    story_.events.push_back(
        line("step", progress.number, step.applied(), progress.loss.value_or(-1), progress.rates.back(), step.scale()));
    if (recipe_.late_layer > 0 && progress.number == 2 && step.applied()) {
      for (const at::Tensor& parameter : net_.late->parameters()) parameter.set_requires_grad(true);
      auto* ours = dynamic_cast<Optimizer*>(optimizer_.get());
      if (recipe_.late_layer == 2 && ours != nullptr)
        ours->add_group(net_.late->named_parameters(), {.lr = 0.03}, "late.");
      if (recipe_.late_layer == 2 && ours == nullptr) optimizer_->add_param_group({net_.late->parameters()});
    }
    reach(Place::kOnStep);
  }

  void on_batch(const Batch& batch, const BatchResult& result) {
    ++turns_;
    if (result.step && result.step->applied()) told_at_last_step_ = net_.told.item<int64_t>();
    for (const at::Tensor& row : result.status != BatchStatus::kNoData ? batch[0].unbind() : Tensors()) {
      story_.rows.push_back(row.item<int64_t>());
      net_.told += 1;
    }
    story_.events.push_back(line("batch", result.index, static_cast<int>(result.status), result.loss.value_or(-1)));
    reach(Place::kOnBatch);
  }

  TrainerOptions options(Split split) {
    TrainerOptions options{.precision = recipe_.precision,
                           .accumulate = recipe_.accumulate,
                           .scheduler = schedule_.get(),
                           .schedule_by = recipe_.by_epoch ? ScheduleBy::kEpoch : ScheduleBy::kAppliedStep,
                           .detect_anomaly = recipe_.anomalies,
                           .retry_overflow = recipe_.retry,
                           .bucket_bytes = recipe_.bucket_bytes,
                           .give_back_random_numbers = recipe_.gives_back,
                           .buffers = {{"seen", BufferRule::kSum},
                                       {"told", BufferRule::kSum},
                                       {"top", BufferRule::kMax},
                                       {"own", BufferRule::kLocal}},
                           .plateau = plateau_ ? &*plateau_ : nullptr};
    if (recipe_.precision == at::kHalf) options.scaler = {.init_scale = 4096, .growth_interval = 2};
    if (recipe_.swa >= 2)
      options.swa = {.start_epoch = recipe_.swa - 2,
                     .lr = recipe_.swa_has_a_rate ? std::optional(0.01) : std::nullopt,
                     .anneal_epochs = 2};
    if (recipe_.skips_spikes) options.skip_spikes = {.deviations = 2, .history = 4};
    if (recipe_.records) options.record_failures_to = story_.failures;
    options.leave_out_frozen = recipe_.leaves_out_frozen;
    options.recording = {.max_files = 3, .shrink_seconds = 0.02};
    if (recipe_.clipping == 1) options.max_grad_norm = 0.5;
    if (recipe_.clipping == 2) options.max_grad_value = 0.1;
    options.also_saved.add("turns", turns_).add("told", told_at_last_step_);
    options.callbacks = {.on_batch = std::bind_front(&RandomJob::on_batch, this),
                         .on_step = std::bind_front(&RandomJob::on_step, this),
                         .on_epoch =
                             [this](const EpochResult& epoch) {
                               const Metrics metrics = epoch.validation.value_or(ValidationResult()).metrics;
                               story_.events.push_back(line("epoch", epoch.epoch, epoch.loss.value_or(-1),
                                                            epoch.batches, epoch.batches_left_out, epoch.steps_skipped,
                                                            metrics.contains("loss") ? metrics.at("loss") : -1));
                               reach(Place::kOnEpoch);
                             },
                         .on_validation =
                             [this](const ValidationResult& result) {
                               story_.validations.push_back(line(result.applied_steps, result.metrics.at("loss")));
                               reach(Place::kOnValidation);
                             }};
    if (recipe_.before_step) {
      options.callbacks.before_step = [](const NamedTensors& gradients) {
        for (const auto& item : gradients) item->mul_(0.5);
      };
    }
    return with_ranks(options, ranks_, ranks_ ? split : Split::kNothing,
                      {net_.table.get(), net_.first.get(), net_.head.get()});
  }

  const Recipe& recipe_;
  at::Device device_;
  SharedRanks ranks_;
  Story& story_;
  RandomNet net_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::unique_ptr<torch::optim::LRScheduler> schedule_;
  std::optional<ReduceOnPlateau> plateau_;
  RowStream stream_;
  std::unique_ptr<Loader> loader_;
  int64_t turns_ = 0;
  int64_t told_at_last_step_ = 0;

 public:
  std::optional<Trainer> trainer;
};

}  // namespace ampguard::testing
