#include "ampguard/checkpoint/internal/safetensors_file.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <cstring>

#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/atomic_file.h"

namespace ampguard::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// What people have in its place, told by what would be the header's length.
std::string what_else_begins_with(uint64_t length) {
  std::string start(sizeof(length), ' ');
  std::memcpy(start.data(), &length, sizeof(length));
  if (start == "version ") return "it is a Git LFS pointer, and the file itself has not been downloaded";
  if (start.starts_with("PK\3\4")) return "it is a zip archive, as torch.save() writes, and not a safetensors file";
  return "it is corrupt, or not a checkpoint: its header would take more than 100 MB";
}

}  // namespace

void refuse_unless(bool condition, const std::string& cause) {
  if (!condition) throw std::runtime_error(cause);
}

void naming_the_file(const char* verb, const std::filesystem::path& path, const std::function<void()>& work) {
  const std::string start = c10::str("ampguard: cannot ", verb, " ", path.string(), ": ");
  try {
    work();
  } catch (const CheckpointError&) {
    throw;
  } catch (const c10::Error& error) {
    throw CheckpointError(start + error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    throw CheckpointError(start + error.what());
  }
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) {
  refuse_unless(std::filesystem::is_regular_file(path), "there is no such file");
  file_.open(path, std::ios::binary | std::ios::ate);
  refuse_unless(file_.good(), "it cannot be opened");
  const int64_t file_bytes = file_.tellg();
  file_.seekg(0);

  uint64_t length = 0;
  read(&length, sizeof(length));
  refuse_unless(length <= kMaxHeaderBytes, what_else_begins_with(length));
  data_bytes_ = file_bytes - static_cast<int64_t>(sizeof(length) + length);
  refuse_unless(data_bytes_ >= 0, "it is truncated");
  text_.resize(length);
  read(text_.data(), length);
  header_ = parse_header(text_);

  int64_t position = 0;
  for (const TensorEntry& entry : header_.tensors) {
    refuse_unless(entry.begin == position, "it is corrupt: there is a gap or an overlap before '" + entry.name + "'");
    position = entry.end;
  }
  refuse_unless(position == data_bytes_,
                c10::str("it is ", position > data_bytes_ ? "truncated" : "corrupt", ": it should hold ", position,
                         " bytes of data, but holds ", data_bytes_));
}

void SafetensorsReader::read(void* into, size_t bytes) {
  refuse_unless(file_.read(static_cast<char*>(into), static_cast<std::streamsize>(bytes)).good(), "it is truncated");
}

NamedTensors SafetensorsReader::tensors() {
  NamedTensors tensors;
  for (const TensorEntry& entry : header_.tensors) {
    const at::Tensor& tensor = tensors.insert(entry.name, at::empty(entry.shape, entry.type));
    read(tensor.data_ptr(), tensor.nbytes());
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const NamedTensors& tensors) {
  // Widest first, which leaves every tensor aligned for readers that map the file.
  std::multimap<int64_t, std::pair<std::string, at::Tensor>, std::greater<>> items;
  for (const auto& item : tensors) items.emplace(item->element_size(), item.pair());
  for (int64_t position = 0; const auto& item : items) {
    const auto& [name, tensor] = item.second;
    const at::Tensor& plain =
        data.emplace_back(tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous());
    header.tensors.push_back({.name = name,
                              .type = plain.scalar_type(),
                              .shape = plain.sizes().vec(),
                              .begin = position,
                              .end = position + static_cast<int64_t>(plain.nbytes())});
    position = header.tensors.back().end;
  }
}

void SafetensorsWriter::write(const std::filesystem::path& path) const {
  const std::string text = format_header(header);
  const uint64_t length = text.size();
  refuse_unless(length <= kMaxHeaderBytes, "its tensors' names and shapes take more than 100 MB");

  const AtomicFile file(path);
  file.write(&length, sizeof(length));
  file.write(text.data(), text.size());
  for (const at::Tensor& tensor : data) file.write(tensor.const_data_ptr(), tensor.nbytes());
  file.commit();
}

}  // namespace ampguard::internal
