"""A result has to be recent, and built from the files that its case has now."""

import json

import pytest

from .fake_tree import LOOP_SOURCE, days_from_now


@pytest.mark.parametrize(
    ("days", "refusal"), [(-29, ""), (0.5, ""), (-31, "counts for 30 days"), (-2557, "30 days"), (2, "in the future")]
)
@pytest.mark.parametrize("kind", ["check", "scenario", "test", "benchmark"])
def test_every_kind_of_result_has_to_be_recent(tree, kind, days, refusal):
    dates = {each: days_from_now(days if each == kind else 0) for each in ("check", "scenario", "test", "benchmark")}
    tree.write("kernels/step_test.cc")
    tree.add_loop()
    tree.write_runner("results", change=lambda _: {"date": dates["check"]})
    tree.write("results/cases/loops/ours/cpu.xml", tree.xml(*tree.scenarios("right", date=dates["scenario"])))
    tree.write_program("kernels/step_test", {"Sums/cpu": "passed"}, date=dates["test"])
    figures = {"format": 1, "sources": tree.described.sources, "hardware": "this one", "fp32": {"vs_chain": 2}}
    tree.write("results/bench.json", json.dumps(figures | {"date": dates["benchmark"]}))
    assert tree.judge() == (2 if refusal else 0)
    assert refusal in tree.output


def test_a_result_with_no_usable_date_is_refused(tree):
    for date in ("", "2027-01-01T05:02:17"):
        tree.second_is(date=date)
        assert tree.judge() == 2
        assert "`$.date`" in tree.output
    tree.second_is()
    figures = {"format": 1, "sources": tree.described.sources, "hardware": "this one", "fp32": {"vs_chain": 2}}
    tree.write("results/bench.json", json.dumps(figures))
    assert tree.judge() == 2
    assert "missing required field `date`" in tree.output


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("echo 2 > cases/two/second.csv", "cases/two/second.csv has changed since"),
        ("echo // > cases/two/second.cc", "cases/two/second.cc has changed since"),
        ("echo 2 > data/rows.bin", "data/rows.bin has changed since"),
        ("rm cases/two/second.csv", "cases/two/second.csv is not in this tree"),
        ("touch cases/two/second.more.cc", "cases/two/second.more.cc was not among them"),
        ("touch cases/two/second.golden.json", "cases/two/second.golden.json was not among them"),
    ],
)
def test_a_change_to_one_cases_files_costs_only_its_own_results(tree, command, refusal):
    tree.add("cases/two/second.csv", "data/rows.bin")
    with_data = {"files": tree.files("cases/two/second.*", "data/*")}
    tree.write_runner("results", change=lambda record: with_data if record["case"] == "two/second" else {})
    tree.write("cases/two/.second.cc.swp")
    assert tree.judge() == 0
    tree.shell(command)
    assert tree.judge() == 2
    assert refusal in tree.output
    assert (tree.status("one/first"), tree.status("two/second")) == ("verified", "missing")


def test_a_listed_file_outside_the_tree_is_not_read(tree):
    tree.write("../outside")
    for path in ("../outside", str(tree.root.parent / "outside")):
        empty = tree.files("cases/two/second.cc")["cases/two/second.cc"]
        tree.second_is(files={"cases/two/second.cc": empty, path: empty})
        assert tree.judge() == 2
        assert "outside is not in this tree" in tree.output


@pytest.mark.parametrize("folder", [".", "team"])
def test_a_loop_has_to_have_played_every_file_of_scenarios(tree, folder):
    tree.write("team/cases/team/theirs.cc", LOOP_SOURCE)
    tree.add(f"{folder}/cases/three/third.cc", f"{folder}/cases/three/third.loop.cc")
    key = "files" if folder == "." else "own_files"

    def judge(*listed):
        own = tree.of_the_team("team/theirs")
        own[key] |= tree.files(*listed, under=folder)
        tree.write("results/loop.xml", tree.xml(*tree.scenarios("right", case="team/theirs", **own)))
        tree.judge("--project", "team")
        return tree.verdict["loops"]["team/theirs"]["cpu"]["status"]

    assert judge() == "right"
    tree.write(f"{folder}/cases/three/third.loop.cc", "add_scenario(failure);")
    assert judge("cases/three/third.loop.cc") == "missing"
    assert "cases/three/third.cc was not among them" in tree.output
    assert judge("cases/three/*") == "right"
