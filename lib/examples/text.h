// A Text cuts a file into batches for a model that predicts the next byte, so any file in any encoding will do.
#pragma once

#include <ampguard/ampguard.h>

#include <filesystem>
#include <memory>

namespace examples {

// A checkpoint that holds a Text has its hash, and refuses to load beside another text.
class Text : public ampguard::Stateful {
 public:
  static constexpr int64_t kBytes = 256;
  // A batch is one tensor of bytes, [rows, kContext + 1]. Each byte but the first is to be predicted.
  static constexpr int64_t kContext = 64;
  static constexpr int64_t kRows = 32;  // By default a batch has this many rows over all ranks.

  // Every tenth passage is kept for validation. Throws if the file cannot be read or is too short.
  explicit Text(const std::filesystem::path& path);

  // Each function returns this rank's share. The training batches come in a new order each epoch.
  ampguard::Batches training(const std::shared_ptr<ampguard::Ranks>& ranks = nullptr, int64_t rows = kRows,
                             uint64_t seed = 0) const;
  ampguard::Batches validation(const std::shared_ptr<ampguard::Ranks>& ranks = nullptr) const;

  ampguard::NamedTensors state_dict() const override;
  void load_state_dict(const ampguard::NamedTensors& state) override;

 private:
  at::Tensor training_;
  at::Tensor validation_;
  at::Tensor sha1_;
};

}  // namespace examples
