#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

// Autocast leaves a lookup in its table's type, so only narrow weights reach the narrow kernels. The target's mean is
// not 0, so the gradients of a frequent token add up as they do in training, and do not cancel.
void audit_lookup(Auditor& audit, const std::string& name, const std::shared_ptr<nn::Module>& table,
                  const std::function<at::Tensor(const Batch&)>& look_up, Batch tensors, at::IntArrayRef result) {
  nn::ModuleDict model;
  model->update({{name, table}});
  tensors.push_back(torch::randn(result) + 1);
  const auto loss = [&](const Batch& batch) { return torch::mse_loss(look_up(batch).to(at::kFloat), batch.back()); };
  audit_both_ways(audit, model, loss, tensors);
}

int64_t vocabulary_of(const Auditor& audit) { return audit.size(32000, 4096); }
int64_t width_of(const Auditor& audit) { return audit.size(768, 8); }

void add_tokens(Case& failure, const std::string& name, int64_t rows, int64_t length) {
  add_audit(failure, name, [=](Auditor& audit) {
    nn::Embedding table(nn::EmbeddingOptions(vocabulary_of(audit), width_of(audit)).padding_idx(1));
    audit_lookup(audit, "tokens", table.ptr(), [&](const Batch& batch) { return table(batch[0]); },
                 {zipf_tokens({rows, length}, vocabulary_of(audit))}, {rows, length, width_of(audit)});
  });
}

void add_bags(Case& failure, const std::string& name, const nn::EmbeddingBagMode& mode, bool is_weighted) {
  add_audit(failure, name, [=](Auditor& audit) {
    constexpr int64_t kTokens = 8192;
    constexpr int64_t kBags = 128;
    nn::EmbeddingBag table(nn::EmbeddingBagOptions(vocabulary_of(audit), width_of(audit)).mode(mode));
    // The bags differ in size, from a few tokens to several hundred.
    at::Tensor offsets = std::get<0>(torch::randint(kTokens, {kBags}).sort());
    offsets[0] = 0;
    const auto look_up = [&](const Batch& batch) {
      return table(batch[0], batch[1], is_weighted ? batch[2].to(table->weight.scalar_type()) : at::Tensor());
    };
    audit_lookup(audit, "bags", table.ptr(), look_up,
                 {zipf_tokens({kTokens}, vocabulary_of(audit)), offsets, torch::rand({kTokens})},
                 {kBags, width_of(audit)});
  });
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom = "This audit holds embeddings and bags of them to fp64, on tokens that repeat as words do.";

  add_tokens(failure, "16384_tokens", 32, 512);
  // CUDA has another backward kernel for up to 3,072 tokens.
  add_tokens(failure, "2048_tokens", 4, 512);

  add_bags(failure, "sums_of_bags", torch::kSum, /*is_weighted=*/false);
  add_bags(failure, "weighted_sums_of_bags", torch::kSum, /*is_weighted=*/true);
  add_bags(failure, "means_of_bags", torch::kMean, /*is_weighted=*/false);
  add_bags(failure, "maxima_of_bags", torch::kMax, /*is_weighted=*/false);
}

}  // namespace ampguard::harness::audits
