#include "ampguard/io/internal/safetensors_file.h"

#include <ATen/ops/empty.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/io/internal/atomic_file.h"

namespace ampguard::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// Says what kind of file this is, given that its first eight bytes are too large to be a header's length.
std::string what_else_begins_with(uint64_t length) {
  std::string start(sizeof(length), ' ');
  std::memcpy(start.data(), &length, sizeof(length));
  if (start == "version ") return "it is a Git LFS pointer, and the file itself has not been downloaded";
  if (start.starts_with("PK\3\4")) return "it is a zip archive, as torch.save() writes, and not a safetensors file";
  return "it is corrupt, or not a checkpoint: its header would take more than 100 MB";
}

}  // namespace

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

class SafetensorsReader::File {
 public:
  explicit File(const std::filesystem::path& path) : stream_(std::fopen(path.c_str(), "rbe")) {
    TORCH_CHECK(stream_ != nullptr, "it cannot be opened");
    when_opened_ = status();
  }

  int64_t size() const { return when_opened_.st_size; }

  void read(int64_t position, void* into, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
      const ssize_t got = pread(fileno(stream_.get()), static_cast<char*>(into) + done, bytes - done,
                                position + static_cast<int64_t>(done));
      if (got < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
      if (got == 0) throw std::runtime_error("it is truncated");
      if (got > 0) done += got;
    }
    const timespec written = status().st_mtim;
    if (written.tv_sec != when_opened_.st_mtim.tv_sec || written.tv_nsec != when_opened_.st_mtim.tv_nsec)
      throw std::runtime_error("it was written to while it was being read");
  }

  void read_into(const at::Tensor& tensor, at::ScalarType type, int64_t position) const {
    for_each_slice({tensor}, [&](const Tensors& slices) {
      const at::Tensor& slice = slices.front();
      const bool is_plain =
          slice.is_cpu() && slice.is_contiguous() && slice.scalar_type() == type && !slice.is_conj() && !slice.is_neg();
      const at::Tensor bytes = is_plain ? slice : at::empty(slice.sizes(), type);
      read(position, bytes.data_ptr(), bytes.nbytes());
      if (!is_plain) slice.copy_(bytes);
      position += static_cast<int64_t>(bytes.nbytes());
    });
  }

 private:
  struct Close {
    void operator()(std::FILE* stream) const { std::fclose(stream); }
  };

  struct stat status() const {
    struct stat now = {};
    if (fstat(fileno(stream_.get()), &now) != 0) throw std::system_error(errno, std::generic_category());
    return now;
  }

  std::unique_ptr<std::FILE, Close> stream_;
  struct stat when_opened_ = {};
};

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) {
  TORCH_CHECK(std::filesystem::is_regular_file(path), "there is no such file");
  file_ = std::make_shared<const File>(path);

  uint64_t length = 0;
  file_->read(0, &length, sizeof(length));
  TORCH_CHECK(length <= kMaxHeaderBytes, what_else_begins_with(length));
  data_start_ = static_cast<int64_t>(sizeof(length) + length);
  data_bytes_ = file_->size() - data_start_;
  TORCH_CHECK(data_bytes_ >= 0, "it is truncated");
  text_.resize(length);
  file_->read(sizeof(length), text_.data(), length);
  header_ = parse_header(text_);

  int64_t position = 0;
  for (const TensorEntry& entry : header_.tensors) {
    TORCH_CHECK(entry.begin == position, "it is corrupt: there is a gap or an overlap before '", entry.name, "'");
    position = entry.end;
  }
  TORCH_CHECK(position == data_bytes_, "it is ", position > data_bytes_ ? "truncated" : "corrupt", ": it should hold ",
              position, " bytes of data, but holds ", data_bytes_);
}

NamedTensors SafetensorsReader::tensors() const {
  NamedTensors tensors;
  for (const TensorEntry& entry : header_.tensors) {
    const auto into = [file = file_, type = entry.type, position = data_start_ + entry.begin](
                          const at::Tensor& tensor) { file->read_into(tensor, type, position); };
    const auto whole = [into, shape = entry.shape, type = entry.type] {
      at::Tensor tensor = at::empty(shape, type);
      into(tensor);
      return tensor;
    };
    tensors.insert(entry.name, deferred(entry.shape, entry.type, {.whole = whole, .into = into}));
  }
  return tensors;
}

void SafetensorsReader::for_each_block(const VisitBytes& visit) const {
  std::vector<char> block(size_t{1} << 18);
  for (int64_t done = 0; done < data_bytes_; done += std::ssize(block)) {
    const size_t bytes = std::min(std::ssize(block), data_bytes_ - done);
    file_->read(data_start_ + done, block.data(), bytes);
    visit(block.data(), bytes);
  }
}

NamedTensors widest_first(const NamedTensors& tensors) {
  auto items = tensors.pairs();
  std::ranges::stable_sort(items, std::greater(), [](const auto& item) { return item.second.element_size(); });
  NamedTensors sorted;
  for (auto& [name, tensor] : items) sorted.insert(name, std::move(tensor));
  return sorted;
}

SafetensorsWriter::SafetensorsWriter(const NamedTensors& tensors) {
  for (int64_t position = 0; const auto& item : widest_first(tensors)) {
    tensors_.push_back(*item);
    header.tensors.push_back({.name = item.key(),
                              .type = item->scalar_type(),
                              .shape = item->sizes().vec(),
                              .begin = position,
                              .end = position + (item->numel() * item->element_size())});
    position = header.tensors.back().end;
  }
}

std::string SafetensorsWriter::start() const {
  const std::string text = format_header(header);
  const uint64_t length = text.size();
  TORCH_CHECK(length <= kMaxHeaderBytes, "its tensors' names and shapes take more than 100 MB");
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

void SafetensorsWriter::for_each_block(const VisitBytes& visit) const {
  for (const at::Tensor& tensor : tensors_) {
    const at::Tensor values = fetched(tensor).detach();
    for_each_slice({values.layout() == at::kStrided ? values : values.cpu().to_dense()}, [&](const Tensors& slices) {
      const at::Tensor plain = slices.front().cpu().resolve_conj().resolve_neg().contiguous();
      visit(plain.const_data_ptr(), plain.nbytes());
    });
  }
}

void SafetensorsWriter::write(const std::filesystem::path& path) const {
  const std::string first = start();
  const AtomicFile file(path);
  file.write(first.data(), first.size());
  for_each_block([&](const void* data, size_t bytes) { file.write(data, bytes); });
  file.commit();
}

}  // namespace ampguard::internal
