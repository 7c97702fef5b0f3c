// A RecordingFile is the content of a recording, which docs/library/formats.md describes.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>

#include "ampguard/core/internal/state.h"
#include "ampguard/diagnose/internal/recorded_window.h"

namespace ampguard::internal {

struct RecordingFile {
  // The result refers to the model's tensors, and copies none.
  static RecordingFile of(const torch::nn::Module& model, RecordedWindow window);
  // Both throw CheckpointError.
  static RecordingFile read(const std::filesystem::path& from);
  void write(const std::filesystem::path& to) const;

  NamedTensors as_tensors() const;
  // Returns the size that the file would have, or a few bytes more.
  int64_t bytes() const;

  std::filesystem::path path = {};  // This is set if the file has been read.
  std::string message = {};
  std::string explanation = {};
  int64_t step = 0;
  int64_t threads = 1;
  NamedTensors settings = NamedTensors();  // A replay needs none of these, which are for the reader.

  NamedTensors parameters = NamedTensors();
  NamedTensors buffers = NamedTensors();  // A batch's own buffers are stored only where they differ from these.
  std::set<std::string> frozen = {};
  std::set<std::string> in_eval_mode = {};

  RecordedWindow window = {};
  std::optional<RecordedWindow> shrunk = std::nullopt;
};

// Ranks send each other their batches in the form that a file has.
void write_batches(const std::vector<RecordedBatch>& batches, const NamedTensors& base_buffers, const StateWriter& out);
std::vector<RecordedBatch> read_batches(const NamedTensors& base_buffers, const StateReader& in);

// A tensor that is listed twice counts once.
int64_t bytes_of(const Tensors& tensors);
int64_t bytes_of(const std::vector<RecordedBatch>& batches);

}  // namespace ampguard::internal
