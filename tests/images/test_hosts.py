"""Images on hosts that share no files with this machine, each with a store of its own."""

import json
import os
import shutil

import pytest
from containers import CONTAINERS_CONF, derive, sh
from ssh_hosts import running_hosts

pytestmark = pytest.mark.full

TRAIN = """
import os, subprocess
subprocess.run("(setsid env -i /bin/sleep 600 >/dev/null 2>&1 &)", shell=True)
assert os.path.exists("/data/only-on-the-hosts") and os.path.exists("/site/only-on-the-hosts")
for step in range(12):
    print(f"completed step: {step}, seconds: 0.01, Tokens/s/device: 100, loss: 5.0")
"""
STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "/var/tmp/store"\nrunroot = "/run/store"\n'
ENV = {"CONTAINERS_CONF": "/root/containers.conf", "CONTAINERS_STORAGE_CONF": "/root/storage.conf"}


@pytest.fixture(scope="module")
def hosts():
    with running_hosts(env=ENV) as started:
        for host in started.nodes:
            started.path(host, "/root/containers.conf").write_text(CONTAINERS_CONF)
            started.path(host, "/root/storage.conf").write_text(STORAGE)
            started.path(host, "/var/tmp/data").mkdir()
            started.path(host, "/var/tmp/data/only-on-the-hosts").touch()
        yield started


@pytest.fixture
def run(hosts, tmp_path):
    def ran(image, option, **options):
        project = tmp_path / "project"
        project.mkdir(exist_ok=True)
        (project / "train.py").write_text(TRAIN)
        spec = {
            "workload": {"command": ["python3", "train.py"]},
            "baseline": {"image": str(image), "mounts": ["/var/tmp/data:/data:ro"]},
            "cluster": hosts.section(container_options=[f"{option}=/var/tmp/data:/site"]),
        }
        (project / "spec.yaml").write_text(json.dumps(spec))
        done = hosts.paceline("run", "spec.yaml", cwd=project, **options)
        assert done.returncode == 0, done.stderr + done.stdout
        assert not [line for host in hosts.nodes for line in hosts.processes(host).values() if "sleep" in line]
        return done.stderr

    return ran


def test_an_image_goes_only_to_a_host_without_its_content_whatever_the_engine(hosts, run, base_image, tmp_path):
    image, twin = (derive(f"localhost/paceline-test-twin:{id}", f"LABEL id={id}", context=tmp_path) for id in "ab")
    sh("podman", "save", "-o", hosts.path("n1", "/var/tmp/twin.tar"), twin)
    hosts.inside("n1", "env", *map("=".join, ENV.items()), "podman", "load", "-i", "/var/tmp/twin.tar")
    # Only this machine has a Docker that works.
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\n[ "$1" = info ] && echo 29 || exec {shutil.which("podman")} "$@"')
    docker.chmod(0o755)
    said = run(image, "--volume", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "to 1 node as an archive" in said
    assert said.count(", podman, image") == 2


def test_apptainers_file_is_sent(run, base_sif):
    assert run(base_sif, "--bind").count(", apptainer, image") == 2
