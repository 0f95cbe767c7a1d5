"""JUnit XML: one test case for each workload, under a name that stays the same from run to run."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from paceline.records.result import GateResult, RunResult, Verdict
from paceline.reports import wording
from paceline.reports.text import one_line, outcome, plain_text

# CI servers show a skipped test as green, and only a pass may be.
_TAGS = {Verdict.REGRESSION: "failure", Verdict.INVALID: "error", Verdict.INCONCLUSIVE: "error"}


def render_junit(results: Sequence[tuple[str, GateResult | RunResult]]) -> str:
    """Render the XML from each workload's name and result."""
    cases = [_case(name, result) for name, result in results]
    tags = Counter(child.tag for case in cases for child in case)
    totals = {
        "name": "paceline",
        "tests": str(len(cases)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}",
    }
    root = Element("testsuites", totals)
    SubElement(root, "testsuite", totals, skipped="0").extend(cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(name: str, result: GateResult | RunResult) -> Element:
    kind, seconds = ("gate", result.seconds or 0) if isinstance(result, GateResult) else ("run", 0)
    case = Element("testcase", classname=f"paceline.{kind}", name=one_line(name), time=f"{seconds:.3f}")
    if tag := _TAGS.get(verdict := outcome(result)):
        problem = SubElement(case, tag, type=verdict.value, message=one_line(wording.headline(result)))
        problem.text = plain_text(result)
    else:
        SubElement(case, "system-out").text = plain_text(result)
    return case
