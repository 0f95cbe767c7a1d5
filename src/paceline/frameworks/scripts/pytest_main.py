"""Paceline: act as `pytest ARGS`, with the plugin that records each test's outcome."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

PLUGIN = "_paceline_pytest"
# pytest's exit code for a usage error.
USAGE_ERROR = 4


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
