"""Where a launch's private files are, and the variables and mounts that lead its processes there."""

from collections.abc import Mapping
from pathlib import Path

from paceline.agent.sources import SOURCE_MAP, place_in
from paceline.records.stack import Source
from paceline.spec.model import Spec
from paceline.spec.workload import Workload
from paceline.stacks.sources.git import REPOSITORY_VARIABLES
from paceline.stacks.sources.paths import SEARCH_PATHS, private_search_path, scripts_of


def working_folder(source: Source, folder: Path) -> Path:
    """Return the place of the spec's folder in an arm's copy."""
    return Path(f"{source.private}{folder.resolve()}")


def source_map_file(source: Source) -> Path:
    return Path(f"{source.private}.json")


def overlay_scratch(source: Source) -> Path:
    return Path(f"{source.private}.large")


def private_variables(source: Source, folder: Path, env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the variables to lay over `env`, so that neither a search path, git nor uv leads to the user's tree."""
    variables: dict[str, str | None] = dict.fromkeys(name for name in (*REPOSITORY_VARIABLES, "OLDPWD") if name in env)
    for name in (*SEARCH_PATHS, *source.path_variables):
        if (value := env.get(name)) and (private := private_search_path(value, source, folder)) != value:
            variables[name] = private
    variables |= {
        SOURCE_MAP: str(source_map_file(source)),
        "PWD": str(working_folder(source, folder)),
        "GIT_CEILING_DIRECTORIES": str(source.private),
    }
    # `uv run` would install the copy into the user's environment, or make a new one at each launch.
    environments = (parent / ".venv" for parent in (folder.resolve(), *folder.resolve().parents))
    if own := next((each for each in environments if each.resolve() in source.environments), None):
        variables["UV_PROJECT_ENVIRONMENT"] = env.get("UV_PROJECT_ENVIRONMENT") or str(own)
    if own or env.get("UV_PROJECT_ENVIRONMENT"):
        variables["UV_NO_SYNC"] = "1"
    return variables


def private_mounts(source: Source, spec: Spec, workload: Workload) -> list[str]:
    """List what a container needs: its copy, scripts elsewhere, and the spec's folder and git's objects if shared."""
    assert source.private
    folder = spec.folder
    scripts = [script for script in scripts_of(workload, folder) if not place_in(str(script), str(source.root))]
    mounts = [str(source.private.parent), *(f"{script}:ro" for script in scripts)]
    if not spec.cluster.shares_files:
        return mounts
    return [str(folder), *mounts, *([f"{source.git_folder / 'objects'}:ro"] if source.git_folder else [])]
