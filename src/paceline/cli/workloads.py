"""`paceline workloads`."""

import json
from typing import Annotated

import typer

from paceline.cli.options import Json


def workloads(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A workload to show in full, or a part of names to list.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the workloads that a spec can name, or show one's settings."""
    import yaml
    from rich.table import Table

    from paceline.cli.output import show
    from paceline.records.errors import InputError, suggest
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
