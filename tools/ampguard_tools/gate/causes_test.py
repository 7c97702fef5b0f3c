"""Failures are one cause only if something in their results says so."""

import pytest

from .fake_tree import arm, environment

NOTHING = {"steps": [], "launches": {}, "error": "", "violations": []}
AUDIT = {"evidence": "audit", "reported": NOTHING, "fixed": NOTHING}


def wrong(violation):
    return {"fixed": arm() | {"violations": [violation]}}


def causes(tree, failures, backends=("cpu",)):
    tree.add(*(f"cases/{name}.cc" for name in failures))
    for backend in backends:
        failed = (tree.record(name, backend, "regressed", **how) for name, how in failures.items())
        tree.write(f"results/{backend}.xml", tree.xml(*tree.both(backend), *failed))
    assert tree.judge(require=",".join(backends)) == 1
    return [(each["title"].partition(":")[0], each["detail"]) for each in tree.verdict["causes"]]


def test_two_unrelated_bugs_are_two_causes(tree):
    failures = {
        "averaging/a": wrong("weight: expected 2, actual 3"),
        "averaging/b": wrong("weight: expected 5, actual 7"),
        "scaler/c": wrong("weight: expected 1, actual 0"),
        "skipping/d": wrong("weight: expected 1, actual 0"),
    }
    assert causes(tree, failures, ("cpu", "emulated")) == [
        ("2 cases", "weight: expected 1, actual 0"),
        ("2 cases", "wrong values of weight"),
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (wrong("weight: expected 1, actual 0"), wrong("scale: expected 1, actual 0")),
        ({"exception": "conv1d is refused"}, {"exception": "conv2d is refused"}),
    ],
)
def test_one_family_can_have_two_causes(tree, first, second):
    assert [name for name, _ in causes(tree, {"a/x": first, "a/y": second})] == ["a/x", "a/y"]


def test_a_bug_that_breaks_most_cases_is_one_cause(tree):
    failures = {f"family{number}/case": wrong(f"value{number}: expected 1, actual 0") for number in range(12)}
    assert causes(tree, failures) == [("12 cases", "most cases fail there")]


def test_failures_that_the_same_flags_bring_are_one_cause(tree):
    tree.write_runner("results/a")
    fast = {"environment": environment(flags="-std=c++20 -fPIC -ffast-math"), "status": "regressed"}
    tree.write_runner("results/b", change=lambda record: fast | wrong(f"{record['case']}: expected 1, actual 0"))
    assert tree.judge() == 1
    assert [each["detail"] for each in tree.verdict["causes"]] == ["it fails with flags -ffast-math, and passes without"]


def test_audits_that_name_the_same_operator_are_one_cause(tree):
    lines = {"audits/a": "aten::conv1d", "team/b": "aten::conv1d", "audits/c": "aten::conv2d"}
    failures = {name: AUDIT | {"reason": f"{line} is wrong in bf16\nin {name}"} for name, line in lines.items()}
    assert causes(tree, failures) == [
        ("2 cases", "aten::conv1d is wrong in bf16"),
        ("audits/c", "aten::conv2d is wrong in bf16"),
    ]


def test_the_checks_of_one_audit_can_name_two_causes(tree):
    reasons = {"a": "aten::sum is wrong in bf16", "b": "aten::mm is wrong in fp16", "c": "aten::sum is wrong in bf16"}
    checks = (
        tree.record("two/second", "cpu", "regressed", check=check, checks=[*reasons], reason=reason, **AUDIT)
        for check, reason in reasons.items()
    )
    tree.results(tree.record("one/first"), *checks)
    assert tree.judge() == 1
    assert [(each["detail"], each["count"]) for each in tree.verdict["causes"]] == [(reasons["b"], 1), (reasons["a"], 1)]


def test_no_report_takes_an_audit_for_a_reproduced_bug(tree):
    report = {"url": "https://example.org/2", "ticket": "", "symptom": "a GPU's bug", "cause": ""}
    tree.second_is(report=report, reason="it checked 40 operators", **AUDIT)
    assert tree.judge() == 0
    assert "PASS: 1 case and 1 audit judged" in tree.output
    audit = tree.read("out/report.html").partition('<div id="two/second">')[2]
    assert "It reproduces no reported bug." in audit and "it checked 40 operators" in audit
    assert "Symptom" not in audit and "Reported" not in audit
