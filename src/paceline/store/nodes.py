"""Where measurements of nodes are kept: in a folder of their own, or in that of the run which they came before."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.records.errors import InputError
from paceline.records.fleet.speeds import NODES_FORMAT, NodesResult
from paceline.store.files import write_atomically
from paceline.store.folder import DEFAULT_PARENT, RunFolder, read_record
from paceline.store.searches import SearchFolder

_FILE = "nodes.json"


def save_nodes(folder: Path, result: NodesResult) -> Path:
    write_atomically(file := folder / _FILE, result.model_dump_json(indent=1))
    return file


def read_nodes(folder: Path) -> NodesResult | None:
    """Read what `paceline nodes` stored in a folder, or return None if it is another kind of folder."""
    if not (file := folder / _FILE).is_file() or (folder / "run.json").exists():
        return None
    if (result := read_record(NodesResult, file)).format > NODES_FORMAT:
        raise InputError(f"{file} was written by a later Paceline. Upgrade this one.")
    return result


@contextmanager
def nodes_folder(out: Path | None) -> Iterator[SearchFolder]:
    """Claim the folder of `paceline nodes`, whose launches are in a run below it. It is freed if nothing is stored."""
    folder = SearchFolder.create(out, "nodes")
    try:
        yield folder
    finally:
        with suppress(OSError):  # It holds a run, or the user's files.
            (folder.path / "runs").rmdir()
            if folder.path.parent.name == DEFAULT_PARENT.name:
                (folder.path / ".gitignore").unlink(missing_ok=True)
            folder.path.rmdir()


def create_speed_check(run: RunFolder) -> RunFolder:
    """Make a folder for preflight's probes, apart from the run's own launches. Each lease gets a new one."""
    earlier = len(list(run.path.glob("speed-checks/*")))
    folder = RunFolder(run.path / "speed-checks" / f"{earlier + 1:03}")
    folder.launch_folder("").mkdir(parents=True)
    return folder
