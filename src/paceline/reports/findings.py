"""The findings that every report leads with, right under its headline."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paceline.records.profile import Excerpt, Explanation, Finding
from paceline.records.result import GateResult, RunResult, Verdict
from paceline.reports import wording

_TOP = 5
_NAME = re.compile(r"(?<!`)`([^`]+)`(?!`)")


class ShownFinding(NamedTuple):
    # Such as `train.py:41`. Empty if it has none, or if its text names it.
    place: str
    text: str
    excerpt: Excerpt | None

    def __str__(self) -> str:
        return f"{self.place}  {self.text}" if self.place else self.text


class TopFindings(NamedTuple):
    """Findings as reports show them. Only the page has the `rest`, and only the page may show an excerpt."""

    top: Sequence[ShownFinding] = ()
    rest: Sequence[ShownFinding] = ()
    # Says how much of the slowdown they explain.
    sentence: str = ""

    @property
    def closing(self) -> str:
        """What follows the top findings in a report that has no room for the rest."""
        more = f"The JSON lists {wording.count(len(self.rest), 'more finding')}." if self.rest else ""
        return f"{self.sentence} {more}".strip()


def lead_with(findings: Sequence[Finding], explanation: Explanation | None) -> TopFindings:
    """Give each finding its place and its excerpt, and set the weightiest apart."""
    explanation = explanation or Explanation()
    excerpts: dict[object, Excerpt] = {(each.file, each.line): each for each in explanation.excerpts}
    shown = []
    for finding in findings:
        place = wording.place(finding.file, finding.line)
        # Findings on one line share its excerpt, which stands under the first.
        excerpt = excerpts.pop((finding.file, finding.line), None)
        shown.append(ShownFinding("" if finding.line and place in finding.text else place, finding.text, excerpt))
    return TopFindings(shown[:_TOP], shown[_TOP:], explanation.sentence)


def lead_of(result: GateResult | RunResult) -> TopFindings:
    """Choose what a result's reports lead with: not its minor findings, nor one that only repeats a reason."""
    if isinstance(result, RunResult):
        return TopFindings()
    left_out = {*minor_findings(result), *result.reasons}
    return lead_with([each for each in result.findings if each.file or each.text not in left_out], result.explanation)


def minor_findings(result: GateResult | RunResult) -> list[str]:
    """List the findings that go with the notes: in a pass, losses that part are no cause for alarm."""
    if isinstance(result, RunResult) or result.verdict != Verdict.PASS:
        return []
    return [each.text for each in result.findings if each.kind == "numerics" and not each.file]


def split_names(text: str) -> list[tuple[str, bool]]:
    """Split a text into pieces, each with whether it is a name that stood in backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_NAME.split(text))]
