"""A gate as a job: submitting it, following it, ending it and going on with it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from slurm_cluster import NODES, eventually

from paceline.store.folder import RunFolder
from paceline.verdict.measures import complete_pairs

pytestmark = pytest.mark.full

# Never settles, so it runs until it is ended. A gate that is not told of such noise takes it for a large effect.
ENDLESS = {"baseline": {"LAUNCH_NOISE": 0.2, "SLEEP": 0.03}, "gate": {"launch_noise": "90%", "tolerance": "0.01%"}}
XID = "echo 'NVRM: Xid (PCI:0000:3b:00): 79, pid=811, GPU has fallen off the bus.'; exit 1"
# Prints its port and then each message. It is on the head's loopback, which no node can reach.
WEBHOOK = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(200)
        self.end_headers()

server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def webhook(slurm):
    with subprocess.Popen(slurm.on("head", sys.executable, "-c", WEBHOOK), stdout=subprocess.PIPE, text=True) as server:
        yield server
        server.kill()


def faulty(cases):
    """A workload that first runs the shell's `case` on HOST:ARM:N, in the host's Nth launch."""
    count = "echo >>starts.$(hostname); case $(hostname):$ARM:$(wc -l <starts.$(hostname)) in"
    return {"name": "toy", "command": ["sh", "-c", f"{count} {cases} esac; exec {sys.executable} train.py"]}


def training(slurm, node):
    return [pid for pid, line in slurm.processes(node).items() if line.endswith("train.py ")]


def test_both_arms_take_turns_on_the_same_four_nodes_and_text_stays_text(slurm, write_spec, tmp_path):
    odd = "a b'\"$(touch pwned);%j`touch pwned`"
    cluster = {"setup": ["touch set-up-on-$(hostname)"], "options": [f"--comment={odd}"]}
    spec = write_spec({"SLEEP": 0.005, "ODD": odd, "SAY": "$ODD"}, {"SLEEP": 0.05}, hook=True, cluster=cluster)
    code, result = slurm.paceline_json("gate", spec, "--out", out := tmp_path / odd, cwd=tmp_path)
    assert (code, result["verdict"], result["took_turns"]) == (1, "regression", True), result
    for launch in RunFolder(out).load().launches:
        assert tuple(rank.host for rank in launch.evidence) == NODES
    assert odd in (out / "launches/001-baseline/rank-3.n4.log").read_text()
    assert sorted(path.name[-2:] for path in tmp_path.glob("set-up-on-*")) == list(NODES)
    assert all(f"{node}: " in (out / "job.log").read_text() for node in NODES)
    assert not list(tmp_path.rglob("pwned")) and not slurm.jobs()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("cluster.partition=nope", "invalid partition specified: nope"),
        ("cluster.nodes=5", "Slurm refuses the job"),
        ("cluster.gpus=3", "Requested node configuration is not available"),
        ("cluster.partition=short", "MaxNodes=2"),
        ("cluster.partition=closed", "closed"),
        ("cluster={kind: slurm, partition: short}", "MaxTime=00:10:00"),
    ],
)
def test_what_would_pend_for_ever_is_refused_at_once(slurm, write_spec, tmp_path, setting, words):
    done = slurm.paceline("gate", write_spec(gate={"budget": "1h"}), "--set", setting, cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert not slurm.jobs() and not list(tmp_path.glob("paceline-runs/*"))


def test_a_detached_job_is_found_watched_cancelled_and_resumed_on_other_nodes(slurm, write_spec, tmp_path):
    spec, out = write_spec(**ENDLESS, cluster={"nodes": 2}), tmp_path / "run"
    code, status = slurm.paceline_json("gate", spec, "--out", out, "--detach", "--set", "gate.max_pairs=5")
    assert (code, status["state"], [status["job"]]) == (0, "queued", slurm.jobs())
    watcher = slurm.start("attach", out)
    eventually((out / "launches/003-candidate").exists)
    # The controller, and with it the job, dies without a word.
    (controller,) = (pid for pid, line in slurm.processes("n1").items() if "paceline control" in line)
    os.kill(controller, signal.SIGKILL)
    assert "--resume" in watcher.communicate(timeout=90)[0] and watcher.returncode == 3
    assert slurm.paceline_json("status", out)[1]["state"] == "interrupted"
    eventually(lambda: not any(training(slurm, node) for node in NODES))
    slurm.paceline("gate", "--resume", out, "--detach", "--set", "cluster.exclude=[n1, n2]")
    eventually(lambda: training(slurm, "n4"))
    assert slurm.paceline_json("cancel", out)[1]["state"] == "interrupted" and not slurm.jobs()
    assert "Invalid: the run was interrupted" in (out / "junit.xml").read_text()
    _, result = slurm.paceline_json("gate", "--resume", out)
    assert result["pairs"] == 5 and "Resumed with" in result["notes"][0], result
    hosts = {}
    for launch in (launch for launch in RunFolder(out).load().launches if not launch.failure):
        hosts.setdefault(launch.pair, set()).add(tuple(rank.host for rank in launch.evidence))
    assert {frozenset(each) for each in hosts.values()} == {frozenset([NODES[:2]]), frozenset([NODES[2:]])}


def test_nodes_that_fail_mid_run_are_replaced_and_one_client_notifies(slurm, write_spec, webhook, tmp_path):
    env = {"HOOK": f"json://127.0.0.1:{int(webhook.stdout.readline())}/hunter22", "no_proxy": "*"}
    workload = faulty(f"n2:*:4) {XID};; n3:*:3) touch waiting; sleep 600;;")
    gate, cluster, out = ENDLESS["gate"] | {"max_pairs": 3}, {"nodes": 2, "replace_bad_nodes": 2}, tmp_path / "run"
    spec = write_spec({"LAUNCH_NOISE": 0.2}, workload=workload, gate=gate, cluster=cluster, notify="HOOK")
    clients = [slurm.start("gate", spec, "--out", out, env=env)]
    eventually((out / "job.json").exists)
    clients.append(slurm.start("attach", out, env=env))
    eventually((tmp_path / "waiting").exists)
    # The controller's own node dies.
    slurm.kill_slurmd("n3", noticed=False)
    for pid in sorted(slurm.processes("n3")):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    slurm.sh("scontrol", "update", "NodeName=n3", "State=DOWN", "Reason=Not responding")
    for client in clients:
        stdout, stderr = client.communicate(timeout=180)
        assert client.returncode == 4 and "were replaced: n2, n3." in stdout, stdout + stderr
        assert stderr.count("Excluded n3 and submitted") == 1 and "The job could not notify HOOK" in stdout
    whole = complete_pairs(RunFolder(out).load().launches)
    pairs = [[(launch.name[:3], *(rank.host for rank in launch.evidence)) for launch in pair] for pair in whole]
    # The candidate finished 003, whose baseline met the fault, and 007 was running when n3 died.
    assert pairs == [
        [("001", "n1", "n2"), ("002", "n1", "n2")],
        [("006", "n3", "n4"), ("005", "n3", "n4")],
        [("008", "n1", "n4"), ("009", "n1", "n4")],
    ]
    result = RunFolder(out).result()
    assert result.pairs == 3 and not any("failed:" in note for note in result.notes)
    assert slurm.paceline("attach", out, env=env).returncode == 4 and not slurm.jobs()
    webhook.terminate()
    assert webhook.stdout.read().count("[Paceline] toy: Inconclusive") == 1
    assert not any(b"hunter22" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_a_node_that_turns_slow_is_replaced_and_the_pairs_that_it_held_up_do_not_count(slurm, write_spec, tmp_path):
    # From its fifth launch on, n2 takes twice as long in both arms.
    workload = faulty("n2:*:[1-4]) ;; n2:*) export SECONDS_PER_STEP=2;;")
    gate, cluster = {"launch_noise": "90%", "max_pairs": 4}, {"nodes": 3, "replace_bad_nodes": 1}
    code, result = slurm.paceline_json("gate", write_spec(workload=workload, gate=gate, cluster=cluster), cwd=tmp_path)
    assert (code, result["pairs"], result["slow_nodes"]) == (4, 4, []), result
    notes = " ".join(result["notes"])
    assert "were replaced: n2." in notes and "Resumed with 2 pairs" in notes and "Not judged: " in notes, notes
    assert [node.host for node in RunFolder(Path(result["run"])).manifest().nodes] == ["n1", "n3", "n4"]


def test_a_matrix_that_asks_for_different_nodes_takes_one_lease_after_the_other(slurm, write_spec, tmp_path):
    spec = write_spec(cluster={"nodes": 1}, matrix={"cluster.exclude": ["n1", "n[1-2]"]})
    assert "this matrix needs 2" in slurm.paceline("gate", spec, "--detach", cwd=tmp_path).stderr
    code, suite = slurm.paceline_json("gate", spec, "--out", out := tmp_path / "run", cwd=tmp_path)
    assert code == 0 and not slurm.jobs(), suite
    assert [member.manifest().nodes[0].host for member in RunFolder(out).members()] == ["n2", "n3"]


def test_a_fault_that_follows_the_candidate_is_not_tried_until_it_passes(slurm, write_spec, tmp_path):
    workload, cluster = faulty(f"n[12]:candidate:*) {XID};;"), {"nodes": 1, "replace_bad_nodes": 3}
    spec = write_spec({"ARM": "baseline"}, {"ARM": "candidate"}, workload=workload, cluster=cluster)
    code, result = slurm.paceline_json("gate", spec, cwd=tmp_path)
    assert (code, result["diagnosis"]["node"]) == (3, "n2"), result
    assert "Different nodes failed under the candidate" in result["reasons"][-1] and not slurm.jobs()


@pytest.mark.parametrize(("number", "frees"), [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGHUP, False)])
def test_ctrl_c_frees_the_nodes_and_a_lost_session_does_not(slurm, write_spec, tmp_path, number, frees):
    process = slurm.start("gate", write_spec({"SLEEP": 5}), cwd=tmp_path)
    eventually(lambda: training(slurm, "n4"))
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert (not slurm.jobs(), not training(slurm, "n4")) == (frees, frees)


def test_a_suite_runs_in_the_allocation_that_it_is_in(slurm, write_spec, tmp_path):
    toy = {"name": "toy", "command": [sys.executable, "train.py"]}
    spec = write_spec(workload=[{"name": "broken", "command": ["false"]}, toy], cluster={"nodes": 2})
    command = f"{sys.executable} -m paceline gate {spec} --out {tmp_path}/run; echo exit $?"
    output = slurm.sh("salloc", "--nodes=3", "sh", "-c", command)
    assert output.endswith("exit 3") and "1 invalid, 1 pass" in output
    assert not (tmp_path / "run/job.json").exists()


def test_inside_an_allocation_its_spare_node_takes_over_from_one_that_fails(slurm, write_spec, tmp_path):
    gate, cluster, out = ENDLESS["gate"] | {"max_pairs": 2}, {"nodes": 2, "replace_bad_nodes": 1}, tmp_path / "run"
    spec = write_spec(workload=faulty(f"n2:*:4) {XID};;"), gate=gate, cluster=cluster)
    command = f"{sys.executable} -m paceline gate {spec} --out {out}; echo exit $?"
    output = slurm.sh("salloc", "--nodelist=n[1-3]", "sh", "-c", command)
    assert output.endswith("exit 4") and "were replaced: n2." in output, output
    pairs = complete_pairs(RunFolder(out).load().launches)
    hosts = [{tuple(rank.host for rank in launch.evidence) for launch in pair} for pair in pairs]
    assert hosts == [{("n1", "n2")}, {("n1", "n3")}]
    assert RunFolder(out).result().pairs == 2 and not (out / "job.json").exists()


@pytest.mark.parametrize("fault", ["killed rank", "frozen rank", "killed slurmd"])
def test_a_failure_names_its_node_long_before_the_time_limit(slurm, write_spec, tmp_path, fault):
    spec = write_spec({"SLEEP": 0.2, "STEPS": 25 if fault == "frozen rank" else 500}, gate={"hang_timeout": "2s"})
    process = slurm.start("gate", spec, "--out", tmp_path / "run")
    log = tmp_path / "run/launches/001-baseline/rank-2.n3.log"
    eventually(lambda: log.exists() and "step: 3," in log.read_text())
    if fault == "killed slurmd":
        slurm.kill_slurmd("n3")
    else:
        os.kill(training(slurm, "n3")[0], signal.SIGKILL if fault == "killed rank" else signal.SIGSTOP)
    process.communicate(timeout=120)
    result = RunFolder(tmp_path / "run").result()
    assert (process.returncode, result.verdict) == (3, "invalid")
    assert "n3" in " ".join(result.reasons), result
    if fault == "frozen rank":
        assert result.diagnosis.node == "n3" and "frozen" in result.reasons[0]
        assert 'train.py", line' in log.read_text()
    # Only a fault of the node itself asks for another.
    lost = fault == "killed slurmd"
    assert ("cluster.exclude=[n3]" in result.reasons[-1]) == lost and (result.resumable or not lost)
    eventually(lambda: not any(training(slurm, node) for node in NODES))


def test_bisect_and_tune_run_here_too(slurm, write_spec, tmp_path):
    spec = write_spec(cluster={"nodes": 2})
    code, found = slurm.paceline_json("bisect", spec, "--over", "env.SECONDS_PER_STEP=1,1.3", cwd=tmp_path)
    assert (code, found["first_bad"]) == (0, "1.3"), found
    code, found = slurm.paceline_json("tune", spec, "--over", "env.SECONDS_PER_STEP=0.5", cwd=tmp_path)
    assert (code, found["outcome"], found["ratio"]) == (0, "gain", pytest.approx(2)), found
    assert not slurm.jobs()
