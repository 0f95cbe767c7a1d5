"""paceline stack build"""

from enum import StrEnum
from typing import Annotated

import typer

from paceline.cli.options import Json, Set


class ArmName(StrEnum):
    baseline = "baseline"
    candidate = "candidate"


def build(
    source: Annotated[
        str, typer.Argument(metavar="SPEC|RECIPE", help="A YAML spec, or maxtext-rocm, maxtext-cuda or maxtext-cpu.")
    ],
    arm: Annotated[ArmName, typer.Option("--arm", help="Which of the spec's stacks.")] = ArmName.baseline,
    push: Annotated[
        str | None, typer.Option("--push", metavar="REGISTRY/NAME[:TAG]", help="Push it. The default tag is its ID.")
    ] = None,
    assignments: Set = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and build nothing.")] = False,
    json: Json = False,
) -> None:
    """Build an image from a stack: its base, packages, libraries and tuning."""
    from rich.table import Table

    from paceline.cli.output import show, show_progress
    from paceline.frameworks.registry import framework
    from paceline.stacks.images.build import build_stack, load_source

    spec = load_source(source, assignments or ())
    requires = framework(spec.workload.framework).requires
    with show_progress() as (say, _):
        built = build_stack(spec, arm.value, requires=requires, push=push, say=say, dry_run=dry_run)
    if json:
        print(built.model_dump_json(indent=2))
        return
    rows = {
        "image": built.image or "not built",
        "id": built.id,
        "base": built.base,
        "digest": built.base_digest,
        "packages": ", ".join(built.packages),
        "libraries": ", ".join(built.libraries),
        "env": "\n".join(f"{name}={value}" for name, value in built.env.items()),
        "notes": "\n".join(built.notes),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            table.add_row(label, text)
    show(table)
