#include "tools/release/inputs.h"

#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <cctype>
#include <clocale>
#include <fstream>
#include <functional>
#include <memory>
#include <regex>

#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
}

bool is_archive(const fs::path& path) {
  // Not a log that was compressed by itself.
  static const std::regex kEndings(R"(\.(zip|7z|tgz|txz|tbz2?|tzst|tar|(tar|xml)\.(gz|xz|bz2|zst))(\.\d+)?$)",
                                   std::regex::icase);
  const std::string name = path.filename();
  return std::regex_search(name.substr(name.size() - std::min<size_t>(name.size(), 20)), kEndings);
}

bool is_wanted(const fs::path& path) {
  // macOS puts a ._<name> beside each file that it packs.
  const std::string name = path.filename();
  if (name.starts_with("._")) return false;
  return extension_of(path) == ".xml" || (extension_of(path) == ".json" && name.starts_with("bench")) ||
         is_archive(path);
}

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
    const size_t before = files_ + results_.refused.size();
    if (fs::is_directory(place)) {
      read_folder(place);
    } else if (is_archive(place) && fs::is_regular_file(place)) {
      read_archive(place, 1, [&](archive* reader) { return archive_read_open_filename(reader, place.c_str(), 65536); });
    } else {
      add(place, read_file(place));
    }
    // Bazel keeps the ranks' logs in that one.
    const bool may_hold_none = place.filename() == "outputs.zip" && !open_folders_.empty();
    if (files_ + results_.refused.size() == before && !may_hold_none)
      throw std::runtime_error("it holds no result files");
  } catch (const std::exception& error) {
    results_.refused.push_back({printable(place.string()), printable(error.what())});
  }

 private:
  void read_folder(const fs::path& folder) {
    // A link may lead back up.
    if (!open_folders_.insert(fs::canonical(folder)).second) return;
    for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
      if (fs::is_directory(path)) {
        read_folder(path);
      } else if (is_wanted(path) || !fs::exists(path)) {  // a link that leads nowhere may have been a runner
        read_place(path);
      } else if (path.extension() == ".log" && open_folders_.size() == 1) {
        results_.logs.push_back(path);
      }
    }
    open_folders_.erase(fs::canonical(folder));
  }

  void count(const std::string& content) {
    total_bytes_ += content.size();
    if (total_bytes_ > kMaxTotalBytes) throw std::runtime_error("the results are over the limit of 2 GiB in all");
  }

  void add(const fs::path& name, const std::string& content) {
    ++files_;
    count(content);
    (extension_of(name) == ".json" ? add_benchmark_json : add_test_xml)(results_, name.string(), content);
  }

  // In memory: nothing from an archive is ever written to disk.
  void read_archive(const std::string& path, int depth, const std::function<int(archive*)>& open) {
    if (depth > kMaxArchiveDepth) throw std::runtime_error("its archives are nested too deeply");
    const std::unique_ptr<archive, decltype(&archive_read_free)> owner(archive_read_new(), archive_read_free);
    archive* const reader = owner.get();
    const auto check = [&](la_ssize_t status) {
      if (status >= 0) return status;
      const char* message = archive_error_string(reader);
      throw std::runtime_error(std::string("the archive cannot be read: ") +
                               (message != nullptr ? message : "it is damaged"));
    };
    check(archive_read_support_filter_all(reader));
    for (const auto support : {archive_read_support_format_tar, archive_read_support_format_zip_seekable,
                               archive_read_support_format_7zip}) {
      check(support(reader));
    }
    check(open(reader));
    for (archive_entry* entry = nullptr; check(archive_read_next_header(reader, &entry)) != ARCHIVE_EOF;) {
      if (archive_entry_pathname(entry) == nullptr) throw std::runtime_error("a name in it cannot be read");
      const std::string name = path + "/" + archive_entry_pathname(entry);
      if (archive_entry_filetype(entry) == AE_IFLNK && extension_of(name) != ".log")
        throw std::runtime_error(name + " is a link; pack what it leads to");
      if (archive_entry_filetype(entry) != AE_IFREG || !is_wanted(name)) continue;
      const std::string content =
          read_limited([&](char* block, size_t size) { return check(archive_read_data(reader, block, size)); });
      if (!is_archive(name)) {
        add(name, content);
        continue;
      }
      count(content);
      read_archive(name, depth + 1,
                   [&](archive* inner) { return archive_read_open_memory(inner, content.data(), content.size()); });
    }
  }

  static constexpr int kMaxArchiveDepth = 3;

  Results& results_;
  std::set<fs::path> open_folders_;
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

void write_file(const fs::path& path, const std::string& content) {
  const fs::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file << content;
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path.string());
  fs::rename(partial, path);
}

void read_results(Results& results, const std::vector<fs::path>& places) {
  // libarchive gives names in the locale's encoding.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  Reader reader(results);
  for (const fs::path& place : places) {
    if (std::error_code ignored; fs::exists(place, ignored)) results.logs.push_back(place);
    reader.read_place(place);
  }
  complete_environments(results);
}

}  // namespace ampguard::gate
