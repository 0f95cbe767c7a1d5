"""Finds Python interpreters that are already installed, and runs code in a stack's own."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.containers import capture
from paceline.records.stack import PreparedStack
from paceline.stacks.errors import StackError

# What the agent's hook and the built-in trainer need.
OLDEST = (3, 10)

_DESCRIBE = "import sys; print('\\n%d.%d.%d %s' % (sys.version_info[:3] + (sys.executable,)))"


class Interpreter(NamedTuple):
    path: str
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"Python {'.'.join(map(str, self.version))} ({self.path})"


def this_python() -> Interpreter:
    return Interpreter(sys.executable, tuple(sys.version_info[:3]))


def find_python(given: str, *, folder: Path) -> Interpreter:
    """Find an interpreter from its path, its environment's folder, or its name on PATH."""
    path = folder / given
    # An environment is often called `env`, and so is a program.
    on_path = None if "/" in given or (path / "bin").is_dir() else shutil.which(given)
    if on_path:
        path = Path(on_path).absolute()
    elif path.is_dir():
        path = next((file for name in ("python", "python3") if (file := path / "bin" / name).exists()), path)
    try:
        found = _describe(path, folder if on_path and folder.is_dir() else None)
    except (OSError, subprocess.SubprocessError) as error:
        problem = _problem(path, error) if "/" in given or path.exists() else "is not on PATH"
    else:
        if found.version >= OLDEST:
            # A name may be a version manager's shim, whose answer depends on the working directory.
            return found if on_path else found._replace(path=str(path))
        problem = f"is Python {'.'.join(map(str, found.version))}, and workloads need 3.10 or newer"
    installed = ", ".join(python.path for python in installed_pythons())
    remedy = f"Give the path of an interpreter or of a virtual environment. Installed here: {installed}."
    raise StackError(f"{given} {problem}. {remedy}", key="python")


def has_python(given: str, *, folder: Path) -> bool:
    """Tell whether this machine has anything by the name that a spec gives under `python`."""
    return os.path.exists(folder / given) or ("/" not in given and bool(shutil.which(given)))  # noqa: PTH110


def python_on_path(folder: Path) -> Interpreter:
    """Find the Python that the user's shell starts in `folder`: `python`, else `python3`, else Paceline's own."""
    for path in filter(None, map(shutil.which, ("python", "python3"))):
        with suppress(OSError, subprocess.SubprocessError):
            found = _describe(Path(path).absolute(), folder)
            if found.version >= OLDEST:
                return found
            if found.version >= (3,):
                remedy = "Activate a newer environment, or name its interpreter under 'python'."
                raise StackError(
                    f"the one on PATH is {found}, and workloads need 3.10 or newer. {remedy}", key="python"
                )
    return this_python()


def _problem(path: Path, error: Exception) -> str:
    if path.is_dir():
        return "is a folder without bin/python"
    if isinstance(error, OSError):
        return f"cannot be run: {error.strerror}"
    output = (getattr(error, "stderr", None) or "").strip().splitlines()
    return "does not run as Python" + (f" ({output[0]})" if output else "")


def _describe(path: Path, folder: Path | None = None) -> Interpreter:
    done = run_captured([path, "-S", "-c", _DESCRIBE], stdin=subprocess.DEVNULL, timeout=60, cwd=folder)
    if done.returncode or not (answer := re.search(r"^(\d+)\.(\d+)\.(\d+) (.+)$", done.stdout, re.M)):
        raise subprocess.CalledProcessError(done.returncode, done.args, stderr=done.stderr)
    return Interpreter(answer[4], tuple(map(int, answer.groups()[:3])))


def installed_pythons() -> Iterator[Interpreter]:
    """Yield this Python, then one of each newer version, oldest first, then the older ones that would do."""
    yield this_python()
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or Path.home() / ".local/share/uv/python")
    folders = [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin")), *sorted(uv.glob("*/bin"))]
    own = sys.version_info.minor
    for minor in (*range(own + 1, own + 10), *range(own - 1, OLDEST[1] - 1, -1)):
        for path in filter(os.path.isfile, (folder / f"python3.{minor}" for folder in folders)):
            try:
                found = _describe(path)
            except (OSError, subprocess.SubprocessError):
                # pyenv has a shim for every version, and only the selected ones run.
                continue
            yield found
            break


def host_stack(python: str) -> PreparedStack:
    """Make a stack of an interpreter, with what `activate` would set, so that a command finds its scripts."""
    scripts = Path(python).parent
    activation = {"PATH": os.pathsep.join([str(scripts), *os.get_exec_path()])}
    if (scripts.parent / "pyvenv.cfg").exists():
        activation["VIRTUAL_ENV"] = str(scripts.parent)
    return PreparedStack(python=python, inherited=dict(os.environ), activation=activation)


def run_python(stack: PreparedStack, code: str, *, env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Run code with the stack's Python, in its image if it has one. On nodes that are not leased, that fails."""
    argv, variables = [stack.python, "-c", code], stack.activation | dict(env)
    if stack.run_on_node:
        return stack.run_on_node(argv, env=variables)
    if stack.on_nodes:
        return subprocess.CompletedProcess(argv, 127, "", f"{stack.python} is only on the nodes")
    if stack.image:
        return capture(stack.image, argv, env=variables)
    # From /, as `-c` puts the working directory on the import path.
    inherited = dict(os.environ) if stack.remote else stack.inherited
    return run_captured(argv, env=inherited | variables, cwd="/", stdin=subprocess.DEVNULL)


def run_captured(argv: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)


def failure_reason(done: subprocess.CompletedProcess[str]) -> str:
    """Say why a Python process failed: the last line of a traceback names its error."""
    return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
