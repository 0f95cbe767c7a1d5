"""Asks a stack's own jaxlib about XLA flags. One that it does not know aborts every rank."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from paceline.records.stack import PreparedStack
from paceline.spec.xla_flags import write_flags
from paceline.stacks.cache import cache_folder, key_of, make_once
from paceline.stacks.datafiles import DATA, read_data
from paceline.stacks.interpreters import failure_reason, run_python

_IDENTIFY = """
import importlib.util, os, runpy
file = os.path.join(importlib.util.find_spec("jaxlib").submodule_search_locations[0], "version.py")
print("jaxlib", runpy.run_path(file)["__version__"], file, os.stat(file).st_mtime_ns)
"""
# Making compile options parses XLA_FLAGS and opens no device. Older releases abort, so no core is wanted.
_PARSE = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from jaxlib import xla_client
xla_client.CompileOptions().executable_build_options.debug_options
"""
# XLA's usage text is cut off after some 90 flags, so names come from the library itself.
_NAMES = """
import glob, jaxlib, mmap, os, re
library = max(glob.glob(os.path.join(jaxlib.__path__[0], "*.so")), key=os.path.getsize)
with open(library, "rb") as file:
    names = re.findall(rb"xla_[a-z0-9_]{4,90}", mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
print(b" ".join(set(names)).decode())
"""
_QUIET = {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "0", "PYTHONDONTWRITEBYTECODE": "1"}
_UNKNOWN = re.compile(r"Unknown flags? in XLA_FLAGS:(.*)")
_FROM_PARSER = re.compile(r"(?:parse_flags_from_env|debug_options_(?:flags|parsers))\.(?:cc|h)")


@dataclass(frozen=True)
class Jaxlib:
    """The jaxlib of a stack. Its answers are cached under `identity`."""

    stack: PreparedStack
    version: str
    identity: str

    def refused(self, flags: Mapping[str, str]) -> dict[str, str]:
        """For each flag that would abort this jaxlib, a sentence that says why."""
        parse_error = self._parse_error(flags)
        if not parse_error:
            return {}
        # Unknown names are reported only once all values have been accepted.
        if unknown := _UNKNOWN.search(parse_error):
            words = {word.partition("=")[0] for word in unknown[1].split()}
            return {name: f"jaxlib {self.version} has no flag {name}." for name in flags if f"--{name}" in words}
        items = list(flags.items())
        if len(items) > 1:
            return self.refused(dict(items[: len(items) // 2])) | self.refused(dict(items[len(items) // 2 :]))
        return {name: f"jaxlib {self.version} does not accept '{value}' for {name}." for name, value in items}

    def advice(self, name: str, value: str) -> str:
        """What to write in place of a refused flag."""
        if self._knows(name, value):
            kinds = {"true": "true or false", "1": "a number"}
            kind = next((kind for probe, kind in kinds.items() if not self._parse_error({name: probe})), None)
            return f"It takes {kind}." if kind else "XLA's xla.proto lists the values that it takes."
        if retired := read_data(DATA / "xla_flags.yaml", example="").data.get(name):
            return str(retired)
        names = run_python(self.stack, _NAMES, env=_QUIET).stdout.split()
        # The library also holds names of things that are not flags.
        near = (other for other in get_close_matches(name.lower(), names, 3, 0.75) if self._knows(other, value))
        nearest = next(near, None)
        return f"Did you mean '{nearest}'?" if nearest else "Remove it, or use a jaxlib that has it."

    def _knows(self, name: str, value: str) -> bool:
        return not _UNKNOWN.search(self._parse_error({name: value}))

    def _parse_error(self, flags: Mapping[str, str]) -> str:
        """What XLA's parser says against these flags, or nothing if it accepts them."""
        text = write_flags(flags)
        file = cache_folder("flags") / key_of(self.identity, text)
        return make_once(file, lambda new: new.write_text(self._run_parser(text))).read_text()

    def _run_parser(self, xla_flags: str) -> str:
        done = run_python(self.stack, _PARSE, env=_QUIET | {"XLA_FLAGS": xla_flags})
        if done.returncode == 0:
            return ""
        if lines := [line for line in done.stderr.splitlines() if _FROM_PARSER.search(line)]:
            return "\n".join(lines)
        raise JaxlibLoadError(failure_reason(done))


class JaxlibLoadError(Exception):
    """A jaxlib does not load on this machine, as may happen on a login node."""


def find_jaxlib(stack: PreparedStack) -> Jaxlib | None:
    """Identify a stack's jaxlib. None if it has none, or if the stack is only planned."""
    if not (stack.on_nodes or (stack.image.present if stack.image else Path(stack.python).is_file())):
        return None
    found = re.search(r"^jaxlib (\S+) .*", run_python(stack, _IDENTIFY, env=_QUIET).stdout, re.M)
    place = stack.installed or (stack.image.id if stack.image else None)
    return Jaxlib(stack, found[1], f"{place} {found[0]}") if found else None
