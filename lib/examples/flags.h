// The examples share these kinds of flag, and this main(). Only programs include it, because CLI11 is slow to compile.
#pragma once

#include <c10/core/ScalarType.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>

namespace examples {

// CLI11 alone would accept a negative number, and read one with a leading zero as octal.
inline CLI::Validator whole_number() {
  const auto check = [](std::string& text) -> std::string {
    if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos)
      return "it must be a whole number, but is " + text;
    text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
    return "";
  };
  return {check, ""};
}

template <class Count>
void add_count(CLI::App& app, const std::string& name, Count& count, const std::string& help) {
  app.add_option(name, count, help)->transform(whole_number())->capture_default_str();
}

inline void add_precision(CLI::App& app, c10::ScalarType& precision,
                          const std::string& help = "Autocast to fp32, fp16 or bf16") {
  const std::map<std::string, c10::ScalarType> types = {
      {"fp32", c10::kFloat}, {"fp16", c10::kHalf}, {"bf16", c10::kBFloat16}};
  const auto set = [&precision, types](const std::string& name) {
    TORCH_CHECK(types.contains(name), "--precision must be fp32, fp16 or bf16, but is ", name);
    precision = types.at(name);
  };
  CLI::Option* option = app.add_option_function<std::string>("--precision", set, help);
  for (const auto& [name, type] : types) {
    if (type == precision) option->default_str(name);
  }
}

inline void add_device(CLI::App& app, c10::Device& device) {
  const auto set = [&device](const std::string& name) { device = c10::Device(name); };
  app.add_option_function<std::string>("--device", set, "Train on cpu or cuda")->default_str("cpu");
}

// Parses the command line and runs `program`. An error in either is printed, and gives the exit status 2.
inline int run(CLI::App& app, int argc, char** argv, const std::function<void()>& program) try {
  // `bazel run` starts a program in its own folder.
  if (const char* users_folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(users_folder);
  // A flag that is given twice takes its last value, so that a script can override its own defaults.
  for (CLI::Option* option : app.get_options()) option->take_last();
  app.parse(argc, argv);
  program();
  return 0;
} catch (const CLI::ParseError& error) {
  return app.exit(error) == 0 ? 0 : 2;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}

}  // namespace examples
