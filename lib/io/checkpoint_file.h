// A checkpoint file holds named tensors. It is written atomically, and has a checksum and a format version.
//
//   trainer.save("run.safetensors");  // everything that a Trainer needs in order to go on
//   ampguard::NamedTensors all = ampguard::read_checkpoint("run.safetensors");  // the weights are "model/<name>"
//
// The container is safetensors, so Python reads it too. docs/library/formats.md has the layout.
#pragma once

#include <filesystem>
#include <stdexcept>

#include "ampguard/core/types.h"

namespace ampguard {

// The message names the file and the cause. Nothing has been changed, on disk or in memory.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// If this throws, or the process dies in it, an older file at `path` is still whole.
void write_checkpoint(const std::filesystem::path& path, const NamedTensors& tensors);

// Reads the tensors onto the CPU, where they take no more memory than the file. Refuses a file that is truncated,
// corrupt or of a newer format.
NamedTensors read_checkpoint(const std::filesystem::path& path);

}  // namespace ampguard
