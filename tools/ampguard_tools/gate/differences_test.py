"""The reports say what differs: from the baseline, and between a build that fails and one that passes."""

import subprocess

import pytest

from .fake_tree import TESTDATA, build, environment, failed_process

BASELINE = ("--baseline", "baseline.json")
FAST = {"environment": environment(flags="-std=c++20 -fPIC -ffast-math"), "build": build("--copt=-ffast-math")}
ODD = "a b'; touch x $HOME"


def run_twice(tree, other):
    """The second case passes in the default build, and fails in the other."""
    statuses = {"one/first": "verified", "two/second": "regressed"}
    tree.write_runner("results/a")
    tree.write_runner("results/b", change=lambda record: other | {"status": statuses[record["case"]]})
    assert tree.judge() == 1
    return tree.verdict["blockers"][0]


def words_of(tree, command, *programs):
    """Runs a command with scripts in the place of these programs, and returns what each was given."""
    for program in programs:
        tree.write_script(program, '#!/bin/sh\nprintf "%s\\n" "$(basename "$0")" ${CC:+"$CC"} "$@" >> words\n')
    subprocess.run(["sh", "-c", f"unset CC; PATH=bin:$PATH; {command}"], check=True)
    return tree.read("words").splitlines()


@pytest.mark.parametrize(
    ("other", "contrast"),
    [
        (FAST, "it fails with flags -ffast-math, build --copt=-ffast-math, and passes without"),
        ({"environment": environment(flags="-std=c++20")}, "it passes only with flags -fPIC"),
        (
            {"environment": environment(compiler="gcc 12.2.0")},
            "it fails with compiler gcc 12.2.0, and passes with compiler clang 20.1.8",
        ),
        (
            {"build": build(variables=("LIBTORCH_ROOT=/opt/torch",))},
            "it fails with build LIBTORCH_ROOT=/opt/torch, and passes without",
        ),
    ],
)
def test_a_failure_in_another_build_is_not_flaky(tree, other, contrast):
    blocker = run_twice(tree, other)
    assert tree.status("two/second") == "regressed"
    assert blocker["reason"] == f"regressed in a: {contrast}: because"
    assert "--runs_per_test" not in blocker["rerun"]


def test_the_command_repeats_the_bazel_build_that_failed(tree):
    blocker = run_twice(tree, {"build": build(f"--copt=-DX={ODD}", variables=(f"CC={ODD}",))})
    assert words_of(tree, blocker["rerun"], "tools/bazel") == [
        *("bazel", ODD, "test", "--nocache_test_results", f"--copt=-DX={ODD}"),
        *("//cases:two/second", "--test_filter=*.a/cpu"),
    ]


def test_the_command_repeats_the_cmake_build_that_failed(tree):
    blocker = run_twice(tree, {"build": build(f"-DCMAKE_CXX_FLAGS={ODD}", system="cmake")})
    assert words_of(tree, blocker["rerun"], "bin/cmake", "bin/ctest") == [
        *("cmake", "--fresh", "-S", ".", "-B", "build-rerun", f"-DCMAKE_CXX_FLAGS={ODD}"),
        *("cmake", "--build", "build-rerun", "--target", "case.two.second"),
        *("ctest", "--test-dir", "build-rerun", "--output-on-failure", "-R", "^two/second/cpu$"),
    ]


def test_a_test_with_no_back_end_is_rerun_by_its_own_target(tree):
    tree.add("kernels/step_test.cc")
    tree.second_is()
    tree.write_program("kernels/step_test", {"Sums/cpu": "passed", "Parses": "failed"}, build=build(system="cmake"))
    assert tree.judge() == 1
    assert "--target kernels.step_test && " in tree.output
    assert "-R '^kernels/step_test/host$'" in tree.output


def test_a_crash_is_rerun_in_its_runners_build(tree):
    tree.write_runner("results/a")
    tree.write_runner("results/b", change=lambda _: FAST)
    tree.write("results/b/cases/two/second/cpu.xml", failed_process("cases/two/second", "SEGFAULT"))
    assert tree.judge() == 1
    assert " --copt=-ffast-math //cases:two/second " in tree.verdict["blockers"][0]["rerun"]


def test_a_variable_that_is_no_assignment_is_refused(tree):
    tree.second_is(build=build(variables=("touch x; A=b",)))
    assert tree.judge() == 2
    assert "`$.build.variables[0]`" in tree.output


def test_the_reports_keep_the_compiler_and_its_flags(tree):
    tree.write_runner("results", change=lambda _: FAST)
    assert tree.judge() == 0
    (stored,) = tree.verdict["environments"]
    assert (stored["compiler"], stored["flags"]) == ("clang 20.1.8", "-std=c++20 -fPIC -ffast-math")
    for report in ("summary.md", "report.html"):
        assert "compiler clang 20.1.8, flags -std=c++20 -fPIC -ffast-math" in tree.read(f"out/{report}").replace("\\", "")


def test_each_report_opens_with_what_differs(tree):
    tree.commit()
    before = environment("cuda", cuda="12.8", cudnn="9.1", driver="12.8")
    tree.write_runner("results", "cuda", lambda _: {"environment": before})
    tree.keep_baseline(require="cuda")
    tree.write("lib/a.cc", "// changed")
    tree.commit("Round <b> down")
    tree.add("harness/b.cc", "cases/two/second.more.cc")
    tree.commit("Add more")
    after = {"libtorch": "2.16.0", "compiler": "gcc 12.2.0", "flags": "-std=c++20 -O3", "gpus": ["Another GPU"]}
    after |= {"cuda": "13.0", "cudnn": "9.2", "driver": "13.1"}
    tree.write_runner("results", "cuda", lambda _: {"environment": after, "status": "regressed"})
    assert tree.judge(*BASELINE, require="cuda") == 1

    commits, *others = tree.verdict["differences"]
    assert commits["text"].endswith(f", and now {tree.verdict['commit'][:12]}, with 2 commits between them")
    assert [line.partition(" ")[2] for line in commits["details"]] == ["Add more", "Round <b> down"]
    assert [(each["text"], *each["details"]) for each in others] == [
        ("Library files that differ: 1", "lib/a.cc (changed)"),
        ("Other sources that differ: 1", "harness/b.cc (added)"),
        ("Files of cases that differ: 1", "cases/two/second.more.cc (added)"),
        ("LibTorch on cuda: 2.14.1, and now 2.16.0",),
        ("Compiler on cuda: clang 20.1.8, and now gcc 12.2.0",),
        ("Flags on cuda: now with -O3, and now without -fPIC",),
        ("CUDA on cuda: 12.8, and now 13.0",),
        ("cuDNN on cuda: 9.1, and now 9.2",),
        ("Driver on cuda: 12.8, and now 13.1",),
        ("GPU on cuda: A made-up GPU, and now Another GPU",),
    ]
    assert tree.output.startswith("What differs from the baseline\n  Commit: ")
    page, summary = tree.read("out/report.html"), tree.read("out/summary.md")
    assert page.index("Round &lt;b&gt; down") < page.index("Another GPU") < page.index("What blocks")
    assert summary.index(r"Round \<b\> down") < summary.index("Another GPU") < summary.index("regressed")


def test_says_when_nothing_differs_and_what_an_older_verdict_did_not_record(tree):
    tree.second_is()
    tree.keep_baseline()
    assert tree.judge(*BASELINE) == 0
    assert tree.output.startswith("What differs from the baseline\n  Nothing differs in the commit")
    tree.judge("--baseline", TESTDATA / "verdict_v1.json")
    assert [each["text"] for each in tree.verdict["differences"]] == [
        "Library files: the baseline lists none, and git does not have its commit",
        "The baseline did not record its compiler, flags, build.",
    ]
