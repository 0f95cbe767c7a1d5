"""Moves the programs, source, traces and samples that a launch's hooks wrote into the run folder, without secrets."""

import gzip
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.agent.folders import remove_tree
from paceline.agent.masking import Masker, overwrite_secrets
from paceline.agent.profiling.files import PROGRAMS_SUFFIX, SAMPLES_SUFFIX, SOURCES_SUFFIX, ProgramIndex, SourceIndex
from paceline.explain.code import CodeFile
from paceline.launch.live import LiveLaunch
from paceline.launch.profiling.secrets import hide_secrets
from paceline.stacks.sources.inventory import may_hold_credentials
from paceline.store.folder import RunFolder

# So many of the programs that need most memory are kept, and of those with the longest text. The step is among them.
_KEPT_PROGRAMS = 6


def keep_files(launch: LiveLaunch, folder: RunFolder) -> None:
    """Keep what a launch that has ended left. It only explains, so a file that cannot be kept is done without."""
    spec = launch.plan.spec
    slots = [rank.slot for rank in launch.ranks if rank.slot.profile_folder.is_dir()]
    secrets = [*spec.baseline.secrets, *spec.candidate.secrets]
    mask = Masker(secrets)
    for slot in slots:
        made, place = slot.profile_folder, (launch.name, slot.rank, slot.machine.host)
        with suppress(OSError, ValueError):
            if index := _read_largest(made, PROGRAMS_SUFFIX):
                _keep_programs(index, made, folder.program_index(launch.name), mask)
            if slot is slots[0] and (sources := _read_largest(made, SOURCES_SUFFIX)):
                _keep_code(sources, launch, folder.own_code(launch.name), mask)
            if samples := _read_largest(made, SAMPLES_SUFFIX):
                folder.host_samples(*place).write_text(mask(json.dumps(samples)))
            for trace in made.rglob("*.xplane.pb"):
                overwrite_secrets(trace, secrets)
                trace.replace(folder.trace(*place))
        remove_tree(made)


def _read_largest(made: Path, suffix: str) -> Any:
    """Read the file of the process that did most, if several of a rank used JAX."""
    file = max(made.glob(f"*{suffix}"), key=lambda each: each.stat().st_size, default=None)
    return file and json.loads(file.read_bytes())


def _keep_programs(index: ProgramIndex, made: Path, target: Path, mask: Masker) -> None:
    by_memory = sorted(index["programs"], key=lambda program: -program["bytes"])
    by_length = sorted(index["programs"], key=lambda program: -(made / program["file"]).stat().st_size)
    chosen = [*by_memory[:_KEPT_PROGRAMS], *by_length[:_KEPT_PROGRAMS]]
    index["programs"] = [program for program in index["programs"] if program in chosen]
    target.parent.mkdir()
    for number, program in enumerate(index["programs"]):
        text = (made / program["file"]).read_text(encoding="utf-8")
        program["file"] = f"{number}.{re.sub(r'[^A-Za-z0-9_]', '_', program['name'])[:80]}.txt.gz"
        target.with_name(program["file"]).write_bytes(gzip.compress(mask(text).encode(), compresslevel=1))
    target.write_text(mask(json.dumps(index)))


def _keep_code(sources: SourceIndex, launch: LiveLaunch, target: Path, mask: Masker) -> None:
    source, cwd = launch.plan.stack.source, Path(sources["cwd"])
    top = cwd
    if source:
        # A node that shares no files has the private copy under a root of its own.
        top = Path(f"{str(cwd).partition(str(source.private))[0]}{source.private}")
    files = []
    for file in sources["files"]:
        path = cwd / file["path"]
        name = os.path.relpath(path, cwd) if path.is_relative_to(top) or path.is_relative_to(cwd) else str(path)
        text = "" if may_hold_credentials(path) else hide_secrets(file["text"], mask)
        files.append(CodeFile(path=file["path"], name=name, module=file["module"], text=text)._asdict())
    target.write_bytes(gzip.compress(json.dumps(files).encode(), compresslevel=1))
