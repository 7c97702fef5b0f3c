#include "tools/release/command.h"

#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <stdexcept>

#include "tools/release/text.h"

namespace ampguard::gate {

int run_in(const std::filesystem::path& folder, std::vector<std::string> words,
           const std::function<void(const std::string&)>& on_line) {
  for (std::string& word : words) word = shell_word(word);
  const std::string command =
      "cd " + shell_word(std::filesystem::absolute(folder).string()) + " && " + joined(words, " ") + " 2>&1";
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): every word is quoted
  if (pipe == nullptr) throw std::runtime_error("cannot start " + words.front());
  std::array<char, 4096> block{};
  while (fgets(block.data(), block.size(), pipe) != nullptr) on_line(block.data());
  const int status = pclose(pipe);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace ampguard::gate
