"""What the reports say. browser_checks.py looks at the page in a browser."""

import os
import re
import shlex
from xml.etree import ElementTree

import pytest

from .fake_tree import TESTDATA, arm, environment


def test_shows_each_cases_evidence(tree):
    tree.second_is(evidence="witnessed on torch 1.4.0 <b>")
    assert tree.judge() == 0
    assert "| not run | stock |" in tree.read("out/summary.md")
    assert "| not run | witnessed on torch 1" in tree.read("out/summary.md")
    assert "witnessed on torch 1.4.0 &lt;b&gt;" in tree.read("out/report.html")


@pytest.mark.parametrize("steps", [1, 2])
def test_a_recorded_failure_needs_no_url_no_launches_and_no_reported_arm(tree, steps):
    nothing = {"steps": [], "launches": {}, "error": "", "violations": []}
    recorded = {"evidence": "recorded failure", "reported": nothing}
    recorded["fixed"] = nothing | {"steps": [[1.5, 1, True, 2]] * steps}
    recorded["report"] = {"url": "", "ticket": "", "symptom": "The gradient is NaN.", "cause": "It is a root of 0."}
    for status, exit_status in (("verified", 0), ("regressed", 1)):
        backends = ("cpu", "emulated", "cuda")
        records = [tree.record(case, each, status, **recorded) for case in ("one/first", "two/second") for each in backends]
        tree.results(*records)
        assert tree.judge(require=",".join(backends)) == exit_status
        assert "| recorded failure |" in tree.read("out/summary.md")
        page = tree.read("out/report.html")
        assert "It is a root of 0." in page and '<b class="reported">' not in page and "kernel launches" not in page


def test_text_stays_text(tree):
    text = "\"><script>x</script> | [a](b) ]]> {{ commit }} \x1b[2J\n# '; touch x"
    report = {"url": "javascript:alert(1)", "ticket": text, "symptom": text, "cause": text}
    odd = environment(libtorch=text)
    second = tree.record("two/second", "cpu", "regressed", report=report, reason=text, check=text, checks=[text])
    tree.results(tree.record("one/first", environment=odd), second | {"environment": odd, "exception": text})
    assert tree.judge() == 1

    page, summary = tree.read("out/report.html"), tree.read("out/summary.md")
    assert "<script" not in page
    assert 'href="javascript' not in page
    assert "&lt;script&gt;" in page
    assert "{{ commit }}" in page
    assert r"\<script\>x\</script\> \| \[a\]\(b\)" in summary
    assert "\n# '" not in summary
    assert "\x1b" not in tree.output
    assert shlex.split(tree.verdict["blockers"][0]["rerun"])[-1] == f"--test_filter=*.{text}/cpu".replace("\x1b", "?")
    assert "<script>x</script> | [a](b) ]]>" in ElementTree.parse("out/junit.xml").find(".//failure").get("message")


def test_bytes_that_are_not_utf8_stay_text(tree):
    tree.add(os.fsdecode(b"cases/one/caf\xe9.cc"))
    tree.write_runner(os.fsdecode(b"results/caf\xe9"))
    tree.write(os.fsdecode(b"results/caf\xe9.log"))
    tree.write(os.fsdecode(b"results/caf\xe9.xml"))
    tree.write(
        "results/a.xml", b'<testsuite><testcase name="a"><error message="b\xff\x1b\xef\xbf\xbf"/></testcase></testsuite>'
    )
    assert tree.judge() == 2
    ElementTree.parse("out/junit.xml")
    for text in (tree.output, *(tree.read(f"out/{name}") for name in os.listdir("out"))):
        assert "b\ufffd?" in text
        assert "caf\ufffd" in text
    assert 'href="./../results/caf%E9.log"' in tree.read("out/report.html")


def test_failures_are_grouped_by_their_exception(tree):
    tree.add("kernels/step_test.cc", *(f"cases/many/case{number}.cc" for number in range(6)))
    exceptions = [f"a size of {number} is refused\nframe {'x' * number}" for number in range(4)] + ["", ""]
    failed = [
        tree.record(f"many/case{number}", "cpu", "regressed", exception=exception, reason=f"it threw: {'y' * number}")
        for number, exception in enumerate(exceptions)
    ]
    tree.results(*tree.both(), *failed)
    tree.write_program("kernels/step_test", {"Sums/cpu": "failed"}, exceptions={"Suite.Sums/cpu": "a size of 9 is refused"})
    assert tree.judge() == 1
    assert tree.verdict["causes"] == [
        {"title": "4 cases and kernels/step_test: regressed on cpu", "detail": "a size of 9 is refused", "count": 5},
        {"title": "many/case4: regressed on cpu", "detail": "", "count": 1},
        {"title": "many/case5: regressed on cpu", "detail": "", "count": 1},
    ]


def test_a_plot_needs_two_points_and_shows_where_curves_part(tree):
    one_step = arm([[1, 8, True, None]])
    tree.second_is(reported=one_step, fixed=one_step)
    assert tree.judge() == 0
    # The first case has only one finite loss, so only its scale is drawn.
    assert tree.read("out/report.html").count("<svg") == 1

    curve = arm([[3, 8, True, 1], [2, 8, True, 1], [1, 8, True, 1]])
    tree.second_is("regressed", reported=curve, fixed=curve, is_golden_run=True, parts_at=2)
    assert tree.judge() == 1
    assert tree.read("out/report.html").count('class="parting" d="M184 ') == 3
    assert "they part at step 2" in tree.read("out/report.html")
    assert "1 case and 1 golden run required" in tree.output


def test_a_plot_takes_any_finite_numbers(tree):
    tree.second_is(fixed=arm([[-1.7e308, 5e-324, True, None], [1.7e308, 1.7e308, True, None]]))
    assert tree.judge() == 0
    assert tree.read("out/report.html").count('d="M56 92h0L184 20"') == 2


def test_shows_each_cases_history_from_oldest_to_newest(tree):
    tree.second_is("regressed")
    assert tree.judge() == 1
    assert "History." not in tree.read("out/report.html")
    tree.second_is()
    assert tree.judge("--history", "out/verdict.json", TESTDATA / "verdict_v1.json") == 0
    assert len(re.findall("unknown: open; 2[^;]*: regressed<", tree.read("out/report.html"))) == 1


def test_junit_has_only_what_its_schema_allows(tree):
    # These are the attributes that junit-10.xsd, the schema of Jenkins' xUnit plug-in, demands and allows.
    schema = {
        ".": (set(), {"name", "time", "tests", "failures", "errors"}),
        "testsuite": ({"name", "tests", "failures", "errors"}, {"skipped", "time", "timestamp"}),
        "testsuite/testcase": ({"name"}, {"classname", "time"}),
        "testsuite/testcase/failure": (set(), {"message", "type"}),
        "testsuite/testcase/skipped": (set(), {"message", "type"}),
    }
    tree.second_is("open")
    tree.write("results/bad.xml")
    assert tree.judge("--allow-open") == 2
    root = ElementTree.parse("out/junit.xml").getroot()
    assert root.tag == "testsuites"
    assert set(root.iter()) == {node for path in schema for node in root.findall(path)}
    for path, (demanded, allowed) in schema.items():
        assert root.findall(path)
        assert all(demanded <= node.attrib.keys() <= demanded | allowed for node in root.findall(path))

    # An earlier verdict's junit.xml among the results is passed over.
    tree.second_is()
    tree.write("results/bad.xml", tree.read("out/junit.xml"))
    assert tree.judge() == 0
