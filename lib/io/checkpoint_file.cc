#include "ampguard/io/checkpoint_file.h"

#include <iomanip>
#include <sstream>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/io/internal/atomic_file.h"
#include "ampguard/io/internal/safetensors_file.h"

namespace ampguard {
namespace {

constexpr const char* kCheckpointVersion = "2";
constexpr const char* kBlankChecksum = "0000000000000000";

std::string in_hex(uint64_t checksum) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << std::setw(16) << std::setfill('0') << checksum;
  return text.str();
}

}  // namespace

// The checksum is over the header, with the checksum itself blanked, and then the data.
void write_checkpoint(const std::filesystem::path& path, const NamedTensors& tensors) {
  internal::naming_the_file("write", path, [&] {
    internal::SafetensorsWriter writer(tensors);
    writer.header.metadata = {{"ampguard", kCheckpointVersion}, {"crc64", kBlankChecksum}};
    std::string start = writer.start();
    const internal::AtomicFile file(path);
    file.write(start.data(), start.size());
    uint64_t checksum = internal::crc64(0, start.data() + sizeof(uint64_t), start.size() - sizeof(uint64_t));
    writer.for_each_block([&](const void* data, size_t bytes) {
      checksum = internal::crc64(checksum, data, bytes);
      file.write(data, bytes);
    });
    writer.header.metadata["crc64"] = in_hex(checksum);
    start = writer.start();
    file.rewind();
    file.write(start.data(), start.size());
    file.commit();
  });
}

internal::OpenCheckpoint internal::open_checkpoint(const std::filesystem::path& path) {
  constexpr const char* kCorrupt = "it is corrupt: its checksum does not match";
  OpenCheckpoint opened;
  naming_the_file("read", path, [&] {
    const SafetensorsReader file(path);
    auto metadata = file.header().metadata;
    TORCH_CHECK(metadata.contains("ampguard"),
                "it was not written by ampguard as a checkpoint; read_safetensors() reads other files");
    TORCH_CHECK(metadata["ampguard"] == "1" || metadata["ampguard"] == kCheckpointVersion, "it has format version ",
                metadata["ampguard"], ", and this release reads up to version ", kCheckpointVersion);
    std::string text = file.header_text();
    const std::string& stored = metadata["crc64"];
    const size_t place = text.find(stored);
    TORCH_CHECK(place != std::string::npos, kCorrupt);
    text.replace(place, stored.size(), kBlankChecksum);
    opened.checksum = crc64(0, text.data(), text.size());
    file.for_each_block([&](const void* data, size_t bytes) { opened.checksum = crc64(opened.checksum, data, bytes); });
    TORCH_CHECK(in_hex(opened.checksum) == stored, kCorrupt);
    opened.tensors = file.tensors();
  });
  return opened;
}

NamedTensors read_checkpoint(const std::filesystem::path& path) {
  NamedTensors tensors = internal::open_checkpoint(path).tensors;
  internal::naming_the_file("read", path, [&] {
    for (auto& item : tensors) *item = internal::fetched(*item);
  });
  return tensors;
}

}  // namespace ampguard
