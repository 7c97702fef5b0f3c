// The command line and the main() of the examples.
#pragma once

#include <c10/core/ScalarType.h>
#include <getopt.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>

namespace examples {

using Flags = std::map<std::string, std::string>;

struct Command {
  const char* usage;
  std::vector<const char*> arguments;  // by position
  std::vector<const char*> switches;
  Flags options;  // with their defaults
};

inline Flags parse(const Command& command, int argc, char** argv) {
  std::vector<option> options = {{"help", no_argument, nullptr, 0}};
  for (const char* name : command.switches) options.push_back({name, no_argument, nullptr, 0});
  for (const auto& each : command.options) options.push_back({each.first.c_str(), required_argument, nullptr, 0});
  options.emplace_back();
  Flags flags = command.options;
  std::erase_if(flags, [](const auto& flag) { return flag.second.empty(); });
  for (int index = 0, found = 0; (found = getopt_long(argc, argv, "", options.data(), &index)) != -1;) {
    TORCH_CHECK(found == 0, command.usage);
    flags[options[index].name] = optarg != nullptr ? optarg : "";
  }
  if (flags.contains("help")) return flags;
  TORCH_CHECK(argc - optind == std::ssize(command.arguments), command.usage);
  for (const char* name : command.arguments) flags[name] = argv[optind++];
  return flags;
}

inline int64_t number(const Flags& flags, const std::string& name) {
  const std::string& text = flags.at(name);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TORCH_CHECK(error == std::errc() && end == text.data() + text.size() && value >= 0, "--", name,
              " must be a whole number, but is ", text);
  return value;
}

inline c10::ScalarType precision(const Flags& flags) {
  const std::map<std::string, c10::ScalarType> types = {
      {"fp32", c10::kFloat}, {"fp16", c10::kHalf}, {"bf16", c10::kBFloat16}};
  TORCH_CHECK(types.contains(flags.at("precision")), "--precision must be fp32, fp16 or bf16, but is ",
              flags.at("precision"));
  return types.at(flags.at("precision"));
}

inline int run(const Command& command, int argc, char** argv, const std::function<void(const Flags&)>& program) try {
  // `bazel run` starts a program in its own folder.
  if (const char* users_folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(users_folder);
  const Flags flags = parse(command, argc, argv);
  if (flags.contains("help")) {
    std::cout << command.usage;
  } else {
    program(flags);
  }
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}

}  // namespace examples
