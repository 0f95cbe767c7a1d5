"""Which pairs of nodes are measured, in rounds in which no node is in two pairs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

# The lower number comes first.
NodePair = tuple[int, int]
Round = list[NodePair]

CONFIRMING_ROUNDS = 4
_NEW_PARTNERS = 2


def pair_of(one: int, other: int) -> NodePair:
    return min(one, other), max(one, other)


def doubling_rounds(nodes: int) -> list[Round]:
    """Pair each node with those 1, 2, 4... places away, as a hypercube's edges do: ceil(log2(nodes)) rounds.

    Where that leaves a node with one partner, a last round gives it another.
    """
    distances = [1 << bit for bit in range((nodes - 1).bit_length())]
    rounds = [[(node, node + apart) for node in range(nodes - apart) if not node & apart] for apart in distances]
    # Only the last node can be that one, when it is alone beyond a power of two.
    if nodes > 2 and len(rounds[-1]) == 1:
        rounds.append([(nodes - 2, nodes - 1)])
    return rounds


def confirming_rounds(nodes: int, suspects: Sequence[NodePair], cleared: Sequence[NodePair]) -> list[Round]:
    """Plan a few more rounds that repeat the `suspects`, worst first, and try their ends with new partners.

    The `cleared` pairs fill the rounds, to be compared with. What does not fit is left out.
    """
    strikes = Counter(node for pair in suspects for node in pair)
    # A node on many suspect links is the likely cause of them all, and must not crowd out its partners' other links.
    repeated = sorted(suspects, key=lambda pair: max(strikes[node] for node in pair))
    return _packed([*cleared[:1], *repeated, *_new_pairs(nodes, strikes, {*suspects, *cleared}), *cleared])


def _new_pairs(nodes: int, strikes: Counter[int], measured: Collection[NodePair]) -> Iterator[NodePair]:
    """Yield pairs of each node under suspicion with nodes that it has not met, the least suspected first."""
    unsuspected = [node for node in range(nodes) if node not in strikes]
    others = [node for node, _ in reversed(strikes.most_common())]
    for place, (node, _) in enumerate(strikes.most_common()):
        # Each starts elsewhere, so that their pairs can share a round.
        start = place * _NEW_PARTNERS % max(1, len(unsuspected))
        pairs = (pair_of(node, other) for other in (*unsuspected[start:], *unsuspected[:start], *others))
        yield from islice((pair for pair in pairs if pair[0] != pair[1] and pair not in measured), _NEW_PARTNERS)


def _packed(pairs: Iterable[NodePair]) -> list[Round]:
    """Put each pair, once, into the first round in which both its nodes are free."""
    rounds: list[tuple[Round, set[int]]] = [([], set()) for _ in range(CONFIRMING_ROUNDS)]
    for pair in dict.fromkeys(pairs):
        for members, busy in rounds:
            if busy.isdisjoint(pair):
                members.append(pair)
                busy.update(pair)
                break
    return [members for members, _ in rounds if members]
