"""The gate's own run of the suite, with a script in the place of Bazel."""

import json
import re

from .bazel import run_suite
from .policy import requiring

RUN = ("--require", "cpu")


def fake_bazel(tree, commands="", events=(), status=0, folder=""):
    tree.write("events", "".join(f"{json.dumps(event)}\n" for event in events))
    copy = "cp events out/results/build_events.jsonl" if events else ""
    tree.write_script(f"{folder}fake_bazel", f'#!/bin/sh\necho "$@" >> arguments\n{commands}\n{copy}\nexit {status}\n')


def result_event(tree, file, status="PASSED", **identity):
    return {
        "id": {"testResult": {"label": "//cases:two/second", "run": 1} | identity},
        "testResult": {"status": status, "testActionOutput": [{"uri": (tree.root / file).as_uri()}]},
    }


def test_runs_simulated_and_cuda_in_two_builds(tree):
    fake_bazel(tree)
    run_suite(tree.described, requiring(["cpu", "simulated", "cuda"]), tree.root / "kept")
    first, second = tree.read("arguments").splitlines()
    assert "filter=-*/cpu:*/emulated:*/cuda " in first
    assert "--config=gpu" not in first
    assert re.search(r"filter=-./emulated:./simulated .* --config=gpu //cases/... //kernels/... .*//lib/", second)


def test_runs_a_projects_cases_in_its_own_workspace(tree):
    for file in ("team/MODULE.bazel", "team/cases/ours/private.cc"):
        tree.write(file)
    fake_bazel(tree)
    fake_bazel(tree, folder="team/")
    assert tree.gate(*RUN, "--project", "team") == 2
    assert "it holds no result files" in tree.output
    assert re.search(r" //cases/... --build_event_json_file=/.*/out/results/project/", tree.read("team/arguments"))


def test_with_no_gpu_blocks_before_it_builds_and_replaces_an_earlier_pass(tree, monkeypatch):
    tree.second_is()
    assert tree.judge() == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fake_bazel(tree)
    assert tree.gate() == 1
    assert "cuda is required, but" in tree.output
    assert not (tree.root / "arguments").exists()
    assert tree.status("one/first", "cuda") == "not run"


def test_runs_bazel_uncached_and_believes_its_endings(tree):
    tree.second_is()
    for ending, bazels_status, our_status, second in [
        ("PASSED", 0, 0, "verified"),
        ("PASSED", 1, 1, "verified"),
        ("FAILED", 3, 1, "crashed"),
        ("TIMEOUT", 3, 1, "timed out"),
    ]:
        fake_bazel(tree, events=[result_event(tree, "results/test.xml", ending)], status=bazels_status)
        for judged_again in ((), ("--results", "out/results")):
            assert tree.gate(*RUN, *judged_again) == our_status
            assert tree.status("two/second") == second
    assert "--nocache_test_results" in tree.read("arguments")


def test_a_failed_check_is_not_also_a_crash(tree):
    xml = tree.xml(tree.record("one/first"), tree.record("two/second", "cpu", "regressed"))
    tree.write("results/test.xml", xml.replace("</testcase></testsuite>", "<failure/></testcase></testsuite>"))
    fake_bazel(tree, events=[result_event(tree, "results/test.xml", "FAILED")], status=3)
    assert tree.gate(*RUN) == 1
    assert not list(tree.root.glob("out/**/ending.xml"))


def test_keeps_the_results_of_each_shard(tree):
    for backend in ("cpu", "emulated"):
        tree.write(f"{backend}/test.xml", tree.xml(*tree.both(backend)))
    fake_bazel(tree, events=[result_event(tree, "cpu/test.xml", shard=1), result_event(tree, "emulated/test.xml", shard=2)])
    assert tree.gate("--require", "cpu,emulated") == 0
    (tree.root / "out/results").rename("kept")
    assert tree.gate("--require", "cpu,emulated", "--results", "kept") == 0


def test_its_own_run_needs_the_tests(tree):
    tree.add("kernels/step_test.cc")
    tree.second_is()
    fake_bazel(tree, "cp results/test.xml out/results")
    assert tree.gate(*RUN) == 1
    assert "//kernels:step_test" in tree.output


def test_a_run_that_was_killed_blocks_when_it_is_judged_later(tree):
    tree.second_is()
    fake_bazel(tree, "cp results/test.xml out/results; cp -r out/results as_it_was_killed")
    assert tree.gate(*RUN) == 0
    assert tree.gate(*RUN, "--results", "as_it_was_killed") == 1


def test_never_clears_a_folder_that_it_did_not_make(tree):
    tree.write("out/results/notes.txt", "mine")
    assert tree.gate(*RUN) == 2
    assert "is in the way" in tree.output
    assert tree.read("out/results/notes.txt") == "mine"


def test_a_broken_build_is_one_cause(tree):
    tree.add(*(f"cases/many/case{number}.cc" for number in range(50)))
    tree.write("stderr-1", "\x1b[1mlib/a.cc:3:1: \x1b[0;1;31merror: \x1b[0mno such name\n")
    failed = {"action": {"exitCode": 1, "stderr": {"uri": (tree.root / "stderr-1").as_uri()}}}
    fake_bazel(tree, "echo 'ERROR: Compiling failed'", [failed], status=1)
    assert tree.gate("--require", "cpu,emulated,simulated") == 1
    assert "BLOCK: 1 cause;" in tree.output
    assert "Bazel exited with 1. lib/a.cc:3:1: error: no such name" in tree.output
    assert "52 cases: left with no result on cpu, emulated, simulated" in tree.output
    assert 'href="./results/build.log"' in tree.read("out/report.html")


def test_a_build_that_never_began_says_why(tree):
    fake_bazel(tree, events=[{"aborted": {"description": "no such package"}}], status=1)
    assert tree.gate(*RUN) == 1
    assert "Bazel exited with 1. no such package" in tree.output
    fake_bazel(tree, "echo 'install a compiler' >&2; printf '{\"half' > out/results/build_events.jsonl", status=2)
    assert tree.gate(*RUN) == 1
    assert "Bazel exited with 2. install a compiler" in tree.output
