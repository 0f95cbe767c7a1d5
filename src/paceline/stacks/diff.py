"""The one way to tell two stacks apart, whether a spec, an image, a process or the history describes them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# A stack as values by name, in sections such as `env` and `packages`. A missing value is the same as None.
Sections = Mapping[str, Mapping[str, Any]]


class StackChange(NamedTuple):
    """One value that two stacks do not share. None means that it is unset or absent."""

    section: str
    name: str
    before: Any
    after: Any


def diff_stacks(before: Sections, after: Sections) -> Iterator[StackChange]:
    """List the values that differ, in the order of `after`, followed by those that only `before` has."""
    for section in {**after, **before}:
        old, new = before.get(section, {}), after.get(section, {})
        for name in {**new, **old}:
            if old.get(name) != new.get(name):
                yield StackChange(section, name, old.get(name), new.get(name))
