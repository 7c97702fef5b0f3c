"""Writes the verdict as JUnit, in the schema junit-10.xsd of Jenkins, which GitLab reads too."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .result_files import OWN_JUNIT
from .status import Status
from .verdict import Verdict


def _add_outcome(test: Element, tag: str, message: str, rerun: str = "") -> None:
    # GitLab shows only the text, and not the attribute.
    SubElement(test, tag, message=message).text = f"{message}\n{rerun}"


def junit_xml(verdict: Verdict) -> str:
    root = Element("testsuites", name=OWN_JUNIT)
    suite = SubElement(root, "testsuite", name="ampguard")
    reruns = {id(blocker.cell): blocker.rerun for blocker in verdict.blockers}
    for name, row in verdict.rows.items():
        for column, whole in row.items():
            for cell in (part for part in whole.parts if column in verdict.policy.required or part.status.is_a_failure):
                test = SubElement(
                    suite, "testcase", classname=name, name=f"{cell.check}/{column}" if cell.record else column
                )
                if not cell.status.passes or cell.status in (Status.ACCEPTED, Status.NOT_OFFERED):
                    why = cell.record.scenario.accepted if cell.record and cell.status == Status.ACCEPTED else cell.reason
                    _add_outcome(
                        test, "failure" if cell.blocks else "skipped", f"{cell.label}: {why}", reruns.get(id(cell), "")
                    )

    # GitLab keeps only one test of each name, so the blockers of one subject are numbered.
    seen: Counter[str] = Counter()
    for blocker in (blocker for blocker in verdict.blockers if not blocker.row):
        seen[blocker.subject] += 1
        name = f"{blocker.subject} {seen[blocker.subject]}" if seen[blocker.subject] > 1 else blocker.subject
        _add_outcome(SubElement(suite, "testcase", classname="gate", name=name), "failure", blocker.reason)

    for key, path in {"errors": "*/error", "failures": "*/failure", "skipped": "*/skipped", "tests": "testcase"}.items():
        suite.set(key, str(len(suite.findall(path))))
    indent(root)
    return f'<?xml version="1.0"?>\n{tostring(root, encoding="unicode")}\n'
