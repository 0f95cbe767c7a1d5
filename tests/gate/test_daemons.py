"""Nothing that a rank starts outlives it, and nothing else is touched."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Leaves its session, its parent and its environment behind, and prints its process ID.
DAEMON = (
    "(setsid env -i /bin/sh -c 'echo $$ > {0}; exec /bin/sleep 600' >/dev/null 2>&1 &); until [ -s {0} ]; do :; done"
)
# Ranks under an agent's reaper. It starts one for each argument, and ends the one whose number it reads.
AGENT = """
import sys
from pathlib import Path
from paceline.agent import reaper
from paceline.agent.rank import Rank

folder, ranks = Path("agent").absolute(), []
folder.mkdir()
reaper.start(folder)
for number, script in enumerate(sys.argv[1:]):
    plan = dict.fromkeys(["folders", "cleanup", "secrets", "patterns", "env_names", "libraries"], [])
    plan |= dict(launch="a", rank=number, host="h", argv=["bash", "-c", script], env={}, cwd=".", limits={})
    plan |= dict(log=f"{number}.log", marker=f"{folder}/{number}.json", watch=None, samples_activity=False)
    ranks.append(Rank(plan, 0, lambda exit: print(exit["frozen"], exit["evidence"]["env"].get("JAX_WHO"), flush=True)))
    ranks[-1].start()
for line in sys.stdin:
    ranks[int(line)].inspect_once()
    ranks[int(line)].stop("no step")
"""


def pid_in(file):
    eventually(lambda: file.exists() and file.read_text().endswith("\n"))
    return int(file.read_text())


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(tmp_path):
    def started(*scripts):
        pipe, argv = subprocess.PIPE, [sys.executable, "-c", AGENT, *scripts]
        agents.append(subprocess.Popen(argv, cwd=tmp_path, stdin=pipe, stdout=pipe, text=True, bufsize=1))
        return agents[-1]

    agents = []
    yield started
    for agent in agents:
        agent.kill()
        agent.communicate()


def test_a_daemon_ends_with_its_own_rank_or_with_a_killed_agent(start, tmp_path):
    subprocess.run(["sh", "-c", DAEMON.format("strangers")], cwd=tmp_path, check=True)
    strangers = pid_in(tmp_path / "strangers")
    try:
        waits = "; until [ -e go ]; do sleep 0.02; done"
        agent = start(DAEMON.format("first") + waits, DAEMON.format("second") + "; sleep 600")
        first, second = pid_in(tmp_path / "first"), pid_in(tmp_path / "second")
        (tmp_path / "go").touch()
        agent.stdout.readline()
        assert [state(pid) != "Z" for pid in (first, second)] == [False, True]
        agent.kill()
        eventually(lambda: state(second) == "Z")
        assert state(strangers) != "Z"
    finally:
        os.kill(strangers, signal.SIGKILL)


@pytest.mark.parametrize(("name", "frozen"), [("fuse-shim", "False"), ("worker", "True")])
def test_enroots_stopped_helper_is_not_a_frozen_rank(start, tmp_path, name, frozen):
    helper = f"(exec -a {name} bash <<< 'echo $$ > helper; kill -STOP $$; sleep 600') &"
    agent = start(f"{helper} JAX_WHO=rank exec sleep 600")
    pid = pid_in(tmp_path / "helper")
    eventually(lambda: state(pid) == "T")
    agent.stdin.write("0\n")
    said_frozen, witness = agent.stdout.readline().split()
    assert (said_frozen, state(pid)) == (frozen, "Z")
    if name == "fuse-shim":
        assert witness == "rank"
