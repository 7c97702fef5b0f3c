"""What the baseline had and this tree lacks blocks, until --accept names it."""

import json

import pytest

from .fake_tree import TESTDATA, environment

BASELINE = ("--baseline", "baseline.json")
CURVE = "cases/two/second.golden.json"


def run_programs(tree, programs):
    tree.shell("rm -rf results kernels/*_test.cc lib/amp/*_test.cc")
    tree.add(*(f"{name}.cc" for name in programs))
    tree.second_is()
    for name, tests in programs.items():
        tree.write_program(name, tests if isinstance(tests, dict) else {f"{test}/cpu": "passed" for test in tests})


def as_an_older_verdict(tree, **changes):
    newer = ("files", "test_names", "idle_checks")
    older = {key: value for key, value in json.loads(tree.read("baseline.json")).items() if key not in newer}
    tree.write("baseline.json", json.dumps(older | changes))


@pytest.mark.parametrize("is_older", [False, True])
def test_deleted_test_programs_block(tree, is_older):
    run_programs(tree, {"kernels/a_test": "A", "kernels/b_test": "B"})
    tree.keep_baseline()
    if is_older:
        as_an_older_verdict(tree)
    run_programs(tree, {})
    assert tree.judge(*BASELINE) == 1
    assert tree.blockers == ["a test program was removed: kernels/a_test", "a test program was removed: kernels/b_test"]
    assert "give the gate --accept kernels/a_test kernels/b_test\n" in tree.output


@pytest.mark.parametrize(
    ("after", "blockers"),
    [
        ({"kernels/a_test": "AB", "kernels/b_test": "BC"}, []),
        ({"kernels/a_test": "A", "kernels/b_test": "BC"}, ["a test was removed: Suite.B of kernels/a_test"]),
        ({"kernels/a_test": "B", "kernels/b_test": "ABC"}, []),
        ({"lib/amp/a_test": "A", "kernels/b_test": "BC"}, ["a test was removed: Suite.B of lib/amp/a_test"]),
        ({"kernels/a_test": "AB", "kernels/c_test": "B"}, ["a test program was removed: kernels/b_test"]),
    ],
)
def test_a_test_may_move_but_not_go(tree, after, blockers):
    run_programs(tree, {"kernels/a_test": "AB", "kernels/b_test": "BC"})
    tree.keep_baseline()
    run_programs(tree, after)
    assert tree.judge(*BASELINE) == (1 if blockers else 0)
    assert tree.blockers == blockers


def test_a_test_that_fails_now_is_newly_failing(tree):
    run_programs(tree, {"kernels/a_test": "A"})
    tree.keep_baseline()
    run_programs(tree, {"kernels/a_test": {"A/cpu": "failed"}})
    assert tree.judge(*BASELINE) == 1
    assert tree.verdict["changes"]["newly_failing"] == ["kernels/a_test on cpu"]


@pytest.mark.parametrize("now", [{"B/cpu": "skipped"}, {"B/emulated": ""}])
def test_a_test_that_no_longer_runs_on_a_back_end_blocks(tree, now):
    run_programs(tree, {"kernels/a_test": {"A/cpu": "passed", "B/cpu": "passed", "C/cpu": "skipped"}})
    tree.keep_baseline()
    run_programs(tree, {"kernels/a_test": {"A/cpu": "passed", "C/cpu": "skipped"} | now})
    assert tree.judge(*BASELINE) == 1
    assert tree.blockers == ["a check no longer applies: Suite.B of kernels/a_test no longer applies on cpu"]


@pytest.mark.parametrize("is_older", [False, True])
def test_a_case_that_no_longer_applies_blocks(tree, is_older):
    tree.second_is()
    tree.keep_baseline()
    if is_older:
        as_an_older_verdict(tree)
    tree.second_is("does not apply")
    assert tree.judge(*BASELINE) == 1
    assert "two/second no longer applies on cpu" in tree.output


def test_results_of_the_cases_alone_do_not_stand_in_for_the_tests_that_the_baseline_judged(tree):
    run_programs(tree, {"kernels/a_test": "A"})
    tree.keep_baseline()
    tree.remove("results/kernels")
    assert tree.judge(*BASELINE) == 1
    assert tree.blockers == ["the test programs were not judged: the test programs on cpu"]


def test_a_back_end_that_is_no_longer_required_blocks(tree):
    tree.results(*tree.both(), *tree.both("emulated"))
    tree.keep_baseline(require="cpu,emulated")
    assert tree.judge(*BASELINE) == 1
    assert tree.blockers == ["an environment is no longer required: emulated"]


@pytest.mark.parametrize(
    ("name", "demands", "status"),
    [
        ("renamed", "gpu = 'A10'\nlibtorch = '2.14'", 0),
        ("card", "gpu = 'NVIDIA A10'\nlibtorch = '2.14.1'", 0),
        ("card", "libtorch = '2.14'", 1),
        ("card", "gpu = 'A10'\nlibtorch = '2'", 1),
    ],
)
def test_an_environment_may_be_renamed_or_narrowed_but_not_widened(tree, name, demands, status):
    def judge(name, demands, *more):
        tree.write("fleet.toml", f"[environments.{name}]\nbackend = 'cuda'\n{demands}")
        return tree.gate("--fleet", "fleet.toml", "--results", "results", *more)

    tree.write_runner("results", "cuda", lambda _: {"environment": environment(gpus=["NVIDIA A10"])})
    assert judge("card", "gpu = 'A10'\nlibtorch = '2.14'") == 0
    assert judge(name, demands, "--baseline", "out/verdict.json") == status


def record_anew(tree, file=CURVE):
    tree.write(file, "over a bug")
    tree.add()
    tree.second_is()


@pytest.mark.parametrize("ending", ["golden.json", "reference.json", "json", "safetensors"])
def test_a_recording_that_differs_blocks_however_often_the_gate_is_run(tree, ending):
    tree.add(f"cases/two/second.{ending}")
    tree.second_is()
    tree.keep_baseline()
    record_anew(tree, f"cases/two/second.{ending}")
    for baseline in ("baseline.json", "out/verdict.json"):
        assert tree.judge("--baseline", baseline) == 1
        assert tree.verdict["changes"]["recorded_anew"] == [f"second.{ending} of two/second has changed"]


def test_a_recording_may_be_added_or_move_but_not_go_or_change_on_the_way(tree):
    tree.add(CURVE)
    tree.second_is()
    tree.keep_baseline()
    tree.shell("mv cases/two cases/three && touch cases/three/second.json && echo // > cases/three/second.cc")
    for command, reasons in (
        ("true", []),
        ("echo 1 > cases/three/second.golden.json", ["second.golden.json of three/second has changed"]),
        ("rm cases/three/second.golden.json", ["second.golden.json of three/second is gone"]),
    ):
        tree.shell(command)
        tree.add()
        tree.results(tree.record("one/first"), tree.record("three/second"))
        tree.judge(*BASELINE)
        assert [each["reason"] for each in tree.verdict["blockers"]] == reasons


def test_an_older_baseline_is_compared_through_git_or_the_verdict_says_that_it_was_not(tree):
    tree.add(CURVE, "cases/one/first.json", "lib/gone.cc")
    tree.commit()
    tree.second_is()
    tree.keep_baseline()
    as_an_older_verdict(tree)
    assert tree.judge(*BASELINE) == 0
    assert "recordings_not_compared" not in tree.verdict["changes"]
    tree.remove("cases/one/first.json", "lib/gone.cc")
    record_anew(tree)
    tree.commit()
    assert tree.judge(*BASELINE) == 1
    assert tree.verdict["changes"]["recorded_anew"] == [
        "first.json of one/first is gone",
        "second.golden.json of two/second has changed",
    ]
    assert "Library files that differ: 1\n    lib/gone.cc (removed)\n" in tree.output
    for commit in ("unknown", "f" * 40, "--output=written"):
        as_an_older_verdict(tree, commit=commit)
        assert tree.judge(*BASELINE) == 0
        assert "Cases whose recordings could not be compared, against the baseline\n  two/second\n" in tree.output


def test_accept_takes_one_name_and_its_verdict_is_the_next_baseline(tree):
    tree.add(CURVE, "cases/two/third.cc")
    tree.results(*map(tree.record, tree.described.subjects))
    tree.keep_baseline()
    tree.remove("cases/two/third.cc")
    record_anew(tree)
    assert tree.judge(*BASELINE, "--accept", "two/second") == 1
    assert tree.blockers == ["a case was removed: two/third"]
    assert tree.judge(*BASELINE, "--accept", "two/second", "two/third") == 0
    assert [each["name"] for each in tree.verdict["accepted"]] == ["two/third", "two/second"]
    for report in (tree.output, tree.read("out/report.html"), tree.read("out/summary.md").replace("\\", "")):
        assert "It rests on --accept for 2 changes." in report
        assert "second.golden.json of two/second has changed" in report
    assert tree.judge("--baseline", "out/verdict.json") == 0
    assert tree.judge("--baseline", "out/verdict.json", "--accept", "two/second") == 1
    assert tree.blockers == ["--accept names nothing that blocks: two/second"]


def test_accept_excuses_no_failure(tree):
    tree.add(CURVE)
    tree.second_is()
    tree.keep_baseline()
    record_anew(tree)
    tree.second_is("regressed")
    assert tree.judge(*BASELINE, "--accept", "two/second") == 1
    assert tree.blockers == ["two/second on cpu: regressed in a: because"]


def test_compares_with_a_stored_verdict_that_has_files_and_tests(tree):
    tree.write(CURVE, "over a bug")
    run_programs(tree, {"kernels/a_test": {"A/cpu": "skipped", "C/cpu": "skipped"}})
    assert tree.judge("--baseline", TESTDATA / "verdict_v1_files.json") == 1
    assert [each["reason"] for each in tree.verdict["blockers"]] == [
        "Suite.B of kernels/a_test",
        "Suite.A of kernels/a_test no longer applies on cpu",
        "second.golden.json of two/second has changed",
    ]
    assert "Compiler on cpu: gcc 12.2.0, and now clang 20.1.8" in tree.output
