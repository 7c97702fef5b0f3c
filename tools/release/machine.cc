#include "tools/release/machine.h"

#include <dlfcn.h>

#include <fstream>
#include <iostream>
#include <pugixml.hpp>
#include <sstream>

#include "tools/release/command.h"
#include "tools/release/inputs.h"
#include "tools/release/json.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEventsFile = "build_events.jsonl";

fs::path path_of(const std::string& uri) {
  std::string path;
  for (size_t at = std::string_view("file://").size(); at < uri.size(); ++at) {
    path += uri[at] == '%' ? static_cast<char>(std::stoi(uri.substr(at + 1, 2), nullptr, 16)) : uri[at];
    at += uri[at] == '%' ? 2 : 0;
  }
  return path;
}

void write_failure(const fs::path& file, const std::string& test, const std::string& message) {
  pugi::xml_document document;
  pugi::xml_node node = document.append_child("testsuite").append_child("testcase");
  node.append_attribute("name") = test.c_str();
  node.append_child("error").append_attribute("message") = printable(message).c_str();
  std::ostringstream text;
  document.save(text);
  write_file(file, text.str());
}

// Only the files that this run's events name: bazel-testlogs also holds those of earlier runs.
void collect(const Json& event, const fs::path& keep) {
  const Json& id = event.at("id").at("testResult");
  std::string test = id.at("label");
  test.erase(0, test.find("//") + 2);
  std::ranges::replace(test, ':', '/');
  const fs::path folder =
      keep / test / ("run_" + id.at("run").dump()) / ("shard_" + std::to_string(id.value("shard", 1)));
  fs::create_directories(folder);
  for (const Json& output : event.at("testResult").value("testActionOutput", Json::array())) {
    const fs::path source = path_of(output.at("uri"));
    if (source.filename() != "test.xml" && source.filename() != "test.log") continue;
    std::ofstream(folder / source.filename()) << std::ifstream(source).rdbuf();
  }

  const std::string status = event.at("testResult").value("status", "");
  const bool explained =
      fs::exists(folder / "test.xml") && read_file(folder / "test.xml").find("<failure") != std::string::npos;
  if (status == "TIMEOUT") {
    write_failure(folder / "ending.xml", test, "Timed out");
  } else if (status != "PASSED" && !explained) {
    write_failure(folder / "ending.xml", test, "it ended badly, and no check says why");
  }
}

struct Build {
  fs::path workspace;
  std::vector<std::string> targets;
  std::vector<std::string> backends;
  fs::path keep;
};

void run_build(const Build& build, const fs::path& bazel, int repeat) {
  fs::create_directories(build.keep);
  // By what it leaves out, so that the tests that have no back end run too. That can leave a program with none.
  std::vector<std::string> left_out;
  for (const std::string_view backend : kBackends) {
    if (std::ranges::count(build.backends, backend) == 0) left_out.push_back("*/" + std::string(backend));
  }
  std::vector<std::string> command = {bazel,
                                      "test",
                                      "--keep_going",
                                      "--nocache_test_results",
                                      "--flaky_test_attempts=1",
                                      "--runs_per_test=//cases:.*@" + std::to_string(repeat),
                                      "--test_filter=-" + joined(left_out, ":"),
                                      "--test_arg=--gtest_fail_if_no_test_selected=0",
                                      "--build_event_json_file=" + (build.keep / kEventsFile).string()};
  if (std::ranges::count(build.backends, "cuda") > 0) command.emplace_back("--config=gpu");
  command.insert(command.end(), build.targets.begin(), build.targets.end());

  std::ofstream log(build.keep / "build.log");
  std::string compilers_error;
  std::string bazels_error;
  const int status = run_in(build.workspace, command, [&](const std::string& line) {
    std::cerr << line;
    log << line << std::flush;
    if (compilers_error.empty() && line.find(" error: ") != std::string::npos) compilers_error = one_line(line);
    if (bazels_error.empty() && line.starts_with("ERROR: ")) bazels_error = one_line(line);
  });

  std::ifstream lines(build.keep / kEventsFile);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("\"testResult\"") == std::string::npos) continue;
    if (const Json event = parse_json(line); event.contains("testResult")) collect(event, build.keep);
  }
  // 3 is for failed tests, which speak for themselves.
  if (status != 0 && status != 3) {
    write_failure(build.keep / "build.xml", kTheBuild,
                  "Bazel exited with " + std::to_string(status) + ". " +
                      (compilers_error.empty() ? bazels_error : compilers_error));
  }
}

}  // namespace

std::string gpu_obstacle() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return "cuda is required, but this machine has no NVIDIA driver (libcuda.so.1)";
  const auto initialise = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count_devices = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int devices = 0;
  const int error = initialise != nullptr && count_devices != nullptr ? initialise(0) : -1;
  if (error == 0 && count_devices(&devices) == 0 && devices > 0) return "";
  return "cuda is required, but the NVIDIA driver finds no usable GPU (cuInit gave " + std::to_string(error) +
         "); check nvidia-smi and CUDA_VISIBLE_DEVICES";
}

void run_suite(const Tree& tree, const Rules& rules, const fs::path& keep) {
  if (tree.project && !tree.project_uses_bazel()) {
    throw std::runtime_error(tree.project->string() +
                             " has no MODULE.bazel or WORKSPACE; run its cases with CTest, and give --results");
  }
  // Only a folder that an earlier run made is cleared.
  const fs::path events = keep / kEventsFile;
  if (fs::exists(keep) && !fs::is_empty(keep) && !fs::exists(events)) {
    throw std::runtime_error(keep.string() + " is in the way; choose another --out");
  }
  fs::remove_all(keep);
  fs::create_directories(keep);
  std::ofstream(events).flush();
  write_failure(keep / "unfinished.xml", kTheBuild, "the gate was stopped before its run had ended");

  // The simulator takes the place of CUDA, so no one build has both. A fleet's other back ends need the CPU's LibTorch.
  std::vector<std::string> backends = rules.backends();
  std::vector<std::string> apart;
  for (const std::string& backend : backends) {
    if (backends.back() == "cuda" && backend != "cuda" && (rules.is_fleet || backend == "simulated"))
      apart.push_back(backend);
  }
  for (const std::string& backend : apart) std::erase(backends, backend);

  std::vector<std::string> targets = {"//cases/..."};
  for (const char* folder : kTestedFolders) targets.push_back(std::string("//") + folder + "/...");
  const fs::path bazel = fs::absolute(tree.root / "tools/bazel");
  for (const auto& [together, folder] : {std::pair(apart, keep / "without_cuda"), std::pair(backends, keep)}) {
    if (together.empty()) continue;
    run_build({tree.root, targets, together, folder}, bazel, rules.repeat);
    if (tree.project) run_build({*tree.project, {"//cases/..."}, together, folder / "project"}, bazel, rules.repeat);
  }
  fs::remove(keep / "unfinished.xml");
}

}  // namespace ampguard::gate
