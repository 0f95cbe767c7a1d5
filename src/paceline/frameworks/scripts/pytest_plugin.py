"""Paceline's pytest plugin: runs the tests that the controller asks for, and appends what happens to a file.

It lies in its launch's output folder. Under xdist each worker records its own tests.
"""

import hashlib
import json
import posix  # Tests may replace `open` and the functions of `os`.
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest import hookimpl

OUTPUT = Path(__file__).parent
EVENTS = str(OUTPUT / "pytest-events.jsonl")
REQUEST = OUTPUT.parent / "pytest-request.json"
MAX_MESSAGE = 20_000


def record(event: str, **fields: object) -> None:
    line = json.dumps({"event": event, **fields}).encode() + b"\n"
    # On NFS, other nodes see a write once the file is closed.
    file = posix.open(EVENTS, posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT, 0o644)
    try:
        posix.write(file, line)
    finally:
        posix.close(file)


def message_of(report: Any) -> str:
    """Return a report's error, or its reason to skip."""
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message)[:MAX_MESSAGE]
    lines = str(report.longrepr).splitlines()
    return "\n".join([line[1:] for line in lines if line.startswith("E ")] or lines[-3:])[:MAX_MESSAGE]


def known_names(names: list[str], known: list[str]) -> dict[str, str]:
    """Match the names that are new to those that are gone, in order, where a function has as many of each.

    A parameter's id may hold a time, an address or a random number.
    """
    new: dict[str, list[str]] = defaultdict(list)
    gone: dict[str, list[str]] = defaultdict(list)
    for by_function, these, others in ((new, names, set(known)), (gone, known, set(names))):
        for name in these:
            if name not in others:
                by_function[name.partition("[")[0]].append(name)
    pairs = (zip(new[each], gone[each], strict=True) for each in new if len(new[each]) == len(gone[each]))
    return {name: old for function in pairs for name, old in function}


class Recorder:
    def __init__(self, config: Any, request: dict[str, Any]) -> None:
        self.config, self.request = config, request
        self.folders = Path(config.invocation_params.dir), Path(config.rootpath)
        # In the order of collection, which other plugins may shuffle.
        self.name_of_item: dict[Any, str] = {}
        # By node id, which is all that a report has.
        self.names: dict[str, str] = {}
        self.running: dict[str, dict[str, Any]] = {}
        self.session: Any = None

    def name_of(self, node: Any) -> str:
        """Name a node as pytest's id does, without the path of the launch's own working folder."""
        path = Path(getattr(node, "path", None) or node.fspath)
        file = next((path.relative_to(folder) for folder in self.folders if path.is_relative_to(folder)), path)
        _, colons, rest = node.nodeid.partition("::")
        if len(self.folders[0].parts) > 1:
            rest = rest.replace(str(self.folders[0]), ".")
        return f"{file}{colons}{rest}".replace(self.request["private"], "")

    def pytest_collectstart(self, collector: Any) -> None:
        self.names[collector.nodeid] = self.name_of(collector) if collector.parent else "."

    def pytest_itemcollected(self, item: Any) -> None:
        self.name_of_item[item] = self.name_of(item)

    def pytest_collectreport(self, report: Any) -> None:
        # xdist's controller collects nothing, and only hears of what its workers have recorded.
        if not report.passed and report.nodeid in self.names:
            record("uncollected", name=self.names[report.nodeid], outcome=report.outcome, message=message_of(report))

    @hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        selected = set(items)
        names = {item: name for item, name in self.name_of_item.items() if item in selected}
        names |= {item: self.name_of(item) for item in items if item not in names}
        renamed = known_names(list(names.values()), self.request["known"])
        self.name_of_item = {item: renamed.get(name, name) for item, name in names.items()}
        collected = list(dict.fromkeys(self.name_of_item.values()))
        record("collected", names=collected, files=self.hash_files([*collected, *self.request["known"]]))
        if self.request["wanted"] is not None:
            wanted = set(self.request["wanted"])
            items[:] = [item for item in items if self.name_of_item[item] in wanted]

    def pytest_collection_finish(self, session: Any) -> None:
        self.name_of_item = {item: self.name_of_item.get(item) or self.name_of(item) for item in session.items}
        self.names = {item.nodeid: name for item, name in self.name_of_item.items()}
        # Plugins such as --last-failed deselect after all others.
        record("selected", names=list(dict.fromkeys(self.name_of_item.values())))

    def hash_files(self, names: list[str]) -> dict[str, str]:
        hashes: dict[str, str] = {}
        for file in {name.partition("::")[0] for name in names}:
            for folder in self.folders:
                with suppress(OSError):  # It is in the other folder, or was removed.
                    hashes.setdefault(file, hashlib.sha256((folder / file).read_bytes()).hexdigest()[:16])
        return hashes

    @hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> None:
        # Files outside pytest's rootdir may share their node ids.
        if item in self.name_of_item:
            self.names[item.nodeid] = self.name_of_item[item]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid in self.names:
            self.running[nodeid] = {"outcome": "skipped", "message": "it was never called", "seconds": 0.0}
            record("start", name=self.names[nodeid])

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not (case := self.running.get(report.nodeid)):
            return
        if not hasattr(report, "context"):  # A subtest's time is part of its test's.
            case["seconds"] += report.duration
        if case["outcome"] == "failed":
            return
        if report.failed:
            phase = f"In {report.when}: " if report.when in ("setup", "teardown") else ""
            case |= {"outcome": "failed", "message": phase + message_of(report)}
        elif report.skipped:
            case |= {"outcome": "xfailed" if hasattr(report, "wasxfail") else "skipped", "message": message_of(report)}
        elif report.passed and report.when == "call":
            case |= {"outcome": "passed", "message": ""}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if case := self.running.pop(nodeid, None):
            record("end", name=self.names[nodeid], **case)

    @hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> None:
        self.session = session

    def pytest_unconfigure(self) -> None:
        if self.session and not hasattr(self.config, "workerinput"):
            record("finish", status=int(self.session.exitstatus))


@hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    request = json.loads(REQUEST.read_bytes())
    # Every test is needed, to tell which of the failures are new.
    config.option.maxfail = 0
    config.option.continue_on_collection_errors = True
    if request["wanted"] is not None:
        config.option.xmlpath = None  # The user's own report stays that of the whole suite.
    config.pluginmanager.register(Recorder(config, request), "paceline-recorder")
