"""Measures a fleet: one launch for all devices and links, and another to confirm whatever looked slow."""

import math
from collections.abc import Iterable, Iterator, Sequence

from paceline.launch.fleet.devices import DeviceComparison, judge_devices
from paceline.launch.fleet.links import LinkComparison
from paceline.launch.fleet.readings import Fleet, Probe, ProbeRequest, Readings, Suspects
from paceline.records.base import Say
from paceline.records.fleet.speeds import (
    DeviceSpeeds,
    FigureKey,
    LinkSpeed,
    NodesOutcome,
    NodesResult,
    SlowPart,
    speed_text,
)
from paceline.records.phrases import first_few, ranges
from paceline.stats.pairings import doubling_rounds

FULL_PASSES, SHORT_PASSES = 7, 3
# The second is only for what the first leaves in doubt, and their samples are pooled.
_CONFIRMING_LAUNCHES, _CONFIRMING_PASSES = 2, 12
_NO_TIME = "The budget ended before the nodes were measured. Raise gate.budget."
_VERBS = {"matmul": "multiplies matrices at", "memory": "has a memory bandwidth of", "network": "carries"}


def measure_fleet(fleet: Fleet, probe: Probe, say: Say, *, passes: int) -> tuple[NodesResult, dict[FigureKey, float]]:
    """Return what is slow in a fleet, and the figures for its history."""
    rounds = doubling_rounds(len(fleet.hosts))
    if not (readings := probe(ProbeRequest(passes, devices=True, rounds=rounds))):
        return NodesResult(outcome="inconclusive", headline=_NO_TIME, hosts=tuple(fleet.hosts)), {}
    devices, links = DeviceComparison(fleet, readings), LinkComparison(fleet, readings, rounds)
    request = ProbeRequest(_CONFIRMING_PASSES, devices=bool(devices.suspects()), rounds=links.rounds_to_confirm())
    notes, again, devices_again = list(_round_notes(links)), Readings(), None
    slow, doubtful = _worded([judge_devices(devices, None), links.judge()])
    for _ in range(_CONFIRMING_LAUNCHES if request.devices or request.rounds else 0):
        say("Measuring again what looked slow.")
        if not (more := probe(request)):
            notes.append("The budget ended while suspects were being measured again. Raise gate.budget.")
            break
        again.add(more)
        links.confirm(again)
        devices_again = DeviceComparison(fleet, again) if request.devices else None
        slow, doubtful = _worded([judge_devices(devices, devices_again), links.judge()])
        if not doubtful:
            break
    latest, measured = devices_again or devices, tuple(links.records())
    device_speeds = tuple(latest.records())
    unjudged = list(_unjudged(device_speeds, measured))
    outcome = _outcome(slow, doubtful, unjudged)
    named = {part.hosts[0] for part in slow if part.part != "link"}
    result = NodesResult(
        outcome=outcome,
        headline=_headline(outcome, slow or doubtful, unjudged, len(fleet.hosts)),
        slow_nodes=tuple(host for host in fleet.hosts if host in named),
        slow_links=tuple(part.hosts for part in slow if part.part == "link"),
        slow=slow,
        doubtful=doubtful,
        hosts=tuple(fleet.hosts),
        devices=device_speeds,
        links=measured,
        rounds=len(rounds),
        confirming_rounds=len(request.rounds) if again.links else 0,
        unmeasured_pairs=math.comb(len(fleet.hosts), 2) - len(measured),
        notes=tuple(notes),
    )
    return result, latest.figures() | links.figures()


def _unjudged(devices: Iterable[DeviceSpeeds], links: Iterable[LinkSpeed]) -> Iterator[str]:
    """Name the parts that have neither peers nor a history."""
    yield from (f"the device of {each.host}" for each in devices if not (each.matmul.peers or each.matmul.usual))
    yield from ("the only link" for each in links if not (each.speed.peers or each.speed.usual))


def _outcome(slow: Sequence[SlowPart], doubtful: Sequence[SlowPart], unjudged: Sequence[str]) -> NodesOutcome:
    if slow:
        return "slow"
    if doubtful:
        return "inconclusive"
    return "measured" if unjudged else "healthy"


def _headline(outcome: NodesOutcome, parts: Sequence[SlowPart], unjudged: Sequence[str], nodes: int) -> str:
    names = first_few(list(dict.fromkeys(map(_name, parts))), limit=4)
    return {
        "slow": f"Slow: {names}",
        "inconclusive": f"Inconclusive: {names} may be slow",
        "healthy": f"Nothing is slow among {nodes:,} nodes" if nodes > 1 else "Nothing is slow on this node",
        "measured": f"Nothing was found slow, but there are no peers or history yet for {first_few(unjudged, limit=4)}",
    }[outcome]


def _name(part: SlowPart) -> str:
    if part.part == "link":
        return f"the link between {part.hosts[0]} and {part.hosts[1]}"
    if part.part == "device":
        return f"{'devices' if len(part.devices) > 1 else 'device'} {ranges(part.devices)} of {part.hosts[0]}"
    return f"the network of {part.hosts[0]}" if part.part == "network" else f"node {part.hosts[0]}"


def _worded(found: Sequence[Suspects]) -> tuple[tuple[SlowPart, ...], tuple[SlowPart, ...]]:
    """Return all the slow parts and all the doubtful ones, as the result has them."""
    slow = _with_sentences(part for each in found for part in each.slow)
    return slow, _with_sentences(part for each in found for part in each.doubtful)


def _with_sentences(parts: Iterable[SlowPart]) -> tuple[SlowPart, ...]:
    """Give each part its sentence, and put the slowest first."""
    ordered = sorted(parts, key=lambda part: part.value / part.expected)
    return tuple(part.model_copy(update={"text": _sentence(part)}) for part in ordered)


def _sentence(part: SlowPart) -> str:
    name, verb = _name(part), _VERBS[part.measure]
    if part.part == "device" and len(part.devices) > 1:
        name = f"the slowest of {name}"
    value, expected = speed_text(part.measure, part.value), speed_text(part.measure, part.expected)
    whose = "its peers'" if part.against == "peers" else "its usual"
    return f"{name[0].upper()}{name[1:]} {verb} {value}, {part.value / part.expected:.0%} of {whose} {expected}."


def _round_notes(links: LinkComparison) -> Iterator[str]:
    for number, value in links.slow_rounds().items():
        yield (
            f"Most links of round {number}, between nodes {1 << (number - 1)} places apart, carry only "
            f"{speed_text('network', value)}. Unless the network is built so, look at the switches between them."
        )
