#include "ampguard/checkpoint/checkpoint.h"

#include <iomanip>
#include <sstream>

#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/checkpoint/internal/safetensors_file.h"

namespace ampguard {
namespace {

constexpr const char* kCheckpointVersion = "1";
constexpr const char* kBlankChecksum = "0000000000000000";

// Over the header, with the checksum itself blanked, and then the data.
std::string checksum_of(const std::string& blanked_header, const Tensors& tensors) {
  uint64_t crc = internal::crc64(0, blanked_header.data(), blanked_header.size());
  for (const at::Tensor& tensor : tensors) crc = internal::crc64(crc, tensor.const_data_ptr(), tensor.nbytes());
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << std::setw(16) << std::setfill('0') << crc;
  return text.str();
}

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const NamedTensors& tensors) {
  internal::naming_the_file("write", path, [&] {
    internal::SafetensorsWriter file(tensors);
    file.header.metadata = {{"ampguard", kCheckpointVersion}, {"crc64", kBlankChecksum}};
    file.header.metadata["crc64"] = checksum_of(internal::format_header(file.header), file.data);
    file.write(path);
  });
}

NamedTensors read_checkpoint(const std::filesystem::path& path) {
  using internal::refuse_unless;
  NamedTensors tensors;
  internal::naming_the_file("read", path, [&] {
    internal::SafetensorsReader file(path);
    auto metadata = file.header().metadata;
    refuse_unless(metadata.contains("ampguard"),
                  "it was not written by ampguard as a checkpoint; read_safetensors() reads other files");
    refuse_unless(metadata["ampguard"] == kCheckpointVersion,
                  c10::str("it has format version ", metadata["ampguard"], ", and this release reads version ",
                           kCheckpointVersion));
    tensors = file.tensors();
    std::string text = file.header_text();
    const std::string& stored = metadata["crc64"];
    const size_t place = text.find(stored);
    refuse_unless(place != std::string::npos &&
                      checksum_of(text.replace(place, stored.size(), kBlankChecksum), tensors.values()) == stored,
                  "it is corrupt: its checksum does not match");
  });
  return tensors;
}

}  // namespace ampguard
