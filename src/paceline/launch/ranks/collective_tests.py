"""Checks that every rank of a launch ran each collective test, together and with the same libraries."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from paceline.frameworks.collectives import FRAMEWORK
from paceline.frameworks.collectives.sweep import PlannedTest, is_supervised, planned_tests
from paceline.frameworks.collectives.tables import read_tables
from paceline.frameworks.scripts.mpi import MAPPED
from paceline.launch.live import LiveLaunch, RankState
from paceline.records.counts import count

_MAPPED = re.compile(rf"paceline: test \d+ of \d+{MAPPED}(\[.*\])$")


def collective_problems(live: LiveLaunch) -> Iterator[str]:
    """Yield why the tables of a launch of several ranks or several tests are not those that were planned."""
    plan = live.plan
    if plan.framework.invoke is not FRAMEWORK.invoke or not is_supervised(plan.workload, plan.spec.cluster):
        return
    tests = planned_tests(plan.workload)
    if problem := _wrong_tables(live, tests):
        yield problem
    elif plan.libraries:
        problems = (_unproven_libraries(live, rank, tests) for rank in live.ranks)
        if problem := next(filter(None, problems), None):
            yield problem


def _wrong_tables(live: LiveLaunch, tests: list[PlannedTest]) -> str | None:
    arm, (first, *others) = live.plan.arm, live.ranks
    if alone := next((rank for rank in others if read_tables(rank.lines)), None):
        return (
            f"The {arm}'s ranks each ran a test of their own: {alone.name} printed a table too. "
            "Build the tests with MPI=1, against the MPI whose mpirun starts them."
        )
    tables = read_tables(first.lines)
    if len(tables) != len(tests):
        return f"The {arm} printed {count(len(tables), 'table')} for {count(len(tests), 'test')}; see {first.slot.log}."
    for test, table in zip(tests, tables, strict=True):
        # A program that lists no devices is taken at its word, as only its first rank printed a table.
        if 0 < table.listed_processes < len(live.ranks):
            return (
                f"The {arm}'s {test.operation} lists the devices of {table.listed_processes} of its "
                f"{len(live.ranks)} ranks; see {first.slot.log}."
            )
        # Given a name that they do not know, the tests take float and sum.
        printed = {"datatype": table.rows[0].dtype, "op": table.rows[0].reduction}
        for key, found in printed.items():
            if found and (wanted := test.options.get(key)) not in (None, "all", found):
                return f"The {arm}'s {test.operation} ran with the {key} {found}, as it knows no {wanted}."
    return None


def _unproven_libraries(live: LiveLaunch, rank: RankState, tests: list[PlannedTest]) -> str | None:
    """The agent identifies the libraries of a rank's first test, and the others must have mapped the same files."""
    arm = live.plan.arm
    mapped: list[list[str]] = [json.loads(found[1]) for found in map(_MAPPED.search, rank.lines) if found]
    if len(mapped) != len(tests):
        return f"In the {arm}, {rank.name} finished {len(mapped)} of {count(len(tests), 'test')}."
    for test, paths in zip(tests, mapped, strict=True):
        if paths != mapped[0]:
            first, other = (" and ".join(each) or "no swapped library" for each in (mapped[0], paths))
            return (
                f"The swap is not proven for the {arm}'s {test.operation}: on {rank.name} it had {other}, "
                f"and {tests[0].operation} had {first}. Link all tests against one shared library."
            )
    identified = {PurePosixPath(file.path).name for file in rank.evidence.libraries} if rank.evidence else set()
    if unseen := [path for path in mapped[0] if PurePosixPath(path).name not in identified]:
        return (
            f"In the {arm}, the test on {rank.name} ended before its {unseen[0]} could be identified. "
            "Raise the option 'run_cycles'."
        )
    return None
