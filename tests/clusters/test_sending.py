"""Agents that are sent over their own input, and the files that follow them. The nodes are local processes."""

import json
import math
import os
import shutil
import subprocess
import sys
import venv
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from libraries import SITE, write

from paceline.clusters.base import Lease
from paceline.clusters.pipes import piped_agents, receiving_arguments
from paceline.frameworks.base import Placement
from paceline.launch.nodes import BadNodes, start_nodes
from paceline.launch.sending.environments import EnvironmentSender, editable_search_path
from paceline.launch.sending.launches import LaunchFiles
from paceline.launch.sending.listing import list_paths, list_tree
from paceline.launch.sending.project import list_project, send_project
from paceline.launch.sending.shell import AgentShell
from paceline.records.errors import InputError, PacelineError
from paceline.records.progress import QUIET
from paceline.records.search import Bisection, Point
from paceline.records.stack import PreparedStack
from paceline.search.oracle import Oracle
from paceline.spec.load import load_given, load_spec
from paceline.store.searches import SearchFolder


class TalkativeHosts:
    """Each prints at login, as many do."""

    remote = True

    def agents(self, lease, agent, image):
        login = ["sh", "-c", 'printf \'Welcome\\n{"a": 1}\\nno newline\'; exec "$@"', "sh", sys.executable]
        return piped_agents([[*login, *receiving_arguments(*each)] for each in enumerate(lease.hosts)], send=agent)


@pytest.fixture
def connect(tmp_path):
    def connect(said=None, scratch=tmp_path / "scratch"):
        (work := tmp_path / "work").mkdir(exist_ok=True)
        lease = Lease(("a", "b"), "127.0.0.1", math.inf, scratch=str(scratch))
        say = print if said is None else said.append
        return start_nodes(TalkativeHosts(), lease, work, spec=load_spec(None).spec, say=say)

    return connect


def on_all(nodes, script, *words):
    done = AgentShell(nodes, nodes.sender, None).run_on_all(["sh", "-c", script, "sh", *map(str, words)])
    assert [each.returncode for each in done.values()] == [0, 0], done
    return [each.stdout for each in done.values()]


def test_a_tree_arrives_whole_and_paths_lead_there_and_back(connect, tmp_path):
    (top := tmp_path / "my prójekt/empty").mkdir(parents=True)
    top = top.parent
    (top / os.fsdecode(b"odd \xff\n name")).write_text("odd")
    (top / "run").write_text("#!/bin/sh\necho ran")
    (top / "run").chmod(0o750)
    (top / "link").symlink_to("run")
    with connect() as nodes:
        nodes.sender.place(list_project(top), "plain")
        script = 'cd "$1" && test "$PWD" = "$PACELINE_NODE_ROOT$(cat "$2")" && ./link && cat odd* && ls -d "$1"/empty'
        (tmp_path / "name").write_text(str(top))
        assert on_all(nodes, script, top, tmp_path / "name") == [f"ran\nodd{top}/empty"] * 2
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == [f"paceline-files-{os.getuid()}"]


def test_a_file_is_sent_once_unless_it_changes_here_or_was_written_to_there(connect, tmp_path):
    (data := tmp_path / "data").write_bytes(bytes(11 * 10**6))

    def sends(then="true"):
        with connect(said := []) as nodes:
            nodes.sender.send_tree(data, kind="plain")
            assert on_all(nodes, 'head -c 1 "$1" | od -An -tu1', data) == [str(data.read_bytes()[0])] * 2
            on_all(nodes, then, data)
        return bool(said)

    assert (sends(), sends()) == (True, False)
    data.touch()
    assert not sends('printf x | dd of="$1" conv=notrunc')
    assert sends()
    before = data.stat()
    data.write_bytes(b"\1" * before.st_size)
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sends()


def test_a_stored_file_that_a_crash_cut_short_is_sent_again(connect, tmp_path):
    data = write(tmp_path / "data", "whole")
    for _ in range(2):
        with connect() as nodes:
            nodes.sender.send_tree(data)
            assert on_all(nodes, 'cat "$1"', data) == ["whole"] * 2
        [stored] = tmp_path.glob(f"scratch/*/{list_tree(data).files[0].name}-*")
        stored.write_text("")
        shutil.copystat(data, stored)


def test_nothing_is_sent_to_a_disk_that_it_would_fill(connect, tmp_path):
    listing = list_tree(write(tmp_path / "data", "x"))
    rows = [["", "file", "0", 10**17, 0, 0o600]]
    with connect() as nodes, pytest.raises(BadNodes, match=r"a, b cannot make its copy of .* MB free"):
        nodes.sender.place(replace(listing, packed=zlib.compress(json.dumps(rows).encode())), "plain")


def test_the_agents_own_folder_is_not_taken_for_part_of_a_project_above_it(connect):
    with connect() as nodes:
        above = nodes.folders[0].parent
        nodes.sender.place(list_paths(above, [str(above)]), "plain")
        AgentShell(nodes, nodes.sender, None).run(["touch", str(nodes.folders[0] / "new")])
        assert (nodes.folders[0] / "new").exists()


def test_what_variables_links_and_a_bisection_lead_to_is_sent(connect, tmp_path):
    checkout = tmp_path / "repo/conf/paceline-runs/a b/checkouts/0123456789ab"
    write(checkout / ".git/paceline-built", "")
    files = [tmp_path / name for name in ("repo/module.py", "build/libslow.so", "common/linked.py")]
    for file in (*files, checkout / "built"):
        write(file, "")
    (tmp_path / "repo/conf/common").symlink_to("../../common")
    env = {"PYTHONPATH": "..", "LD_PRELOAD": "../../build/libslow.so", "FLAGS": f"-L{checkout}/lib"}
    spec = load_given({"workload": {"command": ["true"]}, "baseline": {"env": env}}, tmp_path / "repo/conf").spec
    with connect() as nodes:
        send_project(nodes, spec, {"baseline": PreparedStack(python="python")})
        script = 'for path; do case $(realpath -e "$path") in "$PACELINE_NODE_ROOT"/*) ;; *) exit 1;; esac; done'
        on_all(nodes, script, *files, checkout / "built", tmp_path / "repo/conf/common/linked.py")


@pytest.mark.parametrize(("cluster", "mounts"), [({"kind": "ssh", "hosts": ["a"]}, 1), ({"kind": "kubernetes"}, 0)])
def test_a_commits_checkout_is_mounted_in_a_container_but_not_in_a_pod(tmp_path, cluster, mounts):
    spec = {"workload": {"command": ["true"]}, "baseline": {"image": "localhost/any"}, "cluster": cluster}
    oracle = Oracle(Bisection(spec=spec, folder=tmp_path, points=()), SearchFolder(tmp_path), QUIET)
    assert len(oracle.stack_at(Point(label="a", commit="a" * 40)).stack.mounts) == mounts


def test_an_editable_packages_own_folder_is_never_put_on_the_path(tmp_path):
    write(tmp_path / SITE / "__editable___a_finder.py", "MAPPING = {'a': '/project/a', 'b': '/project/renamed'}")
    write(tmp_path / SITE / "c.pth", "import c\n/other/src\n")
    assert editable_search_path(tmp_path) == [Path("/other/src"), Path("/project")]


def test_a_private_tree_is_put_back_and_never_spoils_the_store(connect, tmp_path):
    (top := tmp_path / "work/copy").mkdir(parents=True)
    (top / "large").write_bytes(b"a" * (2 << 20))
    with connect() as nodes:
        for _ in range(2):
            nodes.sender.place(list_tree(top), "private")
            assert on_all(nodes, 'cd "$1"; ls; tail -c 1 large; printf b >>large; touch new', top) == ["large\na"] * 2


def test_a_file_may_grow_while_it_is_sent_but_not_change(connect, tmp_path):
    (data := tmp_path / "data").write_text("long at first")
    listing = list_tree(data)
    data.write_text("short")
    with connect() as nodes:
        with pytest.raises(PacelineError, match="data changed while it was sent"):
            nodes.sender.place(listing, "plain")
        data.write_text("long at first, and longer now")
        nodes.sender.place(listing, "plain")
        assert on_all(nodes, 'cat "$1"', data) == ["long at first"] * 2


def test_fetched_files_are_whole_and_hold_no_secret_of_the_node(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "sesame123")
    with connect() as nodes:
        monkeypatch.delenv("HUB_TOKEN")
        made = tmp_path / "work/made"
        on_all(nodes, 'mkdir -p "$1/a" && cd "$1" && : >empty && { seq 400000; echo $HUB_TOKEN; } >a/trace', made)
        assert nodes.sender.fetch({1: [str(made), str(made / "missing")]}, secrets=[])
    assert (made / "a/trace").read_text().split() == [*map(str, range(1, 400001)), "*********"]
    assert (made / "empty").read_text() == ""


def test_what_the_first_node_has_compiled_reaches_the_others_before_the_next_launch(connect, tmp_path):
    with connect() as nodes:
        (cache := tmp_path / "work/cache").mkdir()
        place = Placement("python", None, (), 0, "", 0, tmp_path / "work/out", cache)
        files = LaunchFiles(nodes)
        files.send(place, [])
        AgentShell(nodes, nodes.sender, None).run(["touch", str(cache / "step")])
        files.send(place, [])
        assert on_all(nodes, 'ls "$1"', cache) == ["step"] * 2


def test_an_environment_that_the_nodes_share_is_not_sent(connect, tmp_path):
    venv.create(environment := tmp_path / "env", symlinks=True)
    with connect() as nodes:
        EnvironmentSender(nodes, nodes.sender, project=tmp_path / "p", list_root=list_project).send(
            environment, exact=False
        )
        assert not nodes.sender.placed


def test_a_scratch_folder_that_cannot_be_made_is_named(connect, tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(BadNodes, match=r"a, b cannot make a folder for the run: .*/file"),
        connect(scratch=tmp_path / "file"),
    ):
        pass


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"kind": "ssh"}, "hosts"),
        ({"kind": "ssh", "hosts": []}, "such as [gpu1, gpu2]"),
        ({"kind": "ssh", "hosts": ["-oProxyCommand=true"]}, "is no host"),
        ({"kind": "ssh", "hosts": ["a", "a"]}, "listed 2 times"),
        ({"kind": "ssh", "hosts": ["a"], "nodes": 2}, "'hosts' lists 1"),
        ({"hosts": ["a"]}, "kind: ssh"),
    ],
)
def test_a_bad_list_of_hosts_is_refused(section, words):
    with pytest.raises(InputError) as refusal:
        load_spec({"workload": "llama-tiny", "cluster": section})
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--set", "workload.command=[python, train.py]"], "holds your home folder"),
        (["train", "--set", "checkpoint=saved"], "removed after the run"),
    ],
)
def test_what_would_leak_or_be_lost_on_the_hosts_is_refused(tmp_path, arguments, words):
    argv = [sys.executable, "-m", "paceline", *arguments, "--set", "cluster={kind: ssh, hosts: [a]}"]
    done = subprocess.run(
        argv, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path), "PATH": ""}, capture_output=True, text=True
    )
    assert done.returncode == 2 and words in done.stderr, done.stderr
