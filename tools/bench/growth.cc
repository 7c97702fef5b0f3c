// This program shows that cost grows only with the job. It measures the time of calls at two sizes, and the memory that
// a save and a load need. docs/library/performance.md has the method.
#include <malloc.h>
#include <torch/torch.h>
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "ampguard/ampguard.h"

namespace ampguard::bench {
namespace {

const std::filesystem::path& checkpoint() {
  static const auto path = std::filesystem::temp_directory_path() / c10::str("ampguard-growth-", getpid());
  return path;
}

// The time is the processor's, so that neither the disk nor other programs count.
double seconds_for(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

struct Weights : torch::nn::Module {
  explicit Weights(int64_t count, int64_t elements = 1, at::ScalarType type = at::kFloat) {
    for (int64_t index = 0; index < count; ++index)
      all.push_back(register_parameter(c10::str("weight", index), torch::rand({elements}, type)));
  }
  LossFunction loss() {
    return [this](const Batch&) { return torch::cat(all).sum(at::kFloat); };
  }
  Tensors all;
};

double average_tensors(int64_t size) {
  Weights model(size);
  SGD optimizer(model.named_parameters());
  Trainer trainer(model, optimizer, model.loss(), {.swa = SwaOptions{}, .progress_bar = false});
  return seconds_for([&] { trainer.fit(std::vector<Batch>(1), {.epochs = 2}); });
}

double add_groups(int64_t size) {
  Weights model(size);
  SGD optimizer(NamedTensors{});
  return seconds_for([&] {
    for (const auto& item : model.named_parameters()) optimizer.add_group({{item.key(), *item}});
    Trainer trainer(model, optimizer, model.loss());
    trainer.train_batch({});
    trainer.save(checkpoint());
    trainer.load(checkpoint());
  });
}

double sum_sparse_window(int64_t size) {
  constexpr int64_t kRows = 64;
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(kRows * size, 8).sparse(true));
  torch::optim::SGD optimizer(table->parameters(), 1);
  Trainer trainer(table, optimizer, [&](const Batch& batch) { return table(batch[0]).sum(); }, {.accumulate = size});
  const Tensors batches = torch::randperm(kRows * size).split(kRows);
  return seconds_for([&] {
    for (const at::Tensor& rows : batches) trainer.train_batch({rows});
  });
}

double save_stock_optimizer(int64_t size) {
  Weights model(size);
  torch::optim::Adam optimizer(model.parameters());
  Trainer trainer(model, optimizer, model.loss());
  trainer.train_batch({});
  return seconds_for([&] {
    trainer.save(checkpoint());
    trainer.load(checkpoint());
  });
}

double load_retry_window(int64_t size) {
  Weights model(1);
  SGD optimizer(model.named_parameters());
  Trainer trainer(model, optimizer, model.loss(), {.accumulate = size + 1, .retry_overflow = true});
  for (int64_t batch = 0; batch < size; ++batch) trainer.train_batch(Batch(8, torch::ones({1})));
  trainer.save(checkpoint());
  return seconds_for([&] { trainer.load(checkpoint()); });
}

double backward_after_optimizers(int64_t size) {
  Weights model(1);
  return seconds_for([&] {
    for (int64_t index = 0; index < size; ++index) const SGD discarded(model.named_parameters());
    for (int64_t pass = 0; pass < size; ++pass) model.all[0].sum().backward();
  });
}

void print_growth(const char* name, double (*seconds_at)(int64_t), int64_t size) {
  double quarter = INFINITY;
  double whole = INFINITY;
  for (int round = 0; round < 3; ++round) {
    quarter = std::min(quarter, seconds_at(size / 4));
    whole = std::min(whole, seconds_at(size));
  }
  std::cout << std::left << std::setw(22) << name << std::setw(7) << size << whole << " s  growth " << whole / quarter
            << '\n'
            << std::flush;
}

double resident_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == field && status >> kibibytes) return kibibytes * 1024;
  }
  TORCH_CHECK(false, "/proc/self/status has no ", field);
}

void print_memory(const char* name, at::ScalarType type, bool stock) {
  Weights model(16, int64_t{1} << 20, type);
  const auto optimizer =
      stock ? std::shared_ptr<torch::optim::Optimizer>(std::make_shared<torch::optim::Adam>(model.parameters()))
            : std::make_shared<AdamW>(model.named_parameters());
  Trainer trainer(model, *optimizer, model.loss());
  trainer.train_batch({});
  const auto share_more_for = [](const std::function<void()>& work) {
    malloc_trim(0);
    TORCH_CHECK(std::ofstream("/proc/self/clear_refs") << 5 << std::flush, "cannot reset the peak of resident memory");
    const double before = resident_bytes("VmRSS:");
    work();
    return (resident_bytes("VmHWM:") - before) / static_cast<double>(std::filesystem::file_size(checkpoint()));
  };
  std::cout << std::left << std::setw(22) << name << "more memory to save "
            << share_more_for([&] { trainer.save(checkpoint()); }) << ", to load "
            << share_more_for([&] { trainer.load(checkpoint()); }) << '\n';
}

void run() {
  std::cout << std::fixed << std::setprecision(3);
  print_memory("fp32", at::kFloat, /*stock=*/false);
  print_memory("bf16", at::kBFloat16, /*stock=*/false);
  print_memory("stock", at::kFloat, /*stock=*/true);
  print_growth("averaged tensors", average_tensors, 10000);
  print_growth("groups", add_groups, 10000);
  print_growth("sparse micro-batches", sum_sparse_window, 2000);
  print_growth("stock tensors", save_stock_optimizer, 10000);
  print_growth("kept micro-batches", load_retry_window, 6400);
  print_growth("destroyed optimizers", backward_after_optimizers, 10000);
  std::filesystem::remove(checkpoint());
}

}  // namespace
}  // namespace ampguard::bench

int main() try {
  ampguard::bench::run();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "growth: " << c10::GetExceptionString(error) << '\n';
  return 2;
}
