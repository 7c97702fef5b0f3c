"""A failure blocks wherever it was shown, and not only where a result is required."""

import pytest

from .fake_tree import days_from_now, environment, failed_process

FLEET = "[environments.pinned]\nbackend = 'cpu'\nlibtorch = '2.14'\n"
NEWER = environment(libtorch="2.16.0")


def judge_fleet(tree, more=""):
    tree.write("fleet.toml", FLEET + more)
    return tree.gate("--fleet", "fleet.toml", "--results", "results")


@pytest.mark.parametrize("status", ["regressed", "not reproduced", "open"])
def test_a_failure_on_a_back_end_that_is_not_required_blocks(tree, status):
    tree.results(*tree.both(), *tree.both("emulated", status))
    assert tree.judge() == 1
    assert [each["subject"] for each in tree.verdict["blockers"]] == ["one/first on emulated", "two/second on emulated"]
    assert "--test_filter='*.a/emulated'" in tree.output
    assert 'failures="2"' in tree.read("out/junit.xml")
    assert tree.judge("--allow-open") == (0 if status == "open" else 1)


def test_a_back_end_that_is_not_required_may_lack_results(tree):
    tree.results(*tree.both(), tree.record("one/first", "emulated"), *tree.both("cuda", "not run"))
    assert tree.judge() == 0


@pytest.mark.parametrize("message", ["SEGFAULT", "Timeout"])
def test_a_crash_on_a_back_end_that_is_not_required_blocks(tree, message):
    tree.second_is()
    tree.write("results/ctest.xml", failed_process("two/second/emulated", message))
    assert tree.judge() == 1
    assert [each["subject"] for each in tree.verdict["blockers"]] == ["two/second on emulated"]


def test_a_wrong_scenario_on_a_back_end_that_is_not_required_blocks(tree):
    tree.add_loop()
    tree.results(*tree.both(), *tree.scenarios("right", "right"), *tree.scenarios("right", "wrong", backend="emulated"))
    assert tree.judge() == 1
    assert tree.blockers == ["loops/ours on emulated: wrong in first.b: expected 1\nsaw 2"]


def test_a_test_with_no_back_end_blocks_even_where_the_cases_alone_are_judged(tree):
    tree.add("kernels/step_test.cc")
    tree.second_is()
    tree.write_program("kernels/step_test", {"Parses": "failed"})
    assert tree.judge() == 1
    assert [each["rerun"].split()[-2:] for each in tree.verdict["blockers"]] == [
        ["//kernels:step_test", "--test_filter=Suite.Parses"]
    ]


@pytest.mark.parametrize(("backend", "where"), [("cpu", NEWER), ("emulated", environment())])
def test_a_failure_outside_the_fleet_blocks_and_a_pass_there_does_not(tree, backend, where):
    tree.write_runner("results/a")
    tree.write_runner("results/b", backend, lambda _: {"environment": where, "status": "regressed"})
    assert judge_fleet(tree) == 1
    assert tree.status("one/first", "pinned") == "verified"
    assert tree.status("one/first", f"{backend} elsewhere") == "regressed"
    assert f"| Case | pinned | {backend} elsewhere |" in tree.read("out/summary.md")
    assert f"<td>{backend} elsewhere " in tree.read("out/report.html")
    tree.write_runner("results/b", backend, lambda _: {"environment": where})
    assert judge_fleet(tree) == 0
    assert list(tree.verdict["cases"]["one/first"]) == ["pinned"]


def test_a_crash_outside_the_fleet_is_not_put_down_to_the_fleet(tree):
    tree.write_runner("results/a")
    tree.write_runner("results/b", change=lambda _: {"environment": NEWER})
    tree.write("results/b/ctest.xml", failed_process("two/second/cpu", "SEGFAULT"))
    assert judge_fleet(tree) == 1
    assert tree.blockers == ["two/second on cpu elsewhere: crashed: SEGFAULT"]


def test_only_a_quarantine_for_every_environment_holds_outside_the_fleet(tree):
    statuses = {"one/first": "verified", "two/second": "regressed"}
    tree.write_runner("results/a")
    tree.write_runner("results/b", change=lambda record: {"environment": NEWER, "status": statuses[record["case"]]})
    tree.write("results/b/ctest.xml", failed_process("two/second/cpu", "Failed"))
    entry = f"[[quarantine]]\ncase = 'two/second'\ncheck = 'a'\nreason = 'Later.'\nuntil = {days_from_now(9)[:10]}\n"
    assert judge_fleet(tree, f"{entry}environment = 'pinned'") == 1
    assert judge_fleet(tree, entry) == 0
    assert "of which 1 failing in quarantine" in tree.output


@pytest.mark.parametrize("status", ["open", "does not apply"])
def test_a_column_in_which_nothing_passed_blocks(tree, status):
    tree.results(*tree.both("cpu", status))
    assert tree.judge("--allow-open") == 1
    assert tree.blockers == ["nothing passed: every check on cpu is excused or does not apply"]
