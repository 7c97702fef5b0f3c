#include "ampguard/checkpoint/checkpoint.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <fstream>
#include <iomanip>
#include <map>
#include <sstream>

#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/checkpoint/internal/atomic_file.h"
#include "ampguard/checkpoint/internal/safetensors_header.h"

namespace ampguard {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr const char* kCheckpointVersion = "1";
constexpr const char* kBlankChecksum = "0000000000000000";
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // safetensors' own limit

void refuse_unless(bool condition, const std::string& cause) {
  if (!condition) throw std::runtime_error(cause);
}

// Over the header, with the checksum itself blanked, and then the data.
std::string checksum_of(const std::string& blanked_header, const Tensors& tensors) {
  uint64_t crc = internal::crc64(0, blanked_header.data(), blanked_header.size());
  for (const at::Tensor& tensor : tensors) crc = internal::crc64(crc, tensor.const_data_ptr(), tensor.nbytes());
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << std::setw(16) << std::setfill('0') << crc;
  return text.str();
}

// Before anything is allocated: the tensors have to fill the rest of the file exactly.
void check_sizes(const std::vector<internal::TensorEntry>& entries, int64_t data_bytes) {
  int64_t position = 0;
  for (const internal::TensorEntry& entry : entries) {
    auto bytes = static_cast<int64_t>(c10::elementSize(entry.type));
    bool overflowed = false;
    for (const int64_t size : entry.shape) overflowed = __builtin_mul_overflow(bytes, size, &bytes) || overflowed;
    refuse_unless(!overflowed && entry.begin == position && entry.end - entry.begin == bytes,
                  "it is corrupt: the shape and the place of '" + entry.name + "' disagree");
    position = entry.end;
  }
  refuse_unless(position == data_bytes,
                c10::str("it is ", position > data_bytes ? "truncated" : "corrupt", ": it should hold ", position,
                         " bytes of data, but holds ", data_bytes));
}

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const NamedTensors& tensors) try {
  // Widest first, which leaves every tensor aligned for readers that map the file.
  std::multimap<int64_t, std::pair<std::string, at::Tensor>, std::greater<>> items;
  for (const auto& item : tensors) items.emplace(item->element_size(), item.pair());
  internal::SafetensorsHeader header{.metadata = {{"ampguard", kCheckpointVersion}, {"crc64", kBlankChecksum}},
                                     .tensors = {}};
  Tensors data;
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
  header.metadata["crc64"] = checksum_of(internal::format_header(header), data);
  const std::string text = internal::format_header(header);
  const uint64_t length = text.size();
  refuse_unless(length <= kMaxHeaderBytes, "its tensors' names and shapes take more than 100 MB");

  const internal::AtomicFile file(path);
  file.write(&length, sizeof(length));
  file.write(text.data(), text.size());
  for (const at::Tensor& tensor : data) file.write(tensor.const_data_ptr(), tensor.nbytes());
  file.commit();
} catch (const std::runtime_error& error) {
  throw CheckpointError("ampguard: cannot write " + path.string() + ": " + error.what());
}

NamedTensors read_checkpoint(const std::filesystem::path& path) try {
  refuse_unless(std::filesystem::is_regular_file(path), "there is no such file");
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  refuse_unless(file.good(), "it cannot be opened");
  const int64_t file_bytes = file.tellg();
  file.seekg(0);
  const auto read = [&](void* into, size_t bytes) {
    refuse_unless(file.read(static_cast<char*>(into), static_cast<std::streamsize>(bytes)).good(), "it is truncated");
  };

  uint64_t length = 0;
  read(&length, sizeof(length));
  refuse_unless(length <= kMaxHeaderBytes, "it is corrupt, or not a checkpoint");
  const int64_t data_bytes = file_bytes - static_cast<int64_t>(sizeof(length) + length);
  refuse_unless(data_bytes >= 0, "it is truncated");
  std::string text(length, ' ');
  read(text.data(), length);

  internal::SafetensorsHeader header = internal::parse_header(text);
  refuse_unless(header.metadata.contains("ampguard"), "it was not written by ampguard");
  refuse_unless(header.metadata["ampguard"] == kCheckpointVersion,
                c10::str("it has format version ", header.metadata["ampguard"], ", and this release reads version ",
                         kCheckpointVersion));
  check_sizes(header.tensors, data_bytes);

  NamedTensors tensors;
  for (const internal::TensorEntry& entry : header.tensors) {
    const at::Tensor& tensor = tensors.insert(entry.name, at::empty(entry.shape, entry.type));
    read(tensor.data_ptr(), tensor.nbytes());
  }
  const std::string& stored = header.metadata["crc64"];
  const size_t place = text.find(stored);
  refuse_unless(place != std::string::npos &&
                    checksum_of(text.replace(place, stored.size(), kBlankChecksum), tensors.values()) == stored,
                "it is corrupt: its checksum does not match");
  return tensors;
} catch (const c10::Error& error) {
  throw CheckpointError("ampguard: cannot read " + path.string() +
                        ": it is corrupt: " + error.what_without_backtrace());
} catch (const std::runtime_error& error) {
  throw CheckpointError("ampguard: cannot read " + path.string() + ": " + error.what());
}

}  // namespace ampguard
