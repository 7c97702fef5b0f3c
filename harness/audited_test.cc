#include "harness/audited.h"

#include <gmock/gmock.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "harness/case.h"
#include "harness/listing.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

class AuditedCase : public testing::OnEachBackend {
 public:
  static constexpr std::array kBackends = testing::kAllBackends;

 protected:
  std::string obstacle() const override { return testing::obstacle_to(GetParam()); }

  static Judgement judged(const std::function<void(Auditor&)>& name_the_model) {
    Case failure;
    add_audit(failure, "model", {.precisions = {at::kBFloat16}}, name_the_model);
    return judge(failure.checks.front(), GetParam());
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(AuditedCase);

TEST_P(AuditedCase, IsRedWithLibTorchsOwnSumOfAnEmbeddingsGradient) {
  const auto with_rules = [](bool has_rules) {
    return judged([=](Auditor& audit) {
      nn::Embedding model(2, 2);
      const auto loss = [&](const Batch& batch) {
        const c10::impl::ExcludeDispatchKeyGuard rules(has_rules ? c10::DispatchKeySet()
                                                                 : c10::DispatchKeySet(internal::kSpareDispatchKey));
        return torch::embedding(model->weight.cpu(), batch[0]).sum();
      };
      audit(model, loss, {torch::zeros({1000}, at::kLong)}, {.narrow_weights = true, .on_the_cpu = {0}});
    });
  };
  EXPECT_EQ(with_rules(true).status, Status::kVerified);
  const Judgement red = with_rules(false);
  EXPECT_EQ(red.status, Status::kRegressed);
  EXPECT_THAT(red.reason, StartsWith("aten::embedding_dense_backward is wrong in bf16\n"));
  // A sum of 1000 ones stops at 256.
  EXPECT_THAT(red.reason, HasSubstr("is off by 74.4%"));
}

TEST_P(AuditedCase, IsRedIfItHasAuditedNothingOrOnlyAPart) {
  const auto with_loss = [](const std::function<at::Tensor(const at::Tensor&)>& loss_of_weight) {
    return [=](Auditor& audit) {
      nn::Linear model(1, 1);
      model->to(at::kDouble);
      audit(model, [&](const Batch& /*batch*/) { return loss_of_weight(model->weight); }, {});
    };
  };
  const std::map<std::string, Judgement> all = {
      {"does not call audit", judged([](Auditor& /*audit*/) {})},
      {"no operator could be audited", judged(with_loss([](const at::Tensor& weight) { return weight.sum(); }))},
      {"the pass is not finite", judged(with_loss([](const at::Tensor& weight) { return weight.sum() * NAN; }))}};
  for (const auto& [reason, judgement] : all) {
    EXPECT_EQ(judgement.status, Status::kRegressed) << reason;
    EXPECT_THAT(judgement.reason, HasSubstr(reason));
  }
}

TEST(AuditedCaseInTheList, LinksItsReportsAndClaimsNoReproduction) {
  Case failure;
  add_audit(failure, "model", {.shapes_of = {"https://github.com/pytorch/pytorch/issues/59515"}},
            [](Auditor& /*audit*/) {});
  EXPECT_EQ(flaw_in(failure), "");
  EXPECT_EQ(failure.checks.at(0).name + " " + failure.checks.at(1).name, "model_fp16 model_bf16");
  EXPECT_THAT(row_in_list("audits/model", failure),
              HasSubstr("| the shapes of [pytorch 59515](https://github.com/pytorch/pytorch/issues/59515) |  | audit, "
                        "which reproduces no bug |"));
}

}  // namespace
}  // namespace ampguard::harness
