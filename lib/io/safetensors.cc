#include "ampguard/io/safetensors.h"

#include <strings.h>
#include <unistd.h>

#include <climits>
#include <fstream>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/io/internal/safetensors_file.h"

namespace ampguard {
namespace {

namespace fs = std::filesystem;

fs::path file_in(const fs::path& folder) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  TORCH_CHECK(fs::exists(single) || fs::exists(index),
              "it holds neither model.safetensors nor model.safetensors.index.json");
  TORCH_CHECK(!fs::exists(single) || !fs::exists(index),
              "it holds both model.safetensors and model.safetensors.index.json, so one of them may be stale. "
              "Name the one to read, or remove the other");
  return fs::exists(single) ? single : index;
}

// Hugging Face numbers a model's files, as in model-00002-of-00003.safetensors.
void check_all_shards_are_listed(const std::set<fs::path>& files) {
  const std::regex numbered(R"((.*-)\d{1,9}(-of-(\d{1,9})\.safetensors))", std::regex::icase);
  std::map<std::string, std::pair<int, int>> listed_and_all;
  for (const fs::path& file : files) {
    const std::string name = file.filename().string();
    std::smatch parts;
    if (name.size() > NAME_MAX || !std::regex_match(name, parts, numbered)) continue;
    auto& [listed, all] = listed_and_all[parts.str(1) + "*" + parts.str(2)];
    ++listed;
    all = std::stoi(parts.str(3));
  }
  for (const auto& [pattern, counts] : listed_and_all) {
    TORCH_CHECK(counts.first >= counts.second, "it lists only ", counts.first, " of the files ", pattern,
                ", so the model would not be whole");
  }
}

// Returns the file of each tensor, by the tensor's name.
std::map<std::string, fs::path> read_index(const fs::path& index) try {
  TORCH_CHECK(fs::is_regular_file(index), "there is no such file");
  TORCH_CHECK(fs::file_size(index) <= internal::kMaxHeaderBytes, "an index may take at most 100 MB");
  const nlohmann::json json = nlohmann::json::parse(std::ifstream(index));
  std::map<std::string, fs::path> files;
  for (const auto& [name, file] : json.at("weight_map").get<Metadata>()) {
    const fs::path relative = fs::path(file).lexically_normal();
    TORCH_CHECK(!relative.empty() && relative.is_relative() && *relative.begin() != "..", "it puts '", name, "' in ",
                file, ", which is outside its folder");
    files[name] = index.parent_path() / relative;
  }
  return files;
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error(std::string("it is not an index of safetensors files: ") + error.what());
}

NamedTensors read_all(const std::set<fs::path>& files, const std::map<std::string, fs::path>& index,
                      int64_t max_bytes) {
  int64_t bytes = 0;
  for (const fs::path& file : files)
    internal::naming_the_file("read", file, [&] { bytes += internal::SafetensorsReader(file).data_bytes(); });
  TORCH_CHECK(bytes <= max_bytes, "its tensors take ", bytes, " bytes, and max_bytes is ", max_bytes);

  NamedTensors tensors;
  for (const fs::path& file : files) {
    internal::naming_the_file("read", file, [&] {
      for (const auto& item : internal::SafetensorsReader(file).tensors()) {
        if (index.contains(item.key()) && index.at(item.key()) != file) continue;
        TORCH_CHECK(!tensors.contains(item.key()), "another file also has '", item.key(), "'");
        tensors.insert(item.key(), internal::fetched(*item));
      }
    });
  }
  for (const auto& [name, file] : index) {
    TORCH_CHECK(tensors.contains(name), "it puts '", name, "' in ", file.filename().string(),
                ", which does not have it");
  }
  return tensors;
}

}  // namespace

NamedTensors read_safetensors(const fs::path& path, const ReadOptions& options) {
  NamedTensors tensors;
  internal::naming_the_file("read", path, [&] {
    const fs::path first = fs::is_directory(path) ? file_in(path) : path;
    std::map<std::string, fs::path> index;
    std::set<fs::path> files;
    if (strcasecmp(first.extension().c_str(), ".json") == 0) {
      index = read_index(first);
      TORCH_CHECK(!index.empty(), "its weight_map is empty");
      for (const auto& entry : index) files.insert(entry.second);
      check_all_shards_are_listed(files);
    } else {
      files = {first};
    }
    tensors = read_all(files, index, options.max_bytes.value_or(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
  });
  return tensors;
}

Metadata read_safetensors_metadata(const fs::path& path) {
  Metadata metadata;
  internal::naming_the_file("read", path, [&] { metadata = internal::SafetensorsReader(path).header().metadata; });
  return metadata;
}

void write_safetensors(const fs::path& path, const NamedTensors& tensors, const Metadata& metadata) {
  internal::naming_the_file("write", path, [&] {
    for (const std::string& name : tensors.keys())
      TORCH_CHECK(internal::is_utf8(name), "the name '", name,
                  "' is not UTF-8, so other programs would read another. Rename that tensor");
    internal::SafetensorsWriter file(tensors);
    file.header.metadata = metadata;
    file.header.metadata.emplace("format", "pt");
    try {
      file.write(path);
    } catch (const nlohmann::json::exception&) {
      throw std::runtime_error("its metadata is not UTF-8");
    }
  });
}

}  // namespace ampguard
