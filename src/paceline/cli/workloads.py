"""`paceline workloads`."""

import io
import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Json
from paceline.records.errors import InputError, suggest


def workloads(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A workload to show in full, or a part of names to list.")
    ] = None,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="After 'import': a models.json.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Where 'import' writes. Default: paceline-specs/.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the workloads that a spec can name, or show one's settings.

    'paceline workloads import models.json' writes a spec for each of madengine's models, and a suite for each tag.
    """
    if name == "import" and file:
        _import(file, out or Path("paceline-specs"), as_json=as_json)
    elif name == "import" or file or out:
        raise InputError("Give one workload's name, or import a file: paceline workloads import models.json --out DIR")
    else:
        _show_catalog(name, as_json=as_json)


def _import(file: Path, out: Path, *, as_json: bool) -> None:
    from paceline.cli.output import show
    from paceline.records.counts import count
    from paceline.spec.madengine.importer import JUDGED, import_models

    done = import_models(file, out)
    if as_json:
        print(json.dumps(done.model_dump(mode="json"), indent=2))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The files are written by now, so a name that the locale cannot print must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    lines = []
    for model in done.models:
        lines += [f"{model.spec.name}: {model.name}", *(f"  - {note.field}: {note.text}" for note in model.notes)]
    for suite in done.suites:
        lines.append(f"{suite.spec.name}: {count(len(suite.models), 'model')} with the tag {suite.tag}")
        lines += [f"  - {note.field}: {note.text}" for note in suite.notes]
    lines += [f"Skipped {each.name}: {each.reason}" for each in done.skipped]
    skipped = f", and skipped {len(done.skipped):,}" if done.skipped else ""
    show(
        "\n".join(lines),
        f"\nWrote {count(len(done.models), 'model')} and {count(len(done.suites), 'suite')} to {out}{skipped}. "
        "What is not carried over is listed under each, and in its spec.",
        JUDGED,
        f"To try one: paceline run {shlex.quote(str(done.models[0].spec))}",
    )


def _show_catalog(name: str | None, *, as_json: bool) -> None:
    import yaml
    from rich.table import Table

    from paceline.cli.output import show
    from paceline.spec.catalog import workload_catalog
    from paceline.spec.load import load_spec

    catalog, wanted = workload_catalog(), (name or "").lower()
    names = [wanted] if wanted in catalog else [each for each in catalog if wanted in each]
    if not names:
        raise InputError(f"No workload has '{name}' in its name. {suggest(wanted, catalog)}")
    found = [load_spec({"workload": each}).spec.workload for each in names]
    if as_json:
        entries = [workload.model_dump(mode="json") for workload in found]
        print(json.dumps(entries[0] if wanted in catalog else entries, indent=2))
    elif wanted in catalog:
        settings = found[0].model_dump(mode="json", exclude_defaults=True)
        print(yaml.safe_dump({"workload": settings}, sort_keys=False, width=110), end="")
    else:
        table = Table(box=None, pad_edge=False)
        for heading in ("Workload", "Framework", "Nodes", "Description"):
            table.add_column(heading, no_wrap=heading != "Description")
        for workload in found:
            table.add_row(workload.name, workload.framework, str(workload.nodes), workload.description)
        show(table, "", "'paceline workloads NAME' shows one's settings and their source.")
