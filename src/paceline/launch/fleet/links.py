"""Finds the slow links, and tells a node whose network is slow from one slow link between two good nodes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import median, median_high

from paceline.launch.fleet.readings import Fleet, Readings, Suspects
from paceline.records.fleet.speeds import FigureKey, LinkSpeed, SlowPart, Speed
from paceline.stats.pairings import NodePair, Round, confirming_rounds
from paceline.stats.peers import is_clearly_lower, peer_medians

# A round of so many pairs is its own yardstick: between distant nodes, all may be slower by the network's design.
_LARGE_ROUND = 8
_MOST_CONTROLS = 32


class LinkComparison:
    """The links of the first launch beside their peers and, once `confirm` has had them, those of the second."""

    def __init__(self, fleet: Fleet, readings: Readings, rounds: Sequence[Round]) -> None:
        self._fleet, self._setups, self._rounds = fleet, readings.setups, rounds
        self._first = {pair: median(samples) for pair, samples in readings.links.items()}
        self._expected = peer_medians(self._first)
        for pairs in rounds:
            if len(pairs) >= _LARGE_ROUND:
                self._expected |= peer_medians({pair: self._first[pair] for pair in pairs})
        # The latest figure of each link.
        self._speeds = {pair: Speed(value=value, peers=self._expected.get(pair)) for pair, value in self._first.items()}
        suspicion = fleet.suspicion("network", "peers")
        self._suspects = sorted((pair for pair in self._expected if self._share(pair) < suspicion), key=self._share)
        self._cleared = sorted(self._first.keys() - set(self._suspects), key=lambda pair: (pair[0] ^ pair[1], pair))
        self._second: dict[NodePair, float] = {}
        self._confirmed: set[NodePair] = set()
        # The second launch's figures of links that the first had cleared. They are shown, and not judged.
        self._controls: dict[NodePair, Speed] = {}

    def _share(self, pair: NodePair) -> float:
        speed = self._speeds[pair]
        return speed.value / (speed.peers or speed.value)

    def _key(self, node: int) -> FigureKey:
        # More nodes are further apart, and crowd the switches more.
        return FigureKey(self._fleet.hosts[node], f"{self._setups[node]}x{len(self._fleet.hosts)}", "network", None)

    def figures(self) -> dict[FigureKey, float]:
        return {self._key(node): value for node, value in _by_node(self._first).items()}

    def records(self) -> Iterator[LinkSpeed]:
        numbers = {pair: number for number, pairs in enumerate(self._rounds, 1) for pair in pairs}
        for pair, speed in sorted((self._speeds | self._controls).items()):
            hosts = self._fleet.hosts[pair[0]], self._fleet.hosts[pair[1]]
            usual = [self._fleet.usual[key] for key in map(self._key, pair) if key in self._fleet.usual]
            with_usual = Speed(value=speed.value, peers=speed.peers, usual=min(usual, default=None))
            yield LinkSpeed(hosts=hosts, round=numbers.get(pair), speed=with_usual)

    def slow_rounds(self) -> dict[int, float]:
        """Return the median of each large round, by its number, that is slow as a whole beside the fastest."""
        large = {number: pairs for number, pairs in enumerate(self._rounds, 1) if len(pairs) >= _LARGE_ROUND}
        medians = {number: median(self._first[pair] for pair in pairs) for number, pairs in large.items()}
        limit = self._fleet.limit("network", "peers") * max(medians.values(), default=0)
        return {number: value for number, value in medians.items() if value < limit}

    def rounds_to_confirm(self) -> list[Round]:
        if not (self._suspects or self._below_usual(self._first, self._fleet.suspicion("network", "history"))):
            return []
        return confirming_rounds(len(self._fleet.hosts), self._suspects, self._cleared)

    def confirm(self, readings: Readings) -> None:
        """Hold the links of a second launch against those of them that the first had cleared."""
        self._second = {pair: median(samples) for pair, samples in readings.links.items()}
        controls = [pair for pair in self._cleared if pair in self._second and pair in self._expected][:_MOST_CONTROLS]
        if not controls:
            return
        typical = [sample / self._expected[pair] for pair in controls for sample in readings.links[pair]]
        drift, lowest = median(typical), min(self._expected.values())
        for pair in self._second.keys() & set(self._cleared):
            self._controls[pair] = Speed(value=self._second[pair], peers=drift * self._expected[pair])
        tried, self._confirmed = self._second.keys() - set(self._cleared), set()
        for pair in tried:
            expected = self._expected.get(pair, lowest)
            self._speeds[pair] = Speed(value=self._second[pair], peers=drift * expected)
            samples = [sample / expected for sample in readings.links[pair]]
            if self._is_low(pair) and is_clearly_lower(samples, typical, suspects=len(tried)):
                self._confirmed.add(pair)

    def _is_low(self, pair: NodePair) -> bool:
        return self._share(pair) < self._fleet.limit("network", "peers")

    def judge(self) -> Suspects:
        """Name the nodes that are slow with most partners, then the other slow links, then what history shows."""
        found, recovered = Suspects(), self._recovered()
        left = {pair for pair in self._speeds if pair in self._second or recovered.isdisjoint(pair)}
        for node, low in self._slow_networks(sorted(left)):
            left -= {pair for pair in left if node in pair}
            confirmed = self._confirmed.intersection(low)
            seen_twice = len(confirmed) > 1 and not confirmed.isdisjoint(self._first)
            (found.slow if seen_twice else found.doubtful).append(self._against_peers([node], low))
        for pair in filter(self._is_low, sorted(left)):
            left.remove(pair)
            # A pair that is new in the second launch has been seen only once.
            seen_twice = pair in self._confirmed and pair in self._first
            (found.slow if seen_twice else found.doubtful).append(self._against_peers(pair, [pair]))
        self._add_history(found, left)
        return found

    def _recovered(self) -> set[int]:
        """Find the nodes that were slow for a moment: several of their suspect links were repeated, and all cleared."""
        repeated = [pair for pair in self._suspects if pair in self._second]
        times = Counter(node for pair in repeated for node in pair)
        still_low = {node for pair in repeated if self._is_low(pair) for node in pair}
        return {node for node in times if times[node] > 1} - still_low

    def _slow_networks(self, pairs: Iterable[NodePair]) -> Iterator[tuple[int, list[NodePair]]]:
        """Yield each node that is slow on most of its links, with those. Links to a node already named do not count."""
        links: dict[int, list[NodePair]] = defaultdict(list)
        for pair in pairs:
            for node in pair:
                links[node].append(pair)
        named: set[int] = set()
        for node in sorted(links, key=lambda node: -sum(map(self._is_low, links[node])) / len(links[node])):
            own = [pair for pair in links[node] if named.isdisjoint(pair)]
            low = list(filter(self._is_low, own))
            if len(low) > max(1, len(own) / 2):
                named.add(node)
                yield node, low

    def _against_peers(self, nodes: Sequence[int], pairs: Iterable[NodePair]) -> SlowPart:
        speeds = sorted((self._speeds[pair] for pair in pairs), key=lambda speed: speed.value)
        middle = speeds[len(speeds) // 2]
        return SlowPart(
            part="link" if len(nodes) > 1 else "network",
            hosts=tuple(self._fleet.hosts[node] for node in nodes),
            measure="network",
            value=middle.value,
            expected=middle.peers or 0,
            against="peers",
        )

    def _below_usual(self, values: Mapping[NodePair, float], share: float) -> dict[int, float]:
        by_node = _by_node(values).items()
        return {node: value for node, value in by_node if value < share * self._fleet.usual.get(self._key(node), 0)}

    def _add_history(self, found: Suspects, pairs: Collection[NodePair]) -> None:
        """Add the nodes whose links among these are slower than they used to be."""
        first = {pair: value for pair, value in self._first.items() if pair in pairs}
        second = {pair: value for pair, value in self._second.items() if pair in pairs}
        limit, hosts = self._fleet.limit("network", "history"), self._fleet.hosts
        suspects, again = self._below_usual(first, self._fleet.suspicion("network", "history")), _by_node(second)
        for node, value in sorted(self._below_usual(second or first, limit).items()):
            if node in suspects:
                # Of two nodes, either may be the cause.
                part = SlowPart(
                    part="link" if len(hosts) == 2 else "network",
                    hosts=tuple(hosts) if len(hosts) == 2 else (hosts[node],),
                    measure="network",
                    value=value,
                    expected=self._fleet.usual[self._key(node)],
                    against="history",
                )
                (found.slow if node in again else found.doubtful).append(part)
                if len(hosts) == 2:
                    return


def _by_node(values: Mapping[NodePair, float]) -> dict[int, float]:
    """Return the higher median of each node's links."""
    of_node = defaultdict(list)
    for pair, value in values.items():
        for node in pair:
            of_node[node].append(value)
    return {node: median_high(own) for node, own in of_node.items()}
