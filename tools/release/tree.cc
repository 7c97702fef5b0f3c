#include "tools/release/tree.h"

#include <regex>

#include "tools/release/command.h"
#include "tools/release/inputs.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

// Nothing if it fails.
std::optional<std::string> last_line_of(const fs::path& folder, const std::vector<std::string>& words) {
  std::string last;
  const int status = run_in(folder, words, [&](const std::string& line) { last = line.substr(0, line.find('\n')); });
  return status == 0 ? std::optional(last) : std::nullopt;
}

std::string digest_of(const fs::path& folder, const Tree& tree, std::vector<std::string> options) {
  options.insert(options.begin(), fs::absolute(tree.root / "tools/build/source_digest"));
  const std::optional<std::string> digest = last_line_of(folder, options);
  if (!digest) throw std::runtime_error("cannot work out the digest of the sources in " + folder.string());
  return *digest;
}

void add_cases(Results& results, const fs::path& cases, Part part) {
  if (!fs::is_directory(cases)) throw std::runtime_error("there is no folder " + cases.string());
  const std::regex source(R"(\.(c|cc|cp|cpp|cxx|c\+\+|cu))", std::regex::icase);
  for (const auto& file : fs::recursive_directory_iterator(cases, fs::directory_options::follow_directory_symlink)) {
    const fs::path path = file.path().lexically_relative(cases);
    if (file.is_directory() || path.filename().string().starts_with('.') ||
        !std::regex_match(path.extension().string(), source))
      continue;
    // A folder with a BUILD file is shared code, to both builds as here.
    const bool shared =
        fs::exists(cases / *path.begin() / "BUILD") || fs::exists(cases / *path.begin() / "BUILD.bazel");
    if (shared && read_file(file).find("\nAMPGUARD_CASE(") == std::string::npos) continue;
    const std::string name = printable(fs::path(path).replace_extension().string());
    if (shared || path.extension() != ".cc" || std::distance(path.begin(), path.end()) != 2) {
      results.strays.push_back({printable("cases/" + path.string()),
                                "only cases/<family>/<name>.cc is built, in a family with no BUILD file"});
    } else if (!results.subjects.emplace(name, Subject{.part = part}).second) {
      throw std::runtime_error("ampguard has a case named " + name + " too; rename yours");
    }
  }
}

}  // namespace

bool Tree::project_uses_bazel() const {
  const auto has = [&](const char* name) { return fs::exists(*project / name); };
  return project && (has("MODULE.bazel") || has("WORKSPACE") || has("WORKSPACE.bazel"));
}

Results describe_tree(const Tree& tree) {
  Results results;
  results.sources = digest_of(tree.root, tree, {});
  results.test_sources = digest_of(tree.root, tree, {"--tests"});
  for (const char* folder : kTestedFolders) {
    for (const auto& file : fs::recursive_directory_iterator(tree.root / folder)) {
      const std::string name = file.path().filename();
      if (!name.ends_with("_test.cc") || name.starts_with('.')) continue;
      results.subjects[printable(file.path().lexically_relative(tree.root).replace_extension().string())].part =
          Part::kTest;
    }
  }
  add_cases(results, tree.root / "cases", Part::kCase);
  if (tree.project) {
    if (fs::equivalent(*tree.project, tree.root))
      throw std::runtime_error("--project names ampguard itself; leave it out");
    add_cases(results, *tree.project / "cases", Part::kOwnCase);
    results.own_sources = digest_of(*tree.project, tree, {"--own"});
  }
  return results;
}

std::string commit_of(const fs::path& folder) {
  const std::optional<std::string> head = last_line_of(folder, {"git", "rev-parse", "HEAD"});
  if (!head) return "unknown";
  return *head +
         (last_line_of(folder, {"git", "status", "--porcelain", "-uno"}).value_or("").empty() ? "" : " with changes");
}

}  // namespace ampguard::gate
