"""How long a quarantine may last, and how much it may cover. fleet_test.py has what it excuses."""

import json

from .fake_tree import days_from_now

FLEET = "[environments.cpu]\nbackend = 'cpu'\n"
CHECKS = [f"check{number}" for number in range(19)]


def entry(check, days=30, case="two/second"):
    return f"[[quarantine]]\ncase = '{case}'\ncheck = '{check}'\nreason = 'Later.'\nuntil = {days_from_now(days)[:10]}\n"


def judge(tree, entries, *more, failing=1):
    """The two cases have twenty checks together."""
    statuses = {check: "regressed" if number < failing else "verified" for number, check in enumerate(CHECKS)}
    records = [tree.record("two/second", "cpu", status, check=check, checks=CHECKS) for check, status in statuses.items()]
    tree.results(tree.record("one/first"), *records)
    tree.write("fleet.toml", FLEET + entries)
    return tree.gate("--fleet", "fleet.toml", "--results", "results", *more)


def test_an_entry_may_end_at_most_90_days_from_now(tree):
    assert judge(tree, entry("check0", 90)) == 0
    for days in (92, 355_000):
        assert judge(tree, entry("check0", days)) == 1
        assert "a quarantine ends too late\n  check0 of two/second" in tree.output
        assert "two/second: regressed on cpu" in tree.output


def test_a_tenth_of_the_checks_may_be_in_quarantine_whether_or_not_they_fail(tree):
    assert judge(tree, entry("check0") + entry("check1") + entry("check1"), failing=2) == 0
    for failing in (0, 3):
        assert judge(tree, "".join(map(entry, CHECKS[:3])), failing=failing) == 1
        assert tree.blockers == [
            "the quarantine covers too much: 3 of the 20 checks of ampguard's cases on cpu, where the most is 2"
        ]


def test_a_case_has_to_pass_some_check_somewhere(tree):
    assert judge(tree, entry("a", case="one/first"), failing=0) == 0
    tree.write("results/test.xml", tree.read("results/test.xml").replace("verified", "regressed", 1))
    assert tree.gate("--fleet", "fleet.toml", "--results", "results") == 1
    assert tree.blockers == ["the quarantine covers too much: no check of one/first passes in any environment"]


def test_a_projects_cases_do_not_hide_among_ampguards(tree):
    tree.write("team/cases/ours/private.cc")
    own = (tree.record("ours/private", check=each, checks=["a", "b"], **tree.of_the_team("ours/private")) for each in "ab")
    tree.write("results/team/test.xml", tree.xml(*own))
    entries = entry("a", case="ours/private") + entry("b", case="ours/private")
    assert judge(tree, entries, "--project", "team", failing=0) == 1
    assert "2 of the 2 checks of the project's cases on cpu" in tree.output


def test_a_renewal_counts_from_the_first_baseline_that_had_the_entry(tree):
    assert judge(tree, entry("check0")) == 0
    # An older verdict does not say since when an entry has stood, so its own date counts.
    older = tree.verdict | {"date": f"{days_from_now(-70)[:10]} 10:00:00"}
    older["quarantine"][0].pop("since", None)
    tree.write("baseline.json", json.dumps(older))
    assert judge(tree, entry("check0", 10), "--baseline", "baseline.json") == 0
    for _ in range(2):
        assert judge(tree, entry("check0", 60), "--baseline", "out/verdict.json") == 1
        assert "a quarantine was renewed\n  check0 of two/second" in tree.output
    assert judge(tree, entry("check0", 60), "--baseline", "out/verdict.json", "--accept", "two/second") == 0
    assert judge(tree, entry("check0", 60), "--baseline", "out/verdict.json") == 0
