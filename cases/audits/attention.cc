#include <c10/util/ScopeExit.h>

#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

constexpr int64_t kHeadSize = 64;

// LibTorch takes the first kernel in its order that accepts a call. That is cuDNN's on some cards with some releases,
// and otherwise flash attention or, with a mask, the memory-efficient kernel. So that no report's kernel is left out,
// a GPU runs the audit with each of the three in front. The CPU's choice does not follow this order.
void audit_each_kernel(Auditor& audit, ModuleRef model, const LossFunction& loss, const Batch& batch,
                       const AuditorOptions& options = {}) {
  if (!audit.is_on_a_gpu()) {
    audit(model, loss, batch, options);
    return;
  }
  // A process's first call on a GPU may overwrite the order.
  const at::Tensor ones = torch::ones({1, 1, 8, kHeadSize}, audit.device());
  torch::scaled_dot_product_attention(ones, ones, ones);

  std::vector<int64_t> usual;
  for (const at::SDPBackend kernel : at::globalContext().sDPPriorityOrder())
    usual.push_back(static_cast<int64_t>(kernel));
  const auto restore = c10::make_scope_exit([&] { at::globalContext().setSDPPriorityOrder(usual); });
  for (const at::SDPBackend kernel :
       {at::SDPBackend::cudnn_attention, at::SDPBackend::flash_attention, at::SDPBackend::efficient_attention}) {
    std::vector<int64_t> order = usual;
    const auto chosen = std::ranges::find(order, static_cast<int64_t>(kernel));
    std::rotate(order.begin(), chosen, chosen + 1);
    at::globalContext().setSDPPriorityOrder(order);
    audit(model, loss, batch, options);
  }
}

// The query, the key and the value are {rows, heads, length, head size}.
struct Attention : nn::Module {
  Attention(const at::Tensor& queries, const at::Tensor& keys)
      : query(register_parameter("query", queries)),
        key(register_parameter("key", keys)),
        value(register_parameter("value", torch::randn(keys.sizes()))) {}

  // The heads are joined as in a transformer, so the gradient arrives with other strides than the result has.
  at::Tensor forward(const std::optional<at::Tensor>& mask, bool is_causal) const {
    return torch::scaled_dot_product_attention(query, key, value, mask, /*dropout_p=*/0, is_causal, std::nullopt,
                                               /*enable_gqa=*/query.size(1) != key.size(1))
        .transpose(1, 2)
        .flatten(2);
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct Inputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor mask = {};
  bool is_causal = false;
};

// The result gets a gradient from the normal distribution, as in the reports' scripts, and that needs no loss scale.
void audit_attention(Auditor& audit, const Inputs& inputs) {
  nn::ModuleDict model;
  const auto attention = std::make_shared<Attention>(inputs.query, inputs.key);
  model->update({{"attention", attention}});
  Batch tensors = {torch::randn(inputs.query.transpose(1, 2).sizes()).flatten(2)};
  if (inputs.mask.defined()) tensors.push_back(inputs.mask);
  const auto loss = [&](const Batch& batch) {
    const auto mask = inputs.mask.defined() ? std::optional(batch[1]) : std::nullopt;
    return (attention->forward(mask, inputs.is_causal) * batch[0]).sum();
  };
  audit_each_kernel(audit, model, loss, tensors, {.scale = 1});
}

Inputs normal_inputs(int64_t rows, int64_t heads, int64_t queries, int64_t keys) {
  return {torch::randn({rows, heads, queries, kHeadSize}), torch::randn({rows, heads, keys, kHeadSize})};
}

// Every logit of these heads ends up near `logit`. Below -88.7, the exponential of its negative overflows fp32.
void lower_logits(const at::Tensor& query, const at::Tensor& key, double logit) {
  query.mul_(0.1).select(-1, 0).fill_(1);
  key.mul_(0.1).select(-1, 0).fill_(logit * std::sqrt(kHeadSize));
}

at::Tensor causal_mask(int64_t length) { return torch::ones({1, 1, length, length}, at::kBool).tril(); }

// The mask is true for the keys that are no padding.
at::Tensor padding_mask(int64_t rows, int64_t length) {
  return torch::arange(length) < uneven_lengths(rows, length).view({rows, 1, 1, 1});
}

// The additive mask has the type's lowest number wherever `is_hidden` is true.
at::Tensor additive_mask(const at::Tensor& is_hidden, at::ScalarType type) {
  const at::Tensor lowest = torch::full({}, -INFINITY, type).nan_to_num();
  return torch::where(is_hidden, lowest, torch::zeros({}, type));
}

// The query, the key and the value are views of one projection.
struct SelfAttention : nn::Module {
  explicit SelfAttention(int64_t heads)
      : projection(register_module("projection", nn::Linear(heads * kHeadSize, 3 * heads * kHeadSize))) {}

  at::Tensor forward(const at::Tensor& states) {
    const auto parts = projection(states).unflatten(2, {3, -1, kHeadSize}).permute({2, 0, 3, 1, 4}).unbind();
    return torch::scaled_dot_product_attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2);
  }

  nn::Linear projection;
};

void audit_self_attention(Auditor& audit, const at::Tensor& states) {
  nn::Sequential model({{"attention", SelfAttention(states.size(2) / kHeadSize)}});
  const auto loss = [&](const Batch& batch) { return torch::mse_loss(model->forward(batch[0]), batch[1]); };
  audit_each_kernel(audit, model, loss, {states, torch::randn(states.sizes())}, {.scale = 1});
}

void add_usual_masks(Case& failure) {
  add_audit(failure, "padding_mask", [](Auditor& audit) {
    const int64_t rows = audit.size(16, 2);
    const int64_t length = audit.size(500, 200);
    Inputs inputs = normal_inputs(rows, audit.size(12, 1), length, length);
    inputs.mask = padding_mask(rows, length);
    audit_attention(audit, inputs);
  });

  add_audit(failure, "causal", [](Auditor& audit) {
    const int64_t length = audit.size(2048, 512);
    Inputs inputs = normal_inputs(audit.size(2, 1), audit.size(8, 1), length, length);
    inputs.is_causal = true;
    audit_attention(audit, inputs);
  });

  add_audit(failure, "additive_bias_by_distance", [](Auditor& audit) {
    const int64_t heads = audit.size(8, 1);
    const int64_t keys = audit.size(1000, 600);
    Inputs inputs = normal_inputs(audit.size(4, 1), heads, 77, keys);
    const at::Tensor slopes = torch::logspace(-8, -1, heads, /*base=*/2).view({1, heads, 1, 1});
    inputs.mask = -slopes * (torch::arange(77).unsqueeze(1) - torch::arange(keys)).abs();
    audit_attention(audit, inputs);
  });

  add_audit(failure, "shared_heads", [](Auditor& audit) {
    const int64_t length = audit.size(1024, 128);
    audit_attention(audit, {.query = torch::randn({1, audit.size(32, 8), length, kHeadSize}),
                            .key = torch::randn({1, audit.size(4, 1), length, kHeadSize}),
                            .is_causal = true});
  });

  // LibTorch's module is made of matrix products and a softmax. It refuses a key_padding_mask in a narrow type, and
  // takes no other mask that differs between rows, so this mask is only causal.
  add_audit(failure, "multihead_module", [](Auditor& audit) {
    const int64_t rows = audit.size(8, 2);
    const int64_t length = audit.size(512, 128);
    const int64_t width = audit.size(768, 16);
    nn::ModuleDict model;
    nn::MultiheadAttention attention(width, audit.size(12, 2));
    model->update({{"attention", attention.ptr()}});
    const auto loss = [&](const Batch& batch) {
      const at::Tensor states = batch[0].to(audit.precision());
      const auto [mixed, weights] = attention(states, states, states, at::Tensor(), /*need_weights=*/false, batch[1]);
      return torch::mse_loss(mixed.to(at::kFloat), batch[2]);
    };
    audit_both_ways(
        audit, model, loss,
        {torch::randn({length, rows, width}), additive_mask(~causal_mask(length).squeeze(), audit.precision()),
         torch::randn({length, rows, width})});
  });
}

void add_cudnn_reports(Case& failure) {
  // The report gives all of this: a mask, a length of 64 mod 128, and logits near -120. It names 192 too.
  add_audit(failure, "low_logits_and_half_a_tile", {.shapes_of = {"https://github.com/pytorch/pytorch/issues/196678"}},
            [](Auditor& audit) {
              const int64_t length = audit.size(704, 192);
              Inputs inputs = normal_inputs(1, 1, length, length);
              lower_logits(inputs.query, inputs.key, -120);
              inputs.mask = causal_mask(length);
              audit_attention(audit, inputs);
            });

  // The report fine-tunes Qwen2.5-0.5B on four pairs of padded texts, and finds low logits in one of its heads. The
  // length and the logits are those of its short script.
  add_audit(failure, "one_low_head_in_a_padded_batch",
            {.shapes_of = {"https://github.com/huggingface/trl/issues/7181"}}, [](Auditor& audit) {
              const int64_t rows = audit.size(8, 2);
              const int64_t length = audit.size(704, 64);
              Inputs inputs = normal_inputs(rows, audit.size(14, 4), length, length);
              lower_logits(inputs.query.select(1, 3), inputs.key.select(1, 3), -120);
              inputs.mask = causal_mask(length) & padding_mask(rows, length);
              audit_attention(audit, inputs);
            });

  // The report gives the shapes and the shift of the logits. How the shift is split between query and key is a guess.
  add_audit(failure, "one_query_with_low_logits",
            {.shapes_of = {"https://github.com/NVIDIA/cudnn-frontend/issues/1072"}}, [](Auditor& audit) {
              const Inputs inputs = normal_inputs(1, 2, 1, 128);
              lower_logits(inputs.query, inputs.key, -128);
              audit_attention(audit, inputs);
            });

  // The report gives the 128 rows, and its model has 16 heads and a boolean mask. It fails late in training, on values
  // that it does not give. The length and the low head are guessed from the reports above.
  add_audit(failure, "batch_of_128", {.shapes_of = {"https://github.com/kyutai-labs/pocket-tts/pull/264"}},
            [](Auditor& audit) {
              const int64_t rows = audit.size(128, 2);
              const int64_t length = audit.size(192, 64);
              Inputs inputs = normal_inputs(rows, audit.size(16, 2), length, length);
              lower_logits(inputs.query.select(1, 0), inputs.key.select(1, 0), -120);
              inputs.mask = causal_mask(length).repeat({rows, 1, 1, 1});
              audit_attention(audit, inputs);
            });

  // The report blames the transpose after attention without a mask. Its model, CogVideoX, has 30 heads. The length is
  // cut to the 226 tokens of text and the 1,350 of one frame.
  add_audit(failure, "transposed_result", {.shapes_of = {"https://github.com/huggingface/diffusers/issues/9768"}},
            [](Auditor& audit) {
              const int64_t length = audit.size(226 + 1350, 113);
              audit_attention(audit, normal_inputs(1, audit.size(30, 2), length, length));
            });
}

// Both reports are in fp32.
void add_memory_efficient_reports(Case& failure) {
  const std::vector<at::ScalarType> precisions = {at::kHalf, at::kBFloat16, at::kFloat};

  // The report's script gives the shapes, and hides the first 128 keys. Its thread finds that the mask of the real run
  // hides all keys from some queries, such as number 392. That the later queries are hidden too is a guess.
  const auto add_hidden = [&](const std::string& name, int64_t queries_with_keys) {
    add_audit(failure, name, {precisions, {"https://github.com/pytorch/pytorch/issues/109517"}}, [=](Auditor& audit) {
      constexpr int64_t kLength = 441;
      const int64_t rows = audit.size(32, 1);
      const int64_t heads = audit.size(12, 1);
      Inputs inputs = normal_inputs(rows, heads, kLength, kLength);
      const at::Tensor places = torch::arange(kLength);
      inputs.mask = additive_mask((places < 128) | (places >= queries_with_keys).unsqueeze(1), audit.precision())
                        .repeat({rows, heads, 1, 1});
      audit_attention(audit, inputs);
    });
  };
  add_hidden("hidden_block_of_keys", 441);
  add_hidden("queries_without_keys", 392);

  // The report gives the shapes and the constant. Its layer also has dropout, and fails after some steps of training.
  add_audit(failure, "large_constant_input", {precisions, {"https://github.com/pytorch/pytorch/issues/125674"}},
            [](Auditor& audit) {
              audit_self_attention(audit, torch::full({audit.size(50, 4), 32, audit.size(1024, 128)}, 1000.0));
            });
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom =
      "This audit holds attention to fp64, with each kind of mask and with the shapes of bugs reported on GPUs.";
  add_usual_masks(failure);
  add_cudnn_reports(failure);
  add_memory_efficient_reports(failure);
}

}  // namespace ampguard::harness::audits
