"""What differs between two runs of a series, as the lines that a trend lists under a change."""

from paceline.records.history import Entry
from paceline.stacks.diff import diff_stacks


def stack_differences(before: dict[str, str], after: dict[str, str], owner: str = "") -> list[str]:
    lines = []
    for change in diff_stacks({"ran": before}, {"ran": after}):
        old, new = ("none" if value is None else value for value in (change.before, change.after))
        lines.append(f"{owner}{change.name}: {old} -> {new}")
    return lines


def node_differences(before: Entry, after: Entry) -> list[str]:
    if before.nodes == after.nodes:
        return []
    return [f"nodes: {', '.join(before.nodes)} -> {', '.join(after.nodes)}"]
