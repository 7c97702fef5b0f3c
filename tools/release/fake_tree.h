// A small tree with two cases, and results for it as the harness would write them. For the gate's tests.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <pugixml.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "tools/release/gate.h"
#include "tools/release/inputs.h"
#include "tools/release/json.h"
#include "tools/release/machine.h"

namespace ampguard::gate {

class FakeTree : public ::testing::Test {
 protected:
  FakeTree() {
    std::filesystem::remove_all(root);
    for (const char* file : {"kernels/a.cc", "simulator/a.cc", "lib/a.cc", "harness/a.cc", "cases/upstream/BUILD",
                             "cases/upstream/shared.cc", "cases/one/first.cc", "cases/two/second.cc"}) {
      write(file, "");
    }
    write_script("tools/build/source_digest", read_file("tools/build/source_digest"));
    sources = describe_tree(root).sources;
  }
  ~FakeTree() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& content) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content;
  }
  void write_script(const std::string& path, const std::string& content) const {
    write(path, content);
    std::filesystem::permissions(root / path, std::filesystem::perms::owner_all);
  }
  std::string at(const std::string& path) const { return (root / path).string(); }
  std::string written(const std::string& name) const { return read_file(root / "out" / name); }

  Json record(const std::string& name, const std::string& backend, const std::string& status = "verified") const {
    const Json arm = Json::parse(R"({"steps": [[2.5, 1024, true], ["nan", 1024, false], [null, 512, false]],
                                     "launches": {"measure": 3}, "error": "", "violations": []})");
    return {{"format", 1},
            {"sources", sources},
            {"case", name},
            {"check", "a"},
            {"checks", {"a"}},
            {"backend", backend},
            {"status", status},
            {"reason", "because"},
            {"report", {{"url", "https://example.org/1"}, {"symptom", "it broke"}, {"cause", "a bug"}}},
            {"evidence", "stock"},
            {"reported", arm},
            {"fixed", arm},
            {"environment",
             {{"libtorch", "2.14.1"},
              {"cuda", ""},
              {"cudnn", ""},
              {"driver", ""},
              {"gpus", backend == "cuda" && status != "not run" ? Json{"A made-up GPU"} : Json::array()}}}};
  }

  std::string as_xml(const std::vector<Json>& records) {
    pugi::xml_document document;
    pugi::xml_node suite = document.append_child("testsuites").append_child("testsuite");
    suite.append_attribute("timestamp") = ++clock;
    for (const Json& each : records) {
      pugi::xml_node property = suite.append_child("testcase").append_child("properties").append_child("property");
      property.append_attribute("name") = "ampguard";
      property.append_attribute("value") = each.dump().c_str();
    }
    std::ostringstream text;
    document.save(text);
    return text.str();
  }

  // The first case passes on the CPU, and the second has this record.
  void results_with(const Json& second) { write("results/test.xml", as_xml({record("one/first", "cpu"), second})); }
  void passing_results() { results_with(record("two/second", "cpu")); }

  int gate(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--out", at("out")});
    std::ostringstream text;
    const int status = run_gate(root, arguments, text, text);
    output = text.str();
    return status;
  }
  int judge_results(std::vector<std::string> more = {}, const std::string& required = "cpu") {
    more.insert(more.end(), {"--require", required, "--results", at("results")});
    return gate(more);
  }
  std::string status_of(const std::string& name, const std::string& backend = "cpu") const {
    return Json::parse(written("verdict.json"))["cases"][name][backend]["status"];
  }

  // With a space and a quote, which every command has to survive.
  std::filesystem::path root = ::testing::TempDir() + "the gate's tree " + std::to_string(getpid());
  std::string sources;
  std::string output;
  int clock = 0;
};

}  // namespace ampguard::gate
