"""`paceline bisect`"""

from collections.abc import Mapping
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli.options import Against, DryRun, Function, Json, Out, Set, SpecPath
from paceline.cli.program import one_line
from paceline.records.errors import InputError

_EXIT_CODES = {"found": 0, "invalid": 3, "inconclusive": 4}
_COSTS = "startup, compile, recompiles, memory or host_memory"


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _check_options(given: Mapping[str, Any], *, ranges: int, has_program: bool) -> None:
    """Refuse options that do not go together. `given` has each by its name."""
    commits, against = given["commits"], given["against"]
    if ranges > 1 or (given["build"] and not commits) or (given["use"] and not (given["dates"] or commits)):
        raise InputError("Give one range to search. --use goes with --dates or --commits, and --build with --commits.")
    asks_anew = any(given[name] for name in ("spec", "against", "test", "cost", "out", "set", "dry_run"))
    if given["resume"] and (ranges or has_program or asks_anew):
        raise InputError("--resume goes on with the search as it was asked. Leave the other options out.")
    if against is not None and ranges:
        raise InputError(
            f"--against searches the commits since {against}, so it is a range too. Give one range. "
            f"To search another with the code of {against}, write --set candidate.ref={against}."
        )


def bisect(
    context: typer.Context,
    spec: SpecPath = None,
    against: Against = None,
    function: Function = None,
    over: Annotated[str | None, _option("KEY=A,B,C", "Values of a stack's key, good first.")] = None,
    dates: Annotated[str | None, _option("GOOD..BAD", "Every day between two. Needs --use.")] = None,
    releases: Annotated[str | None, _option("GOOD..BAD", "The catalog's releases between two.")] = None,
    package: Annotated[str | None, _option("NAME=GOOD..BAD", "A package's versions between two.")] = None,
    commits: Annotated[str | None, _option("GOOD..BAD", "Commits of this repository, or of --repo.")] = None,
    stacks: Annotated[Path | None, _option("FILE", "Named stacks in YAML, good first.")] = None,
    use: Annotated[list[str] | None, _option("KEY=VALUE", "Where {date} or {checkout} goes. Repeatable.")] = None,
    repo: Annotated[Path, _option("DIR", "With --commits. It is only read.")] = Path(),
    build: Annotated[str | None, _option("COMMAND", "With --commits: run in each checkout.")] = None,
    test: Annotated[str | None, _option("COMMAND", "Search for this command's failure instead.")] = None,
    cost: Annotated[str | None, _option("NAME", f"Search for a cost's growth instead: {_COSTS}.")] = None,
    reduce: Annotated[bool, typer.Option(help="Then find which of the neighbours' differences matter.")] = True,
    resume: Annotated[Path | None, _option("DIR", "Go on with an interrupted bisection.")] = None,
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Find the change that made it slower, costlier, or fail.

    To search your own commits since a git ref: paceline bisect --against main -- python train.py
    """
    from paceline.cli.output import show, show_progress
    from paceline.reports.searches import bisect_summary
    from paceline.search import points
    from paceline.search.bisect import bisect, new_bisection
    from paceline.spec.load import load_spec
    from paceline.stacks.checkouts import git_dir
    from paceline.store.searches import SearchFolder

    program = one_line(context, function=function, against=against)
    ways = list(filter(None, (over, dates, releases, package, commits, stacks)))
    _check_options(context.params, ranges=len(ways), has_program=program.is_given)
    if resume:
        state = (folder := SearchFolder(resume.absolute())).bisection()
    else:
        loaded, repository = load_spec(spec, set or (), program), git_dir(repo) if commits else None
        found = [
            *(points.from_arms(loaded.spec) if not ways else ()),
            *(points.from_values(over) if over else ()),
            *(points.from_dates(dates, use or ()) if dates else ()),
            *(points.from_releases(releases) if releases else ()),
            *(points.from_versions(package) if package else ()),
            *(points.from_commits(commits, repo, loaded.spec, use or (), build) if commits else ()),
            *(points.from_stacks(stacks) if stacks else ()),
        ]
        state = new_bisection(loaded, found, test=test, cost=cost, repository=repository, build=build, reduce=reduce)
        if dry_run:
            labels = [point.label for point in state.points]
            plan = f"Dry run: {len(labels)} points, in about {(len(labels) - 2).bit_length() + 2} comparisons."
            if json:
                print(dumps({"points": labels}))
            else:
                show(*labels, plan)
            return
        folder = SearchFolder.create(out, f"bisect-{loaded.spec.workload.name}")
    with show_progress() as progress:
        result = state.result or bisect(state, folder, progress)
    if json:
        print(result.model_dump_json(indent=2))
    else:
        show(bisect_summary(result))
    raise typer.Exit(_EXIT_CODES[result.outcome])
