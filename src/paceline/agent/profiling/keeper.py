"""Writes out a process's compiled programs, and the user's source that their lines refer to."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..in_process import running_jax
from ..usage import Meter, program_bytes
from ..watch.wrapping import JIT_SITES
from .files import PROGRAMS_SUFFIX, ProgramFile, ProgramIndex, write_json
from .own_code import write_sources

_MOST_PROGRAMS = 500


class ProgramKeeper:
    """Keeps each program once. JAX forgets a program with its function, so it is asked more than once."""

    def __init__(self, folder: Path, meter: Meter) -> None:
        self._folder, self._meter = folder, meter
        self._programs: list[ProgramFile] = []
        self._seen: set[int] = set()

    def keep(self) -> None:
        """Write the programs that are new. Nothing that goes wrong is a reason to end the workload."""
        with suppress(Exception):
            live = running_jax().local_devices()[0].client.live_executables()
            new = [program for program in live if id(program) not in self._seen]
            self._seen = set(map(id, live))
            if not new:
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            for program in sorted(new, key=_bytes, reverse=True)[: _MOST_PROGRAMS - len(self._programs)]:
                with suppress(Exception):
                    self._write(program)
            write_json(self._folder, PROGRAMS_SUFFIX, ProgramIndex(programs=self._programs, jit_sites=JIT_SITES))
            write_sources(self._folder)

    def _write(self, program: Any) -> None:
        module, file = program.hlo_modules()[0], f"{os.getpid()}.{len(self._programs)}.txt"
        (self._folder / file).write_text(module.to_string(), encoding="utf-8")
        cached = self._meter.last_came_from_cache
        self._programs.append(ProgramFile(name=module.name, file=file, bytes=_bytes(program), from_cache=cached))


def _bytes(program: Any) -> int:
    with suppress(Exception):
        return program_bytes(program)
    return 0
