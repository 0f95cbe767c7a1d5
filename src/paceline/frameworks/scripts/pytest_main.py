"""Paceline: act as `pytest ARGS`, with the plugin that records each test's outcome."""

import os
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

PLUGIN = "_paceline_pytest"
# pytest's exit code for a usage error.
USAGE_ERROR = 4
# The files that pytest takes its settings from, and what each must have in it for that.
SETTINGS = {
    **dict.fromkeys(("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"), ""),
    "pyproject.toml": r"\btool\.pytest\b",
    "tox.ini": r"\[pytest\]",
    "setup.cfg": r"\[tool:pytest\]",
}


def end_search_for_settings(top: Path) -> None:
    """Give a private copy empty settings if it has none, and pytest would go on to find some above its `top`.

    A run folder is usually inside the user's tree, whose settings and conftest.py are the candidate's.
    """
    here = Path.cwd()
    inside = [folder for folder in (here, *here.parents) if folder.is_relative_to(top)]
    files = ((folder / name, mark) for folder in inside for name, mark in SETTINGS.items())
    if any(file.is_file() and re.search(mark, file.read_text(errors="replace")) for file, mark in files):
        return
    if inside and any((folder / name).is_file() for folder in top.parents for name in (*SETTINGS, "setup.py")):
        # Where pytest has its rootdir without settings.
        marked = (folder for name in ("pyproject.toml", "setup.py") for folder in inside if (folder / name).is_file())
        (next(marked, here) / "pytest.ini").write_text("[pytest]\n")


def main() -> None:
    plugin_source, output, compile_cache, started_as, *args = sys.argv[1:]
    # `python -m pytest` has the working folder on its path, and `pytest` does not.
    if sys.path[0] == "":
        sys.path[:1] = [str(Path.cwd())] if started_as == "module" else []
    if not find_spec("pytest"):
        sys.stderr.write(f"ERROR: {sys.executable}: No module named pytest\n")
        sys.exit(USAGE_ERROR)
    # A rerun must compile as the first run did, and JAX's own tests expect no cache.
    if os.environ.get("JAX_COMPILATION_CACHE_DIR") == compile_cache:
        del os.environ["JAX_COMPILATION_CACHE_DIR"]
        if os.environ.get("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS") == "0":
            del os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]
    if source_map := os.environ.get("PACELINE_SOURCE_MAP"):
        end_search_for_settings(Path(source_map).with_suffix(""))
    # A file on the path, so that xdist's workers load it too.
    Path(output, f"{PLUGIN}.py").write_text(plugin_source, encoding="utf-8")
    sys.path.append(output)
    sys.argv = ["pytest", "-p", PLUGIN, *args]
    try:
        runpy.run_module("pytest", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        # Tests that fail are a result, not a launch that failed.
        if end.code != 1:
            raise


if __name__ == "__main__":
    main()
