"""How loops and their scenarios are judged, compared and reported."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from xml.etree import ElementTree

import pytest

from .fake_tree import LOOP_SOURCE, TESTDATA, build, days_from_now, environment, failed_process, scenario

BASELINE = ("--baseline", "baseline.json")


@pytest.fixture(autouse=True)
def with_a_loop(tree):
    tree.add_loop()


def cell(tree, column="cpu"):
    return tree.verdict["loops"]["loops/ours"][column]


def keep_baseline(tree, *statuses):
    tree.loop_is(*statuses)
    tree.judge()
    tree.write("baseline.json", tree.read("out/verdict.json"))


def changes(tree):
    return {key: items for key, items in tree.verdict["changes"].items() if items}


def test_right_accepted_and_not_offered_pass_and_a_loop_is_no_case(tree):
    tree.loop_is("right", "accepted", "not offered", "right")
    assert tree.judge() == 0
    assert "PASS: 2 cases and 1 loop judged on cpu, of which 1 with accepted failures." in tree.output
    assert "loops/ours: 2 right, 1 accepted, 1 not offered on cpu\n" in tree.output
    assert "- loops/ours\\: 2 right, 1 accepted, 1 not offered on cpu\n" in tree.read("out/summary.md")
    assert list(tree.verdict["cases"]) == list(tree.verdict["checks"]) == ["one/first", "two/second"]
    assert tree.verdict["format"] == 1
    accepted = {"reason": "expected 1\nsaw 2", "cause": "short_window", "accepted": "We drop that window."}
    assert cell(tree)["scenarios"] == {
        "first.a": {"status": "right"},
        "first.b": {"status": "accepted"} | accepted,
        "first.c": {"status": "not offered", "reason": "needs kEma"},
        "first.d": {"status": "right"},
    }
    assert cell(tree, "cuda") == {"status": "not run", "check": "", "reason": "not required"}


def test_only_the_macro_at_the_start_of_a_line_makes_a_loop(tree):
    tree.write("cases/one/first.cc", "// AMPGUARD_LOOP(adapter)\n")
    tree.write("cases/shared/loop.cc", LOOP_SOURCE)
    tree.add()
    assert tree.described.loops == {"loops/ours"}
    assert list(tree.described.strays) == ["cases/shared/loop.cc"]


def test_each_wrong_scenario_blocks_and_its_command_selects_it_alone(tree):
    tree.loop_is("wrong", "right", "wrong")
    assert tree.judge() == 1
    tests = [
        f"loops/ours.{case}.{check}/{backend}"
        for case in ("first", "not_first")
        for check in "abc"
        for backend in ("cpu", "cuda")
    ]
    selected = []
    for blocker in tree.verdict["blockers"]:
        *_, label, option = shlex.split(blocker["rerun"])
        assert label == "//cases:loops/ours"
        selected += [test for test in tests if fnmatchcase(test, option.removeprefix("--test_filter="))]
    assert selected == ["loops/ours.first.a/cpu", "loops/ours.first.c/cpu"]
    assert "loops/ours on cpu: wrong in first.a: expected 1 saw 2" in tree.output
    assert tree.judge("--allow-open") == 1


def test_blockers_are_grouped_by_cause_with_the_lowest_order_first(tree):
    records = tree.scenarios("wrong", "wrong", "wrong") + tree.scenarios("wrong", "right", "right", backend="emulated")
    records[2]["scenario"] = scenario("stale_gradients", 2)
    tree.results(*tree.both(), *tree.both("emulated"), *records)
    assert tree.judge(require="cpu,emulated") == 1
    assert tree.verdict["causes"] == [
        {"title": "loops/ours: wrong on cpu: It has stale_gradients.", "detail": "Mend stale_gradients.", "count": 1},
        {"title": "loops/ours: wrong on cpu, emulated: It has short_window.", "detail": "Mend short_window.", "count": 3},
    ]
    assert "Usual fix: Mend stale_gradients." in tree.output
    assert "loops/ours: 3 wrong on cpu; 2 right, 1 wrong on emulated" in tree.output
    assert re.findall("<h3>(It has.*)</h3>", tree.read("out/report.html")) == [
        "It has stale_gradients.",
        "It has short_window.",
    ]


def test_a_loop_that_offers_nothing_blocks(tree):
    tree.loop_is("not offered", "not offered")
    assert tree.judge() == 1
    assert [each["reason"] for each in tree.verdict["blockers"]] == ["not run: the loop offers too little for any scenario"]
    assert 'failures="1"' in tree.read("out/junit.xml")


def test_a_loop_needs_every_scenario_in_every_required_column(tree):
    tree.results(*tree.both())
    assert tree.judge() == 1
    assert "loops/ours: missing on cpu" in tree.output
    tree.results(*tree.both(), *tree.scenarios("right", "right")[:1])
    assert tree.judge() == 1
    assert "missing in first.b" in tree.output
    tree.results(*tree.both(), *tree.both("emulated"), *tree.scenarios("right", "right"))
    assert tree.judge() == 0
    assert tree.judge(require="cpu,emulated") == 1
    assert [each["subject"] for each in tree.verdict["blockers"]] == ["loops/ours on emulated"]


def test_a_runner_with_cases_owes_the_loops_too(tree):
    tree.write_runner("results/a")
    tree.write_runner("results/b")
    tree.write("results/a/cases/loops/ours/test.xml", tree.xml(*tree.scenarios("right", "right")))
    assert tree.judge() == 1
    assert [each["reason"] for each in tree.verdict["blockers"]] == [
        "missing in first.a: the runner in results/b did not finish"
    ]


def test_not_offered_is_no_sign_that_a_back_end_ran(tree):
    without_gpu = tree.scenarios("not run", "not run", "not offered", backend="cuda", environment=environment())
    tree.results(*tree.both(), *tree.scenarios("right", "right", "not offered"), *without_gpu)
    assert tree.judge() == 0
    assert [each["backends"] for each in tree.verdict["environments"]] == [["cpu"]]
    assert tree.judge(require="cuda") == 1
    assert [each["reason"] for each in tree.verdict["blockers"] if "loops" in each["subject"]] == ["not run: no GPU"]
    tree.write(
        "gpu/test.xml", tree.xml(*tree.both("cuda"), *tree.scenarios("right", "right", "not offered", backend="cuda"))
    )
    assert tree.judge("--results", "gpu", require="cpu,cuda") == 0


@pytest.mark.parametrize(("message", "more"), [("Failed", []), ("SEGFAULT", ["crashed: SEGFAULT"])])
def test_ctests_account_of_the_process_blocks_only_if_it_says_more(tree, message, more):
    tree.write_runner("results")
    tree.write("results/cases/loops/ours/cpu.xml", tree.xml(*tree.scenarios("wrong")))
    tree.write("results/ctest.xml", failed_process("loops/ours/cpu", message))
    assert tree.judge() == 1
    assert [each["reason"] for each in tree.verdict["blockers"]] == ["wrong in first.a: expected 1\nsaw 2", *more]


def test_believes_a_failed_test_over_its_record_and_does_not_blame_the_records_cause(tree):
    before, mark, after = tree.xml(*tree.both(), *tree.scenarios("right")).rpartition("<properties>")
    tree.write("results/test.xml", f'{before}<failure message="a stray assertion"/>{mark}{after}')
    assert tree.judge() == 1
    assert cell(tree)["scenarios"]["first.a"] == {"status": "wrong", "reason": "a stray assertion", "cause": "failed_test"}


def test_refuses_a_record_that_does_not_fit_its_subject(tree):
    for record, problem in (
        (tree.record("loops/ours"), "this tree has no case loops/ours"),
        (*tree.scenarios("right", case="one/first"), "this tree has no loop one/first"),
        (*tree.scenarios("verified"), "a scenario cannot have the status 'verified'"),
        (tree.record("one/first", "cpu", "accepted"), "a check cannot have the status 'accepted'"),
        (*tree.scenarios("wrong", scenario={"case": "one/first"}), "missing required field `given`"),
        (*tree.scenarios("right", backend="cuda", environment=environment()), "it claims a cuda run but names no GPU"),
    ):
        tree.results(record)
        assert tree.judge() == 2
        assert problem in tree.output


def test_a_scenario_needs_its_repeats_and_can_be_flaky(tree):
    tree.loop_is("right", "not offered")
    assert tree.judge("--repeat", 2) == 1
    assert "ran 1 of the 2 times" in cell(tree)["reason"]
    tree.write("results/again.xml", tree.read("results/test.xml").replace("&quot;0&quot;", "&quot;again&quot;"))
    assert tree.judge("--repeat", 2) == 0
    tree.write("results/flake.xml", tree.xml(*tree.scenarios("wrong", "not offered")))
    assert tree.judge("--repeat", 2) == 1
    assert cell(tree)["scenarios"]["first.a"]["status"] == "flaky"
    assert "--test_filter='*.first.a/cpu' --runs_per_test=10" in tree.output


def test_a_fleet_judges_each_environment_and_its_quarantine_excuses_one_scenario(tree):
    fleet = "".join(f'[environments.v{minor}]\nbackend = "cpu"\nlibtorch = "2.{minor}"\n' for minor in (10, 14))

    def judge(*statuses, more=""):
        for version, found in (("2.10.0", statuses), ("2.14.1", ("right", "right"))):
            records = [
                each | {"environment": environment(libtorch=version)} for each in tree.both() + tree.scenarios(*found)
            ]
            tree.write(f"results/{version}/test.xml", tree.xml(*records))
        tree.write("fleet.toml", fleet + more)
        return tree.gate("--fleet", "fleet.toml", "--results", "results")

    assert judge("wrong", "right") == 1
    assert [each["subject"] for each in tree.verdict["blockers"]] == ["loops/ours on v10"]
    entry = f'[[quarantine]]\ncase = "loops/ours"\ncheck = "first.a"\nreason = "Later."\nuntil = {days_from_now(9)[:10]}\n'
    assert judge("wrong", "right", more=entry) == 0
    assert "of which 1 failing in quarantine" in tree.output
    assert cell(tree, "v10")["scenarios"]["first.a"]["quarantined"]
    assert judge("wrong", "wrong", more=entry) == 1
    assert [each["reason"].partition(":")[0] for each in tree.verdict["blockers"]] == ["wrong in first.b"]


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("MODULE.bazel", "../tools/bazel test --nocache_test_results //cases:team/theirs --test_filter='*.first.a/cpu'"),
        (
            "CMakeLists.txt",
            (
                "cmake --fresh -S . -B build-rerun && cmake --build build-rerun --target case.team.theirs"
                " && ctest --test-dir build-rerun --output-on-failure -R '^team/theirs/cpu$'"
            ),
        ),
    ],
)
def test_a_project_may_have_nothing_but_a_loop(tree, file, command):
    tree.write(f"team/{file}")
    tree.write("team/cases/team/theirs.cc", LOOP_SOURCE)
    own = tree.of_the_team("team/theirs") | {"case": "team/theirs"}
    own["build"] = build(system="cmake" if file == "CMakeLists.txt" else "bazel")
    tree.loop_is("right")
    tree.write("results/team/cases/team/theirs/cpu.xml", tree.xml(*tree.scenarios("wrong", **own)))
    assert tree.judge("--project", "team") == 1
    assert [each["rerun"] for each in tree.verdict["blockers"]] == [command]
    tree.write("results/team/cases/team/theirs/cpu.xml", tree.xml(*tree.scenarios("right", **own)))
    assert tree.judge("--project", "team") == 0
    assert "PASS: 2 cases and 2 loops" in tree.output
    tree.write("team/loop.h", "// changed")
    assert tree.judge("--project", "team") == 2


@pytest.mark.parametrize(
    ("before", "after"),
    [("right", "accepted"), ("right", "not offered"), ("accepted", "not offered"), ("wrong", "not offered")],
)
def test_a_withdrawn_scenario_blocks_however_often_the_gate_is_run(tree, before, after):
    keep_baseline(tree, "right", before)
    tree.loop_is("right", after)
    for baseline in ("baseline.json", "out/verdict.json"):
        assert tree.judge("--baseline", baseline) == 1
        assert changes(tree) == {"withdrawn": [f"first.b of loops/ours is now {after} on cpu"]}
        assert "a scenario was withdrawn\n  first.b of loops/ours" in tree.output
    assert tree.judge() == 0


def test_a_feature_is_withdrawn_on_any_back_end_and_a_failure_is_accepted_on_each(tree):
    keep_baseline(tree, "right", "right", "right")
    tree.results(*tree.both("emulated"), *tree.scenarios("right", "accepted", "not offered", backend="emulated"))
    assert tree.judge(*BASELINE, require="emulated") == 1
    assert changes(tree) == {
        "withdrawn": ["first.c of loops/ours is now not offered on emulated"],
        "no_longer_required": ["cpu"],
    }


def test_other_changes_of_a_scenario_do_not_block_by_themselves(tree):
    keep_baseline(tree, "wrong", "wrong", "accepted", "accepted", "not offered", "not offered")
    tree.loop_is("right", "accepted", "right", "accepted", "right", "not offered")
    assert tree.judge(*BASELINE) == 0
    assert changes(tree) == {"fixed": ["first.a of loops/ours on cpu", "first.c of loops/ours on cpu"]}
    keep_baseline(tree, "right", "right")
    tree.loop_is("right", "wrong")
    assert tree.judge(*BASELINE) == 1
    assert changes(tree) == {"newly_failing": ["first.b of loops/ours on cpu"]}
    tree.results(*tree.both())
    assert tree.judge(*BASELINE) == 1
    assert changes(tree) == {"newly_failing": ["loops/ours on cpu"]}


def test_a_loop_may_move_but_neither_it_nor_a_scenario_may_go(tree):
    keep_baseline(tree, "right", "right")
    tree.loop_is("right")
    assert tree.judge(*BASELINE) == 1
    assert "a check was removed\n  first.b of loops/ours" in tree.output
    tree.remove("cases/loops")
    tree.add()
    tree.second_is()
    assert tree.judge(*BASELINE) == 1
    assert "a loop was removed\n  loops/ours" in tree.output
    assert "loops" not in tree.verdict
    tree.add_loop("team/ours")
    tree.loop_is("right", "right", case="team/ours")
    assert tree.judge(*BASELINE) == 0
    assert changes(tree) == {"moved": ["loops/ours to team/ours"]}


def test_a_verdict_from_before_loops_is_a_baseline(tree):
    tree.loop_is("right", "accepted")
    assert tree.judge("--baseline", TESTDATA / "verdict_v1.json") == 1
    assert changes(tree)["added"] == ["loops/ours"]
    assert [each["reason"] for each in tree.verdict["blockers"]] == ["two/gone"]


def test_compares_with_a_stored_verdict_that_has_a_loop(tree):
    tree.loop_is("accepted", "right", "not offered")
    assert tree.judge("--baseline", TESTDATA / "verdict_v1_loop.json") == 1
    assert changes(tree) == {
        "fixed": ["first.b of loops/ours on cpu"],
        "withdrawn": ["first.a of loops/ours is now accepted on cpu"],
    }
    stored = json.loads((TESTDATA / "verdict_v1_loop.json").read_text())
    tree.loop_is("right", "accepted", "not offered")
    assert tree.judge() == 0
    assert cell(tree) == stored["loops"]["loops/ours"]["cpu"]


def test_junit_has_a_test_for_each_scenario(tree):
    tree.loop_is("right", "wrong", "accepted", "not offered")
    assert tree.judge() == 1
    tests = ElementTree.parse("out/junit.xml").findall(".//testcase[@classname='loops/ours']")
    assert {test.get("name"): [(each.tag, each.get("message")) for each in test] for test in tests} == {
        "first.a/cpu": [],
        "first.b/cpu": [("failure", "wrong: expected 1\nsaw 2")],
        "first.c/cpu": [("skipped", "accepted: We drop that window.")],
        "first.d/cpu": [("skipped", "not offered: needs kEma")],
    }
    assert tests[1][0].text.endswith("--test_filter='*.first.b/cpu'")


def test_the_page_shows_failures_in_full_and_folds_the_rest(tree):
    statuses = ("right", "wrong", "accepted", "not offered", "right")
    tree.results(
        *(each for name in ("cpu", "emulated") for each in tree.both(name) + tree.scenarios(*statuses, backend=name))
    )
    assert tree.judge(require="cpu,emulated") == 1
    section = tree.read("out/report.html").partition('<details class="group loop" open>')[2].partition("<h2>")[0]
    shown, right, not_offered = section.split('<details class="row">')
    assert re.findall(r"<td[^>]*>(\w+)</td>", shown) == ["cpu", "2", "1", "1", "1", "emulated", "2", "1", "1", "1"]
    assert re.findall(r"<b>(first\..)</b> <span[^>]*>(.*)</span> on ([a-z, ]*[a-z])", shown) == [
        ("first.b", "wrong", "cpu, emulated"),
        ("first.c", "accepted", "cpu, emulated"),
    ]
    for text, count in {
        "It has short_window.": 1,
        "Mend short_window.": 1,
        "It got five batches.": 2,
        "expected 1\nsaw 2": 2,
        '<a href="https://example.org/1"': 2,
        "We drop that window.": 1,
    }.items():
        assert shown.count(text) == count, text
    assert re.findall(r"<li>(\S+)", right) == ["first.a", "first.e"]
    assert "first.d <small>needs kEma" in not_offered

    tree.loop_is("right")
    assert tree.judge() == 0
    assert '<details class="group loop">' in tree.read("out/report.html")


def test_text_stays_text(tree):
    text = '"><script>x</script> [a](b) \x1b[2J'
    odd = scenario(text, accepted=text) | {"given": text}
    report = {"url": "javascript:alert(1)", "ticket": text, "symptom": "", "cause": ""}
    tree.loop_is("wrong", "accepted", "not offered", scenario=odd, reason=text, report=report)
    assert tree.judge() == 1
    page = tree.read("out/report.html")
    assert "<script" not in page
    assert 'href="javascript' not in page
    assert "&lt;script&gt;" in page
    assert r"""Mend "\>\<script\>x\</script\> \[a\]\(b\)""" in tree.read("out/summary.md")
    assert "\x1b" not in tree.output
