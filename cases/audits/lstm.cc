#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

namespace rnn = nn::utils::rnn;

constexpr int64_t kVocabulary = 1000;
constexpr int64_t kTags = 16;

// This model tags each token of sequences that differ in length. A batch is {tokens, lengths, tags}, with time first.
template <class Rnn>
struct Tagger : nn::Module {
  explicit Tagger(const Rnn& layers)
      : embedding(register_module("embedding", nn::Embedding(kVocabulary, layers->options.input_size()))),
        recurrent(register_module("recurrent", layers)),
        head(register_module(
            "head", nn::Linear(layers->options.hidden_size() * (layers->options.bidirectional() ? 2 : 1), kTags))) {}

  at::Tensor loss(const Batch& batch) {
    const rnn::PackedSequence packed =
        rnn::pack_padded_sequence(embedding(batch[0]), batch[1], /*batch_first=*/false, /*enforce_sorted=*/false);
    const at::Tensor states =
        std::get<0>(rnn::pad_packed_sequence(std::get<0>(recurrent->forward_with_packed_input(packed))));
    return nn::functional::cross_entropy(head(states).flatten(0, 1), batch[2].flatten());
  }

  nn::Embedding embedding;
  Rnn recurrent;
  nn::Linear head;
};

template <class Rnn>
void audit_packed(Auditor& audit, const Rnn& layers, int64_t steps, bool narrow_weights) {
  constexpr int64_t kRows = 32;
  constexpr int64_t kIgnored = -100;
  Tagger<Rnn> model(layers);
  const at::Tensor lengths = uneven_lengths(kRows, steps);
  const at::Tensor tags =
      zipf_tokens({steps, kRows}, kTags).masked_fill(torch::arange(steps).unsqueeze(1) >= lengths, kIgnored);
  audit(model, [&](const Batch& batch) { return model.loss(batch); },
        {zipf_tokens({steps, kRows}, kVocabulary), lengths, tags},
        {.narrow_weights = narrow_weights, .on_the_cpu = {1}});
}

// This model reads signals of equal length, for which the CPU has a fused LSTM.
struct SignalReader : nn::Module {
  SignalReader(int64_t channels, int64_t width)
      : filter(register_module("filter", nn::Conv1d(nn::Conv1dOptions(channels, width, 4).stride(4)))),
        lstm(register_module("lstm", nn::LSTM(nn::LSTMOptions(width, width).batch_first(true)))) {}

  at::Tensor forward(const at::Tensor& signals) { return std::get<0>(lstm(filter(signals).transpose(1, 2))); }

  nn::Conv1d filter;
  nn::LSTM lstm;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom = "This audit holds LSTMs and GRUs, on packed sequences and on plain ones, to fp64.";

  add_audit(failure, "packed_lstm", [](Auditor& audit) {
    const int64_t width = audit.size(512, 16);
    audit_packed(audit, nn::LSTM(width, width), audit.size(256, 64), /*narrow_weights=*/false);
  });

  // On CUDA an RNN computes in bf16 only if its weights are bf16, so the next two audits narrow them.
  add_audit(failure, "packed_lstm_of_two_layers_and_directions", [](Auditor& audit) {
    const int64_t width = audit.size(256, 16);
    audit_packed(audit, nn::LSTM(nn::LSTMOptions(width, width).num_layers(2).bidirectional(true)), audit.size(128, 8),
                 /*narrow_weights=*/true);
  });

  add_audit(failure, "packed_gru", [](Auditor& audit) {
    const int64_t width = audit.size(512, 16);
    audit_packed(audit, nn::GRU(width, width), audit.size(256, 32), /*narrow_weights=*/true);
  });

  // https://github.com/pytorch/pytorch/issues/150700 has wrong gradients from cuDNN on an H100, also in fp32. Its model
  // is in a separate script, whose layers and shapes this audit does not have. Its own layers are a guess, so it does
  // not list that report.
  add_audit(failure, "lstm_after_a_convolution", {.precisions = {at::kHalf, at::kBFloat16, at::kFloat}},
            [](Auditor& audit) {
              const int64_t width = audit.size(256, 16);
              const int64_t steps = audit.size(1000, 32);
              SignalReader model(16, width);
              audit(model, [&](const Batch& batch) { return torch::mse_loss(model.forward(batch[0]), batch[1]); },
                    {torch::randn({16, 16, 4 * steps}), torch::randn({16, steps, width})});
            });
}

}  // namespace ampguard::harness::audits
