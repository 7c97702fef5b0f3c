#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "ampguard/testing/on_ranks.h"

namespace ampguard::testing {

// A Scratch is a folder that its destructor deletes. A test shares the folder with the ranks that it launches.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directories(folder_); }
  ~Scratch() {
    if (!is_a_rank()) std::filesystem::remove_all(folder_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return folder_ / name; }
  int64_t file_count() const { return std::distance(std::filesystem::directory_iterator(folder_), {}); }

 private:
  std::filesystem::path folder_ = folder_of_this_test_program();
};

inline std::string contents_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace ampguard::testing
