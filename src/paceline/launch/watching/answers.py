"""Checks that the callables of two launches returned the same values."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paceline.agent.watch.messages import ANSWER_INDEX, AnswerPart

# By the baseline's type: far above what another order of summing does, and far below a mistake.
_TOLERANCES = {"float64": 1e-8, "complex128": 1e-8, "float32": 1e-4, "complex64": 1e-4, "float16": 5e-3}
_TOLERANCES |= {"bfloat16": 3e-2}
_SMALLER_FLOATS = 0.25
_BLOCK = 1 << 20


def agreement_remark(answer: Path) -> str:
    """Say how much of an answer that the arms agree on could be compared."""
    parts = [part for _, part in _index(answer).values()]
    if all(part["text"] in ("", "None") for part in parts):
        return "The callable returns nothing that can be compared."
    if opaque := [f"output{part['path']}" for part in parts if part["text"] == ""]:
        return f"The arms' outputs agree, but for {', '.join(opaque[:5])}, which is neither an array nor a plain value."
    return "The arms' outputs agree."


def disagreement(expected: Path, found: Path, tolerance: float | None) -> str | None:
    """Describe the first value in which the answer in folder `found` differs from the one in `expected`."""
    before, after = _index(expected), _index(found)
    if missing := [path for path in before if path not in after]:
        return f"there is no output{missing[0]} as in the baseline"
    if surplus := [path for path in after if path not in before]:
        return f"there is an output{surplus[0]} that the baseline does not have"
    for path, (file, first) in before.items():
        other_file, second = after[path]
        if first["text"] != second["text"] or first["shape"] != second["shape"]:
            return f"its output{path} is {_describe(second)}, and the baseline's {_describe(first)}"
        if first["text"] is None and 0 not in first["shape"]:
            values, others = np.memmap(file, first["stored"], "r"), np.memmap(other_file, second["stored"], "r")
            if difference := _compare(values, others, first, tolerance):
                return f"its output{path} {difference}"
    return None


def _index(answer: Path) -> dict[str, tuple[Path, AnswerPart]]:
    """Read an answer's parts, each with the file of its values, by their paths."""
    parts: list[AnswerPart] = json.loads((answer / ANSWER_INDEX).read_text())
    return {part["path"]: (answer / str(place), part) for place, part in enumerate(parts)}


def _describe(part: AnswerPart) -> str:
    return f"{part['dtype']}{part['shape']}" if part["text"] is None else part["text"][:80] or "an object"


def _compare(
    expected: NDArray[np.generic], found: NDArray[np.generic], part: AnswerPart, tolerance: float | None
) -> str | None:
    """Compare two arrays in blocks. A value may be off by the tolerance of its own size plus the typical one."""
    inexact = "float" in part["dtype"] or "complex" in part["dtype"]
    if tolerance is None:
        tolerance = _TOLERANCES.get(part["dtype"], _SMALLER_FLOATS)
    allowed = tolerance * _typical_size(expected) if inexact else 0
    wrong, first = 0, None
    for start in range(0, len(expected), _BLOCK):
        before, after = expected[start : start + _BLOCK], found[start : start + _BLOCK]
        if inexact:
            agree = np.isclose(_widened(after), _widened(before), rtol=tolerance, atol=allowed, equal_nan=True)
        else:
            agree = after == before
        wrong += int(np.count_nonzero(~agree))
        if wrong and first is None:
            first = start + int(np.argmin(agree))
    if first is None:
        return None
    place = f" at {[int(each) for each in np.unravel_index(first, part['shape'])]}" if part["shape"] else ""
    limit = f" by more than {100 * tolerance:g}%" if inexact else ""
    return (
        f"differs{limit} in {wrong:,} of {len(expected):,} values: "
        f"it is {found[first]!s}{place}, and the baseline's {expected[first]!s}"
    )


def _widened(values: NDArray[np.generic]) -> NDArray[np.inexact]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _typical_size(values: NDArray[np.generic]) -> float:
    """Return the median size of the values that are finite and not zero. A mask of -1e30 would spoil a mean."""
    medians = list(_block_medians(values))
    return float(np.median(medians)) if medians else 0


def _block_medians(values: NDArray[np.generic]) -> Iterator[float]:
    for start in range(0, len(values), _BLOCK):
        sizes = np.abs(_widened(values[start : start + _BLOCK]))
        # Not even half of an array that is masked so says anything of the rest.
        if (sizes := sizes[(sizes > 0) & (sizes < 1e8)]).size:
            yield float(np.median(sizes))
