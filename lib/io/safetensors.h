// These functions read and write safetensors files that are not checkpoints, such as a published model's weights.
//
//   ampguard::write_safetensors("data.safetensors", {{"inputs", x}, {"targets", y}});
//   ampguard::NamedTensors data = ampguard::read_safetensors("data.safetensors");
//
// Errors are CheckpointError. docs/library/weights.md lists the types and the limits.
#pragma once

#include <map>
#include <optional>

#include "ampguard/io/checkpoint_file.h"

namespace ampguard {

using Metadata = std::map<std::string, std::string>;

struct ReadOptions {
  // This limits the size of all tensors together. The default is the size of this machine's memory.
  std::optional<int64_t> max_bytes = std::nullopt;
};

// Reads the tensors onto the CPU. `path` is a file, the index (*.json) of a model that is split over files, or a folder
// that holds model.safetensors or model.safetensors.index.json.
NamedTensors read_safetensors(const std::filesystem::path& path, const ReadOptions& options = {});

// Reads the metadata of one file. A value that is not a string is returned as JSON.
Metadata read_safetensors_metadata(const std::filesystem::path& path);

// If this throws, or the process dies in it, an older file at `path` is still whole.
// Unless `metadata` has a "format", the file gets "pt", without which Hugging Face's loaders refuse it.
void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors, const Metadata& metadata = {});

}  // namespace ampguard
