"""Comparisons with an earlier verdict."""

import json

import pytest

from .fake_tree import TESTDATA, days_from_now

BASELINE = ("--baseline", "baseline.json")


def two_checks(tree, a, b, case="two/second"):
    checks = [tree.record(case, "cpu", status, check=check, checks=["a", "b"]) for check, status in (("a", a), ("b", b))]
    tree.results(tree.record("one/first"), *checks)


def measure(tree, ratio, hardware="this one", file="results/bench.json"):
    figures = {"format": 1, "sources": tree.described.sources, "hardware": hardware, "fp32": {"vs_chain": ratio}}
    tree.write(file, json.dumps(figures | {"date": days_from_now(0)}))


def test_compares_with_a_stored_baseline(tree):
    tree.add("cases/two/third.cc")
    tree.results(tree.record("one/first", "cpu", "regressed"), tree.record("two/second"), tree.record("two/third"))
    assert tree.judge("--baseline", TESTDATA / "verdict_v1.json") == 1
    assert tree.verdict["changes"] == {
        "newly_failing": ["one/first on cpu"],
        "fixed": ["two/second on cpu"],
        "added": ["two/third"],
        "removed": ["two/gone"],
        "slower": [],
        "not_compared": ["fp32 on A made-up CPU"],
    }


def test_reads_a_baseline_as_an_editor_saves_it(tree):
    tree.second_is()
    tree.keep_baseline()
    tree.write("baseline.json", tree.read("baseline.json").replace("\n", "\r\n").encode("utf-8-sig"))
    assert tree.judge(*BASELINE) == 0
    assert "No change." in tree.read("out/report.html")


def test_a_removed_case_blocks_however_often_the_gate_is_run(tree):
    tree.second_is()
    assert tree.judge() == 0
    tree.remove("cases/two/second.cc")
    tree.add()
    tree.results(tree.record("one/first"))
    for _ in range(40):
        assert tree.judge("--baseline", "out/verdict.json") == 1
        assert "a case was removed\n  two/second" in tree.output

    tree.write("baseline.json", json.dumps({key: value for key, value in tree.verdict.items() if key != "baseline"}))
    assert tree.judge(*BASELINE) == 1


def test_a_removed_check_blocks(tree):
    two_checks(tree, "verified", "verified")
    tree.keep_baseline()
    tree.second_is()
    assert tree.judge(*BASELINE) == 1
    assert "a check was removed\n  b of two/second" in tree.output


def test_a_case_that_moved_to_another_family_is_compared_under_its_new_name(tree):
    two_checks(tree, "verified", "verified")
    tree.keep_baseline()
    tree.remove("cases/two/second.cc")
    tree.add("cases/three/second.cc")
    two_checks(tree, "verified", "verified", "three/second")
    assert tree.judge(*BASELINE, "--history", "baseline.json") == 0
    assert {key: items for key, items in tree.verdict["changes"].items() if items} == {
        "moved": ["two/second to three/second"]
    }
    assert "not there" not in tree.read("out/report.html")

    two_checks(tree, "open", "verified", "three/second")
    assert tree.judge(*BASELINE, "--allow-open") == 1
    assert tree.verdict["changes"]["newly_failing"] == ["three/second on cpu"]
    tree.results(tree.record("one/first"), tree.record("three/second"))
    for baseline in ("baseline.json", "out/verdict.json"):
        assert tree.judge("--baseline", baseline) == 1
        assert "a check was removed\n  b of three/second" in tree.output


@pytest.mark.parametrize(
    ("before", "after", "removed"),
    [
        (["a/x"], ["b/x", "c/x"], ["a/x"]),
        (["a/x", "b/x"], ["b/x"], ["a/x"]),
        (["a/x", "b/x"], ["c/x"], ["a/x", "b/x"]),
        (["a/x"], ["a/y"], ["a/x"]),
        (["a/x", "b/x"], ["b/x", "c/x"], []),
    ],
)
def test_only_a_move_that_is_beyond_doubt_is_no_removal(tree, before, after, removed):
    tree.add(*(f"cases/{name}.cc" for name in before))
    tree.results(*tree.both(), *map(tree.record, before))
    tree.keep_baseline()
    tree.remove(*(f"cases/{name}.cc" for name in before))
    tree.add(*(f"cases/{name}.cc" for name in after))
    tree.results(*tree.both(), *map(tree.record, after))
    assert tree.judge(*BASELINE) == (1 if removed else 0)
    assert tree.verdict["changes"]["removed"] == removed


def test_a_test_program_may_move_and_be_renamed(tree):
    def run(program):
        tree.add(f"{program}.cc")
        tree.second_is()
        tree.write_program(program, {"Sums/cpu": "passed"})

    run("kernels/survey_test")
    tree.keep_baseline()
    tree.remove("kernels/survey_test.cc", "results")
    run("lib/amp/reduce_test")
    assert tree.judge(*BASELINE) == 0
    assert list(tree.verdict["tests"]) == ["lib/amp/reduce_test"]


@pytest.mark.parametrize("before", ["verified", "open"])
def test_allow_open_covers_only_what_was_not_fixed_before(tree, before):
    two_checks(tree, before, "verified")
    tree.keep_baseline("--allow-open")
    two_checks(tree, "open", "verified")
    assert tree.judge(*BASELINE, "--allow-open") == (0 if before == "open" else 1)
    two_checks(tree, "open", "open")
    assert tree.judge(*BASELINE, "--allow-open") == 1


def test_allow_open_remembers_what_passed_on_another_back_end(tree):
    tree.write_runner("results", "emulated")
    tree.keep_baseline(require="emulated")
    tree.second_is("open")
    assert tree.judge(*BASELINE, "--allow-open", "--accept", "emulated") == 1
    assert [each["subject"] for each in tree.verdict["blockers"]] == ["two/second on cpu"]


def test_a_ratio_that_fell_past_the_threshold_blocks(tree):
    tree.second_is()
    measure(tree, 2)
    tree.keep_baseline()
    measure(tree, 1.85)
    assert tree.judge(*BASELINE) == 0
    measure(tree, 1, "another")
    assert tree.judge(*BASELINE) == 0
    measure(tree, 1.75)
    assert tree.judge(*BASELINE) == 1
    assert "vs_chain fell from 2 to 1.75" in tree.output
    assert tree.judge(*BASELINE, "--max-slowdown", 0.2) == 0


@pytest.mark.parametrize("ratio", [float("nan"), None, "fast"])
def test_a_ratio_that_is_no_number_is_refused(tree, ratio):
    tree.second_is()
    measure(tree, ratio)
    assert tree.judge() == 2
    assert "bench.json: " in tree.output


@pytest.mark.parametrize("first", [1, 2])
def test_the_benchmarks_verdict_does_not_depend_on_the_order(tree, first):
    tree.second_is()
    measure(tree, 2, file="results/bench1.json")
    tree.keep_baseline()
    measure(tree, first, file="results/bench1.json")
    measure(tree, 3 - first, file="results/bench2.json")
    assert tree.judge(*BASELINE) == 1
