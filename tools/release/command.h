#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace ampguard::gate {

// Runs a program, and gives `on_line` each line of its output and of its errors. Returns its exit status.
int run_in(const std::filesystem::path& folder, std::vector<std::string> words,
           const std::function<void(const std::string&)>& on_line);

}  // namespace ampguard::gate
