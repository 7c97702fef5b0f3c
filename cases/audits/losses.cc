#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

// The scores stand for a model's last layer, so the criterion gets them in the narrow type. Its module is registered so
// that a finding names it.
template <class Criterion>
struct Scored : nn::Module {
  Scored(const at::Tensor& values, const Criterion& module)
      : scores(register_parameter("scores", values)), criterion(register_module("criterion", module)) {}

  at::Tensor scores;
  Criterion criterion;
};

template <class Criterion>
void audit_criterion(Auditor& audit, const Criterion& criterion, const at::Tensor& scores, const at::Tensor& target) {
  Scored<Criterion> model(scores, criterion);
  const auto loss = [&](const Batch& batch) { return model.criterion(model.scores.to(audit.precision()), batch[0]); };
  const Batch batch_of_targets = {target.is_floating_point() ? target.to(audit.precision()) : target};
  // Only bf16 can do without autocast here, because a loss's sum over this many rows is more than fp16 holds.
  if (audit.precision() == at::kBFloat16) {
    audit_both_ways(audit, model, loss, batch_of_targets);
  } else {
    audit(model, loss, batch_of_targets);
  }
}

// Every fifth label is LibTorch's default ignore_index.
at::Tensor labels(at::IntArrayRef shape, int64_t classes) {
  const at::Tensor result = zipf_tokens(shape, classes);
  result.view(-1).slice(0, 1, std::nullopt, 5).fill_(-100);
  return result;
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom =
      "This audit holds cross-entropy, BCE, MSE, KL divergence and CTC to fp64, over many rows and many classes.";

  add_audit(failure, "cross_entropy_over_a_vocabulary", [](Auditor& audit) {
    constexpr int64_t kVocabulary = 50257;
    const int64_t tokens = audit.size(2048, 3);
    audit_criterion(audit, nn::CrossEntropyLoss(), torch::randn({tokens, kVocabulary}) * 3,
                    labels({tokens}, kVocabulary));
  });

  add_audit(failure, "smoothed_cross_entropy_over_many_tokens", [](Auditor& audit) {
    const int64_t classes = audit.size(1000, 8);
    audit_criterion(audit, nn::CrossEntropyLoss(nn::CrossEntropyLossOptions().label_smoothing(0.1)),
                    torch::randn({8192, classes}), labels({8192}, classes));
  });

  add_audit(failure, "cross_entropy_over_pixels", [](Auditor& audit) {
    const int64_t classes = audit.size(21, 4);
    const int64_t side = audit.size(256, 64);
    audit_criterion(audit, nn::CrossEntropyLoss(), torch::randn({4, classes, side, side}),
                    labels({4, side, side}, classes));
  });

  add_audit(failure, "binary_cross_entropy", [](Auditor& audit) {
    const at::Tensor scores = torch::randn({8192, audit.size(1000, 8)}) * 4;
    audit_criterion(audit, nn::BCEWithLogitsLoss(), scores, torch::full_like(scores, 0.1).bernoulli());
  });

  add_audit(failure, "squared_error", [](Auditor& audit) {
    const at::Tensor scores = torch::randn({8192, audit.size(1000, 8)});
    audit_criterion(audit, nn::MSELoss(), scores, torch::randn_like(scores));
  });

  add_audit(failure, "kl_divergence", [](Auditor& audit) {
    const at::Tensor scores = torch::randn({audit.size(1024, 2), 32000});
    audit_criterion(audit, nn::KLDivLoss(nn::KLDivLossOptions().reduction(torch::kBatchMean)), scores.log_softmax(1),
                    (scores + torch::randn_like(scores)).softmax(1));
  });

  // CTC has no narrow kernel, so it runs under autocast only.
  add_audit(failure, "ctc", [](Auditor& audit) {
    constexpr int64_t kFrames = 400;
    constexpr int64_t kLetters = 29;
    const int64_t rows = audit.size(32, 2);
    Scored<nn::CTCLoss> model(torch::randn({kFrames, rows, kLetters}), nn::CTCLoss());
    const at::Tensor frames = uneven_lengths(rows, kFrames);
    const auto loss = [&](const Batch& batch) {
      return model.criterion(model.scores.to(audit.precision()).log_softmax(2), batch[0], batch[1], batch[2]);
    };
    audit(model, loss, {torch::randint(1, kLetters, {rows, kFrames / 8}), frames, frames.floor_divide(8)},
          {.on_the_cpu = {1, 2}});
  });
}

}  // namespace ampguard::harness::audits
