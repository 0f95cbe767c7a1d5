"""`paceline stack`: the catalog, what a stack holds, and tuning profiles."""

import json
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Json
from paceline.cli.stack_build import build

if TYPE_CHECKING:
    from rich.console import RenderableType

    from paceline.records.stack import Contents
    from paceline.stacks.tuning import TuningProfile

stack = typer.Typer(help="List, inspect and build stacks, and print tuned settings.", no_args_is_help=True)

Runtime = Enum("Runtime", {name: name for name in ("auto", "docker", "podman", "apptainer", "enroot")})  # type: ignore[misc]
_STACK = "A catalog name, an image, or a Python interpreter or environment."
_TITLES = {
    "components": "Components",
    "libraries": "Collective libraries",
    "sources": "Built from",
    "env": "Environment",
    "xla_flags": "XLA flags",
    "packages": "Python packages",
}

RuntimeOption = Annotated[Runtime, typer.Option("--runtime", help="The container runtime for images.")]
Pull = Annotated[bool, typer.Option("--pull", help="Fetch a catalog image that is not here, and check it.")]


class Format(Enum):
    shell = "shell"
    env_file = "env-file"


@stack.command("list")
def list_stacks(as_json: Json = False) -> None:
    """List the catalog's images and the tuning profiles."""
    from paceline.cli import output
    from paceline.stacks.catalog import catalog
    from paceline.stacks.tuning import builtin_profiles

    releases, profiles = catalog(), builtin_profiles().values()
    if as_json:
        stacks = [{"name": name, **release.model_dump(mode="json")} for name, release in releases.items()]
        tunings = [profile.model_dump(include={"name", "description", "gpus"}) for profile in profiles]
        print(json.dumps({"stacks": stacks, "profiles": tunings}, indent=2))
        return
    fixed, nightly = [], []
    for name, release in releases.items():
        versions = [f"{key} {release.components[key]}" for key in ("rocm", "cuda", "jax") if key in release.components]
        holds = release.description or ", ".join(versions)
        if release.nightlies:
            nightly.append((name, release.image, holds))
        else:
            fixed.append((name, release.image, holds, (release.digest or "").removeprefix("sha256:")[:12]))
    output.show(
        *_table("Releases, with the digest that a name is pinned to", fixed),
        *_table("Nightlies: append -YYYY-MM-DD to a name for a fixed one", nightly),
        *_table("Tuning profiles", [(each.name, each.description, " ".join(each.gpus)) for each in profiles]),
        "Use a name as 'image:' or 'tuning:' in a spec. 'paceline stack show NAME' says more.",
    )


@stack.command()
def show(
    target: Annotated[
        str, typer.Argument(metavar="STACK", help=f"{_STACK} Or a tuning profile.", show_default="this Python")
    ] = sys.executable,
    pull: Pull = False,
    runtime: RuntimeOption = Runtime["auto"],
    as_json: Json = False,
) -> None:
    """Show what a stack holds, and where that disagrees with the catalog."""
    from paceline.cli import output
    from paceline.stacks.catalog import find_release
    from paceline.stacks.tuning import builtin_profiles, load_profile

    is_profile = target.lower() in builtin_profiles() or target.endswith((".yaml", ".yml"))
    if is_profile and (profile := load_profile(target, folder=Path.cwd())):
        if as_json:
            print(profile.model_dump_json(indent=2))
        else:
            _show_profile(profile)
        return
    [contents] = _describe([target], runtime, pull)
    if as_json:
        print(contents.model_dump_json(indent=2))
        return
    parts = _heading(contents)
    for section, title in _TITLES.items():
        if section != "packages":
            parts += _table(title, getattr(contents, section).items())
    if release := find_release(target):
        parts += _table("Base images, by first nightly", [(str(day), base) for day, base in release.nightlies.items()])
    if contents.packages:
        parts.append(f"Python packages: {len(contents.packages)}. --json lists them.")
    output.show(*parts, *contents.notes)


@stack.command()
def diff(
    left: Annotated[str, typer.Argument(metavar="LEFT", help=_STACK)],
    right: Annotated[str, typer.Argument(metavar="RIGHT", help="Another.")],
    pull: Pull = False,
    runtime: RuntimeOption = Runtime["auto"],
    as_json: Json = False,
) -> None:
    """Show what differs between two stacks."""
    from paceline.cli import output
    from paceline.stacks.inspection import differences

    first, second = _describe([left, right], runtime, pull)
    found = list(differences(first, second))
    if as_json:
        sides = {"left": first.model_dump(), "right": second.model_dump()}
        print(json.dumps({"differences": [each.model_dump() for each in found], **sides}, indent=2))
        return
    parts = [*_heading(first), *_heading(second)]
    for section, title in _TITLES.items():
        rows = [(each.name, _value(each.left), "->", _value(each.right)) for each in found if each.section == section]
        parts += _table(title, rows)
    if not found:
        parts.append("No differences were found.")
    if not (first.inspected and second.inspected):
        parts.append("Only what the catalog records was compared. Add --pull to look inside its images.")
    output.show(*parts, *(note for side in (first, second) if side.inspected for note in side.notes))


@stack.command()
def env(
    profile: Annotated[
        str, typer.Argument(metavar="PROFILE", help="A profile's name or file; auto is this machine's.")
    ] = "auto",
    target: Annotated[
        str, typer.Option("--for", metavar="STACK", help="Whose jaxlib checks the flags.", show_default="this Python")
    ] = sys.executable,
    form: Annotated[Format, typer.Option("--format", help="For eval, or for docker --env-file.")] = Format.shell,
    runtime: RuntimeOption = Runtime["auto"],
    as_json: Json = False,
) -> None:
    """Print a tuning profile, as in: eval "$(paceline stack env)" """
    from paceline.agent.node import find_gpus
    from paceline.cli import output
    from paceline.records.evidence import Gpu
    from paceline.stacks.exports import export_lines
    from paceline.stacks.inspection import open_stack
    from paceline.stacks.settings import resolve_profile_settings

    with output.show_progress() as (say, _):
        prepared = open_stack(target, runtime=runtime.value, say=say)
        if form is Format.env_file and not prepared.image:
            # The file is for a container, which this shell's variables do not reach.
            prepared = prepared.model_copy(update={"inherited": {}})
        gpus = [Gpu.model_validate(gpu) for gpu in find_gpus()] if profile.lower() == "auto" else []
        prepared = resolve_profile_settings(profile, prepared, gpus, folder=Path.cwd())
        for note in prepared.notes:
            say(note)
        for setting in prepared.settings:
            if setting.source == "shell" and setting.reason:
                say(f"Kept your shell's {setting.name}. {setting.reason}")
    if as_json:
        print(prepared.model_dump_json(include={"settings", "notes"}, indent=2))
        return
    print("".join(f"{line}\n" for line in export_lines(prepared, env_file=form is Format.env_file)), end="")


stack.command()(build)


def _describe(targets: Sequence[str], runtime: Runtime, pull: bool) -> "list[Contents]":
    from paceline.cli import output
    from paceline.stacks.inspection import describe_stack

    with output.show_progress() as (say, state):
        state(f"Looking into {' and '.join(targets)}")
        return [describe_stack(target, runtime=runtime.value, pull=pull, say=say) for target in targets]


def _show_profile(profile: "TuningProfile") -> None:
    from paceline.cli import output

    entries = [*profile.env.values(), *profile.xla_flags.values()]
    sources = list(dict.fromkeys(entry.source for entry in entries if entry.source))
    lines = [f"{profile.name}: {profile.description}".rstrip(": "), ""]
    for dashes, section in (("", profile.env), ("--", profile.xla_flags)):
        for name, entry in section.items():
            lines.append(f"{dashes}{name}" + (" is unset" if entry.value is None else f"={entry.value}"))
            cited = f" [{sources.index(entry.source) + 1}]" if entry.source else ""
            if entry.reason or cited:
                lines.append(f"    {entry.reason or ''}{cited}")
    output.show(*lines, "", *(f"[{number}] {source}" for number, source in enumerate(sources, 1)))


def _heading(contents: "Contents") -> "list[RenderableType]":
    rows = [("image", contents.image), ("digest", contents.digest)]
    known = [(key, value) for key, value in rows if value and value != contents.name]
    return [
        *(_table(contents.name, known) or [contents.name, ""]),
        *_table("Disagrees with the catalog", [(each,) for each in contents.disagreements], style="bold red"),
    ]


def _value(value: str | None) -> str:
    return "(none)" if value is None else value or '""'


def _table(title: str, rows: Iterable[Sequence[str]], *, style: str = "bold") -> "list[RenderableType]":
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for column in table.columns:
        column.overflow = "fold"
    return [Text(title, style), Padding.indent(table, 2), ""] if table.rows else []
