#include "tools/release/machine.h"

#include <dlfcn.h>
#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <fstream>

#include "tools/release/inputs.h"
#include "tools/release/json.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEventsFile = "build_events.jsonl";

struct Finished {
  int status = 0;
  std::string first_line;
};

Finished run_in(const fs::path& folder, std::vector<std::string> words, const std::string& redirection = "") {
  for (std::string& word : words) word = shell_word(word);
  const std::string command = "cd " + shell_word(folder.string()) + " && " + joined(words, " ") + " " + redirection;
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): every word is quoted
  if (pipe == nullptr) throw std::runtime_error("cannot start " + words.front());
  std::string output;
  std::array<char, 4096> block{};
  while (fgets(block.data(), block.size(), pipe) != nullptr) output += block.data();
  const int status = pclose(pipe);
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1, .first_line = output.substr(0, output.find('\n'))};
}

fs::path path_of(const std::string& uri) {
  std::string path;
  for (size_t at = std::string_view("file://").size(); at < uri.size(); ++at) {
    path += uri[at] == '%' ? static_cast<char>(std::stoi(uri.substr(at + 1, 2), nullptr, 16)) : uri[at];
    at += uri[at] == '%' ? 2 : 0;
  }
  return path;
}

// Only the files that this run's events name: bazel-testlogs also holds those of earlier runs.
void collect(Results& results, const Json& event, const fs::path& keep) {
  const Json& id = event.at("id").at("testResult");
  const std::string label = id.at("label");
  const fs::path folder = keep / label.substr(label.find(':') + 1) / ("run_" + id.at("run").dump()) /
                          ("shard_" + std::to_string(id.value("shard", 1)));
  fs::create_directories(folder);
  for (const Json& output : event.at("testResult").value("testActionOutput", Json::array())) {
    const fs::path source = path_of(output.at("uri"));
    if (source.filename() != "test.xml" && source.filename() != "test.log") continue;
    std::ofstream(folder / source.filename()) << std::ifstream(source).rdbuf();
  }

  std::string xml;
  if (fs::exists(folder / "test.xml")) {
    xml = read_file(folder / "test.xml");
    add_test_xml(results, (folder / "test.xml").string(), xml);
  }
  const std::string status = event.at("testResult").value("status", "");
  if (status == "TIMEOUT") {
    add_bad_ending(results, label, Status::kTimedOut, "Bazel ended it at its time limit");
  } else if (status != "PASSED" && xml.find("<failure") == std::string::npos) {
    add_bad_ending(results, label, Status::kCrashed, "it ended badly; see " + (folder / "test.log").string());
  }
}

void run_in_one_build(Results& results, const fs::path& root, const std::vector<std::string>& backends, int repeat,
                      const fs::path& keep) {
  fs::create_directories(keep);
  std::vector<std::string> command = {"tools/bazel",
                                      "test",
                                      "//cases/...",
                                      "--keep_going",
                                      "--nocache_test_results",
                                      "--flaky_test_attempts=1",
                                      "--runs_per_test=" + std::to_string(repeat),
                                      "--test_filter=*/" + joined(backends, ":*/"),
                                      "--build_event_json_file=" + (keep / kEventsFile).string()};
  if (std::ranges::count(backends, "cuda") > 0) command.emplace_back("--config=gpu");
  const int status = run_in(root, command, "1>&2").status;

  std::ifstream lines(keep / kEventsFile);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("\"testResult\"") == std::string::npos) continue;
    if (const Json event = parse_json(line); event.contains("testResult")) collect(results, event, keep);
  }
  // 3 is for failed tests, which speak for themselves.
  if (status != 0 && status != 3) {
    results.other_failures.insert("the build: Bazel exited with " + std::to_string(status) + "; see its output");
  }
}

}  // namespace

Results describe_tree(const fs::path& root) {
  Results results;
  const Finished digest = run_in(root, {"tools/build/source_digest"});
  if (digest.status != 0) throw std::runtime_error("cannot work out the digest of the sources in " + root.string());
  results.sources = digest.first_line;
  for (const auto& family : fs::directory_iterator(root / "cases")) {
    // A folder with a BUILD file is shared code, to Bazel's glob as here.
    if (!family.is_directory() || fs::exists(family.path() / "BUILD")) continue;
    for (const auto& file : fs::directory_iterator(family)) {
      if (file.path().extension() != ".cc") continue;
      results.cases[printable((family.path().filename() / file.path().stem()).string())];
    }
  }
  return results;
}

std::string commit_of(const fs::path& root) {
  const Finished head = run_in(root, {"git", "rev-parse", "HEAD"}, "2>/dev/null");
  if (head.status != 0) return "unknown";
  return head.first_line +
         (run_in(root, {"git", "status", "--porcelain", "-uno"}).first_line.empty() ? "" : " with changes");
}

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

void run_cases(Results& results, const fs::path& root, const Rules& rules, const fs::path& keep) {
  // Only a folder that an earlier run made is cleared.
  const fs::path events = keep / kEventsFile;
  if (fs::exists(keep) && !fs::is_empty(keep) && !fs::exists(events)) {
    throw std::runtime_error(keep.string() + " is in the way; choose another --out");
  }
  fs::remove_all(keep);
  fs::create_directories(keep);
  std::ofstream(events).flush();

  // The simulator takes the place of CUDA, so no one build has both.
  std::vector<std::string> backends = rules.required;
  if (std::ranges::count(backends, "cuda") > 0 && std::erase(backends, "simulated") > 0) {
    run_in_one_build(results, root, {"simulated"}, rules.repeat, keep / "simulated");
  }
  run_in_one_build(results, root, backends, rules.repeat, keep);
}

}  // namespace ampguard::gate
