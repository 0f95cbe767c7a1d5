"""The page's tables about a run's launches, stacks and processes, summarised to stay readable at any size."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from paceline.records.base import ARMS, Arm
from paceline.records.evidence import Evidence, Node
from paceline.records.launch import Launch
from paceline.records.phrases import first_few, ranges
from paceline.records.result import Stall
from paceline.records.stack import PreparedStack
from paceline.reports import wording
from paceline.reports.tables import Table
from paceline.stats.steady import summarise

Facts = Iterable[tuple[str, str]]

_MAX_VARIANTS = 3
_LAUNCH_COLUMNS = (
    *("Launch", "Scored steps", "Median step", "Last loss", "Stalls"),
    *("Sustained step", "Wall time", "Outcome"),
)
_OBSERVED_BY = {"hook": "from inside the process", "proc": "through /proc", "start": "only as it was started"}


def launches_table(launches: Sequence[Launch], stalls: Sequence[Stall]) -> Table:
    stalled = Counter(stall.launch for stall in stalls)
    rows: list[tuple[str, ...]] = []
    for launch in launches:
        summary, failure = summarise(launch.steps, launch.dropped), launch.failure
        losses = [step.loss for step in launch.steps if step.loss is not None]
        row = (
            f"{launch.name} (survey)" if launch.survey else launch.name,
            f"{summary.steady_steps:,} of {len(launch.steps):,}" if launch.steps else wording.MISSING,
            wording.seconds(summary.step_seconds),
            wording.number(losses[-1] if losses else None),
            str(stalled[launch.name]),
            wording.seconds(summary.sustained_step_seconds),
            wording.seconds(launch.wall_seconds or None),
            f"{failure.kind}: {failure.detail}" if failure else " ".join(launch.problems) or "finished",
        )
        rows.append(row)
    columns: tuple[str, ...] = _LAUNCH_COLUMNS
    if not any(launch.steps or launch.sizes for launch in launches):
        columns, rows = (columns[0], *columns[-2:]), [(row[0], *row[-2:]) for row in rows]
    return Table(columns, rows, numeric=columns[1:-1])


def stalls_table(launches: Sequence[Launch], stalls: Sequence[Stall]) -> Table:
    """Tabulate the launches that stalled, with their longest stall beside their median step."""
    by_launch = defaultdict(set)
    for stall in stalls:
        by_launch[stall.launch].add(stall.step)
    rows = []
    for launch in launches:
        if numbers := by_launch.get(launch.name):
            times = (step.seconds for step in launch.steps if step.step in numbers and step.seconds)
            typical = summarise(launch.steps, launch.dropped).step_seconds
            longest = max(times, default=None)
            rows.append((launch.name, ranges(numbers), *map(wording.seconds, (longest, typical))))
    columns = ("Launch", "Began at steps", "Longest", "Median step")
    return Table(columns, rows, numeric=columns[2:])


def dropped_table(launches: Sequence[Launch]) -> Table:
    """Tabulate the steps that were not scored, by reason and arm."""
    found: dict[tuple[str, Arm], list[int]] = defaultdict(list)
    for launch in launches:
        for drop in launch.dropped:
            found[drop.reason, launch.arm].append(drop.step)
    rows = [(reason, arm, f"{len(steps):,}", ranges(steps)) for (reason, arm), steps in sorted(found.items())]
    return Table(("Reason", "Arm", "In all launches", "Step numbers"), rows, numeric=("In all launches",))


def stack_table(stack: PreparedStack) -> Table:
    """Tabulate a stack's Python, image, swaps and settings, with where each came from."""
    rows = [("python", stack.python, "", "")]
    if image := stack.image:
        rows.append(("image", f"{image.label}\n{image.digest or image.id}", "spec", ""))
    for swap in stack.swaps:
        replaced = ", ".join(copy.path for copy in swap.copies)
        origin = f"{swap.origin.source}\nsha256 {swap.origin.sha256}"
        rows.append((swap.soname, origin, "spec", f"Replaces {replaced}."))
    for setting in stack.settings:
        name = f"--{setting.name}" if setting.kind == "xla_flag" else setting.name
        rows.append((name, wording.setting(setting.value), setting.source, setting.reason or ""))
    return Table(("Name", "Value", "Source", "Reason"), rows)


def nodes_table(nodes: Sequence[Node]) -> Table:
    """Tabulate the nodes, a row for each kind of hardware."""
    alike = defaultdict(list)
    for node in nodes:
        alike[str(node.cores), _tally(f"{gpu.name} ({gpu.arch})" for gpu in node.gpus)].append(node.host)
    rows = [(f"{len(hosts):,}", first_few(hosts), *hardware) for hardware, hosts in alike.items()]
    return Table(("Nodes", "Hosts", "Cores", "GPUs"), rows, numeric=("Nodes", "Cores"))


def evidence_tables(launches: Sequence[Launch]) -> dict[str, Table]:
    """What the ranks of each arm really had, in its first launch that got as far as a measurement."""
    seen = [launch for launch in launches if launch.evidence]
    seen.sort(key=lambda launch: (not (launch.steps or launch.sizes), bool(launch.failure)))
    chosen = [first for arm in ARMS if (first := next((each for each in seen if each.arm == arm), None))]
    processes = _across_ranks(chosen, _process_facts)
    hosts = [list(dict.fromkeys(rank.host for rank in launch.evidence)) for launch in chosen]
    opening = [
        ("launch", *(launch.name for launch in chosen)),
        ("ranks", *(f"{len(launch.evidence):,}" for launch in chosen)),
        ("hosts", *map(first_few, hosts)),
    ]
    return {
        "processes": Table(processes.columns, [*opening, *processes.rows] if chosen else []),
        "libraries": _across_ranks(chosen, _library_facts),
        "environment": _across_ranks(chosen, lambda rank: sorted(rank.env.items())),
    }


def _process_facts(rank: Evidence) -> Facts:
    facts = {
        "observed": _OBSERVED_BY[rank.witness],
        "executable": rank.executable,
        "platform": rank.platform,
        "devices of a rank": _tally(rank.devices) if rank.devices else None,
        "devices in all": rank.global_devices,
        **rank.versions,
        "banners": "\n".join(rank.banners),
    }
    return ((name, str(value)) for name, value in facts.items() if value)


def _library_facts(rank: Evidence) -> Facts:
    # One name may be mapped from two places, which is worth seeing.
    copies = defaultdict(list)
    for library in rank.libraries:
        identity = f"build-id {library.build_id}" if library.build_id else f"sha256 {library.sha256}"
        copies[library.path.rpartition("/")[2]].append(f"{library.path}\n{identity}")
    return sorted((name, "\n".join(found)) for name, found in copies.items())


def _across_ranks(launches: Sequence[Launch], facts: Callable[[Evidence], Facts]) -> Table:
    """Tabulate facts about ranks: a row for each name, and a column for each launch."""
    ranks: dict[str, list[dict[str, list[int]]]] = defaultdict(lambda: [defaultdict(list) for _ in launches])
    for column, launch in enumerate(launches):
        for rank in launch.evidence:
            for name, value in facts(rank):
                ranks[name][column][value].append(rank.rank)
    rows = [(name, *map(_variants, arms, launches)) for name, arms in ranks.items()]
    return Table(("Name", *(launch.arm.capitalize() for launch in launches)), rows)


def _variants(ranks_by_value: dict[str, list[int]], launch: Launch) -> str:
    """Write one value if all ranks agree. Otherwise the commonest, then the rarest, which are the suspects."""
    if not ranks_by_value:
        return wording.MISSING
    commonest = max(ranks_by_value, key=lambda value: len(ranks_by_value[value]))
    if len(ranks_by_value[commonest]) == len(launch.evidence):
        return wording.setting(commonest)
    values = sorted(ranks_by_value, key=lambda value: (value != commonest, len(ranks_by_value[value])))
    lines = []
    for value in values[:_MAX_VARIANTS]:
        ranks = ranks_by_value[value]
        noun = "ranks" if len(ranks) > 1 else "rank"
        lines.append(f"{wording.setting(value)} ({noun} {ranges(ranks)})")
    if len(values) > _MAX_VARIANTS:
        lines.append(f"and {wording.count(len(values) - _MAX_VARIANTS, 'other value')}")
    return "\n".join(lines)


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{amount} x {name}" for name, amount in Counter(names).items()) or "none"
