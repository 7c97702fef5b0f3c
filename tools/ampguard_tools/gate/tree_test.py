"""What counts as the sources, as a case, and as a project's own case."""

import pytest

from .tree import describe_tree


def test_refuses_results_of_other_sources(tree):
    tree.second_is()
    tree.write("lib/a.cc", "// changed")
    assert tree.judge() == 2
    assert "test.xml: it was built from other sources" in tree.output


@pytest.mark.parametrize(
    "file",
    [
        *("tools/env/libtorch-cpu.yml", "lib/BUILD", "BUILD", "WORKSPACE", "tools/build/rules.bzl", ".bazelrc"),
        *("user.bazelrc", "tools/bazel", "tools/env/compiler", "CMakeLists.txt", "cmake/tests.cmake"),
        "cases/one/first.safetensors",
    ],
)
def test_pins_and_build_files_are_part_of_the_sources(tree, file):
    tree.second_is()
    tree.write(file, "changed")
    assert tree.judge() == 2
    assert "it was built from other sources" in tree.output


def test_only_a_cases_tensors_are_part_of_the_sources(tree):
    tree.write("team/cases/ours/private.cc")
    tree.write("team/cases/ours/private.safetensors", "first")
    tree.second_is()
    tree.write("results/team/test.xml", tree.xml(tree.record("ours/private", **tree.of_the_team("ours/private"))))
    for file in ("lib/testing/saved/job.safetensors", "team/failures/step-1.safetensors"):
        tree.write(file, "changed")
    assert tree.judge("--project", "team") == 0
    tree.write("team/cases/ours/private.safetensors", "second")
    assert tree.judge("--project", "team") == 2
    assert "cases/ours/private.safetensors has changed" in tree.output
    assert tree.status("one/first") == "verified"


def test_the_digests_are_those_that_the_builds_get(tree):
    tree.add("lib/a\\b_test.cc", "team/cases/ours/private.cc", "team/model.h")
    described = describe_tree(tree.root, tree.root / "team")
    tree.shell("cd team && for part in '' --tests --own; do ../tools/build/source_digest $part; done > ../digests")
    assert tree.read("digests").split() == [described.sources, described.test_sources, described.own_sources]
    assert "lib/a\\b_test.cc" in described.ours.files
    assert described.own.files.keys() == {"cases/ours/private.cc", "model.h"}


@pytest.mark.parametrize("file", ["one/third.cpp", "one/third.CC", "one/deeper/third.cc", "third.cc", "shared/third.cc"])
def test_a_case_that_no_build_would_find_blocks(tree, file):
    tree.write(f"cases/{file}", '#include "harness/case.h"\nAMPGUARD_CASE(failure) {}')
    tree.add()
    tree.second_is()
    assert tree.judge() == 1
    assert f"cases/{file}: only" in tree.output


def test_a_file_of_further_checks_is_no_case_and_needs_its_case(tree):
    tree.add("cases/one/first.on_ranks.cc")
    tree.second_is()
    assert tree.judge() == 0
    assert "PASS: 2 cases" in tree.output
    tree.add("cases/two/first.on_ranks.cc")
    tree.second_is()
    assert tree.judge() == 1
    assert "cases/two/first.on_ranks.cc: a file <name>.<topic>.cc is built only with" in tree.output


def test_a_tree_or_a_project_with_no_cases_blocks(tree):
    tree.second_is()
    tree.write("team/cases/BUILD")
    assert tree.judge("--project", "team") == 1
    assert "the project has no cases/" in tree.output
    tree.remove("cases/one", "cases/two")
    tree.write("results/test.xml", "<testsuite/>")
    assert tree.judge() == 1
    assert "the tree has no cases/" in tree.output


def test_a_projects_own_cases_are_judged_with_ours(tree):
    for file in ("team/WORKSPACE", "team/cases/ours/private.cc", "team/model/model.h"):
        tree.write(file)

    def own_results(status):
        own = tree.record("ours/private", "cpu", status, **tree.of_the_team("ours/private"))
        own["report"] |= {"url": "", "ticket": "ML-412 <b>"}
        tree.write("results/team/cases/ours/private/test.xml", tree.xml(own))

    tree.write_runner("results/ampguard")
    assert tree.judge("--project", "team") == 1
    own_results("regressed")
    assert tree.judge("--project", "team") == 1
    assert "../tools/bazel test --nocache_test_results //cases:ours/private" in tree.output
    assert "<p><b>Ticket.</b> ML-412 &lt;b&gt;</p>" in tree.read("out/report.html")
    own_results("verified")
    for file in ("build/CMakeCache.txt", "build/generated.cc", "venv/pyvenv.cfg", "venv/torch.h"):
        tree.write(f"team/{file}")
    assert tree.judge("--project", "team") == 0
    assert "PASS: 3 cases" in tree.output
    assert tree.judge() == 2
    assert "--project" in tree.output

    tree.write("team/model/model.h", "// changed")
    assert tree.judge("--project", "team") == 2
    tree.write("team/cases/one/first.cc")
    assert tree.judge("--project", "team") == 2
    assert "rename yours" in tree.output
    assert tree.judge("--project", ".") == 2
    assert "names ampguard itself" in tree.output


def test_a_cmake_project_is_rerun_with_ctest_and_never_run_by_the_gate(tree):
    tree.write("team/cases/ours/private.cc")
    tree.second_is("regressed")
    assert tree.judge("--project", "team") == 1
    assert "ctest --test-dir build --output-on-failure -R '^ours/private/cpu$'" in tree.output
    assert "(cd .. && tools/bazel test --nocache_test_results //cases:two/second" in tree.output
    assert tree.gate("--require", "cpu", "--project", "team") == 2
    assert "run its cases with CTest" in tree.output
