#include "tools/release/inputs.h"

#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <fstream>
#include <functional>
#include <memory>

#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

bool is_benchmark(const fs::path& path) {
  return path.extension() == ".json" && path.filename().string().starts_with("bench");
}
bool is_result(const fs::path& path) { return path.extension() == ".xml" || is_benchmark(path); }
bool is_archive(const fs::path& path) { return path.string().ends_with(".tar.gz") || path.extension() == ".tgz"; }

// By what arrives and not by what a header promises, which may be anything.
std::string read_limited(const std::function<size_t(char*, size_t)>& read) {
  std::string content;
  std::array<char, 65536> block{};
  for (size_t got = 0; (got = read(block.data(), block.size())) > 0;) {
    content.append(block.data(), got);
    if (content.size() > kMaxFileBytes) throw std::runtime_error("it is over the limit of 64 MiB a file");
  }
  return content;
}

class Reader {
 public:
  explicit Reader(Results& results) : results_(results) {}

  void read_place(const fs::path& place) try {
    const size_t before = files_;
    if (fs::is_directory(place)) {
      std::vector<fs::path> files;
      for (const auto& entry : fs::recursive_directory_iterator(place)) {
        if (!entry.is_directory() && (is_result(entry) || is_archive(entry))) files.push_back(entry);
      }
      std::ranges::sort(files);
      for (const fs::path& file : files) read_place(file);
      if (files.empty()) throw std::runtime_error("it holds no result files");
    } else if (is_archive(place)) {
      read_archive(place);
      if (files_ == before) throw std::runtime_error("it holds no result files");
    } else {
      add(place, read_file(place));
    }
  } catch (const std::exception& error) {
    results_.refused.push_back(printable(place.string() + ": " + error.what()));
  }

 private:
  void add(const fs::path& name, const std::string& content) {
    ++files_;
    total_bytes_ += content.size();
    if (total_bytes_ > kMaxTotalBytes) throw std::runtime_error("the results are over the limit of 2 GiB in all");
    const size_t hash = std::hash<std::string>()(content);
    if (accepted_.contains(hash)) return;
    const size_t refused_before = results_.refused.size();
    (name.extension() == ".json" ? add_benchmark_json : add_test_xml)(results_, name.string(), content);
    if (results_.refused.size() == refused_before) accepted_.insert(hash);
  }

  // In memory: nothing from an archive is ever written to disk.
  void read_archive(const fs::path& path) {
    const std::unique_ptr<archive, decltype(&archive_read_free)> owner(archive_read_new(), archive_read_free);
    archive* const reader = owner.get();
    const auto check = [&](la_ssize_t status) {
      if (status >= 0) return status;
      const char* message = archive_error_string(reader);
      throw std::runtime_error(std::string("the archive cannot be read: ") +
                               (message != nullptr ? message : "it is damaged"));
    };
    check(archive_read_support_filter_gzip(reader));
    check(archive_read_support_format_tar(reader));
    check(archive_read_open_filename(reader, path.c_str(), 65536));
    for (archive_entry* entry = nullptr; check(archive_read_next_header(reader, &entry)) != ARCHIVE_EOF;) {
      const char* name = archive_entry_pathname(entry);
      if (name == nullptr || archive_entry_filetype(entry) != AE_IFREG || !is_result(name)) continue;
      add(path.string() + "/" + name,
          read_limited([&](char* block, size_t size) { return check(archive_read_data(reader, block, size)); }));
    }
  }

  Results& results_;
  std::set<size_t> accepted_;
  size_t files_ = 0;
  size_t total_bytes_ = 0;
};

}  // namespace

std::string read_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw std::runtime_error(fs::exists(path) ? "it is not a file" : "it does not exist");
  std::ifstream in(path, std::ios::binary);
  if (!in) throw std::runtime_error("it cannot be opened");
  return read_limited(
      [&](char* block, size_t size) { return in.read(block, static_cast<std::streamsize>(size)).gcount(); });
}

void read_results(Results& results, const std::vector<fs::path>& places) {
  Reader reader(results);
  for (const fs::path& place : places) reader.read_place(place);
}

}  // namespace ampguard::gate
