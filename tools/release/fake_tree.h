// A small tree with two cases, and results for it as the harness would write them. For the gate's tests.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <pugixml.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "tools/release/command.h"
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
    write_script("tools/bazel", "#!/bin/sh\nexec ./fake_bazel \"$@\"\n");
    take_digests();
  }
  ~FakeTree() override { std::filesystem::remove_all(root); }

  void take_digests() {
    const Results tree = describe_tree({root});
    sources = tree.sources;
    test_sources = tree.test_sources;
  }
  void shell(const std::string& command) const {
    ASSERT_EQ(run_in(root, {"sh", "-c", command}, [](const std::string& line) { std::cerr << line; }), 0) << command;
  }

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

  // What `program` writes. An outcome is "passed", "failed", "not run", or empty for a test that a filter left out.
  std::string test_xml(const std::string& program, const std::map<std::string, std::string>& outcomes,
                       const Json& environment) {
    Json listing = {{"format", 1},
                    {"sources", test_sources},
                    {"file", "/a/checkout/" + program + ".cc"},
                    {"process", std::to_string(++clock)},
                    {"environment", environment}};
    pugi::xml_document document;
    pugi::xml_node all = document.append_child("testsuites");
    pugi::xml_node property = all.append_child("properties").append_child("property");
    pugi::xml_node suite = all.append_child("testsuite");
    for (const auto& [name, outcome] : outcomes) {
      listing["tests"].push_back("Suite." + name);
      if (outcome.empty()) continue;
      pugi::xml_node test = suite.append_child("testcase");
      test.append_attribute("name") = name.c_str();
      test.append_attribute("classname") = "Suite";
      if (outcome == "failed") test.append_child("failure").append_attribute("message") = "a.cc:1\nit is wrong";
      if (outcome == "not run") test.append_child("skipped").append_attribute("message") = "a.cc:1\nnot run: no GPU";
    }
    property.append_attribute("name") = "ampguard_tests";
    property.append_attribute("value") = listing.dump().c_str();
    std::ostringstream text;
    document.save(text, " ", pugi::format_indent | pugi::format_no_empty_element_tags);
    return text.str();
  }
  Json environment_of(const std::string& backend) const { return record("", backend)["environment"]; }

  // Both cases, a file each as Bazel lays them out. `change` may alter each record.
  void write_runner(
      const std::string& folder, const std::string& backend,
      const std::function<void(Json&)>& change = [](Json& /*as_it_is*/) {}) {
    for (const char* name : {"one/first", "two/second"}) {
      Json one = record(name, backend);
      change(one);
      write(std::filesystem::path(folder) / "cases" / name / (backend + ".xml"), as_xml({one}));
    }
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
  Json verdict() const { return Json::parse(written("verdict.json")); }
  std::string status_of(const std::string& name, const std::string& backend = "cpu") const {
    return verdict()["cases"][name][backend]["status"];
  }

  // With a space and a quote, which every command has to survive.
  std::filesystem::path root = ::testing::TempDir() + "the gate's tree " + std::to_string(getpid());
  std::string sources;
  std::string test_sources;
  std::string output;
  int clock = 0;
};

}  // namespace ampguard::gate
