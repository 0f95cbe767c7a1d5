"""From a spec to its Job, with no cluster."""

import json

import pytest
import yaml

from paceline.clusters.kubernetes.nodes import gpu_request
from paceline.clusters.registry import cluster_of
from paceline.records.errors import InputError
from paceline.spec.load import load_resolved, load_spec

CONTAINER = {"env": [{"name": "A", "value": 1}], "volumeMounts": [{"name": "big", "mountPath": "/dev/shm"}]}
POD = {"containers": [CONTAINER], "volumes": [{"name": "big", "emptyDir": {}}], "nodeSelector": {"gpu": True}}


def load(*assignments, image="image:1", workload=None, **cluster):
    given = {"workload": workload or {"command": "true"}, "baseline": {"image": image}}
    return load_spec(given | {"cluster": {"kind": "kubernetes"} | cluster}, assignments).spec


def job_of(spec):
    return yaml.safe_load("\n".join(cluster_of(spec).scheduler.request()))


def pod_of(**cluster):
    return job_of(load(**cluster))["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    "template",
    [
        POD,
        {"spec": POD},
        {"kind": "PodTemplate", "template": {"spec": POD}},
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "mine", "creationTimestamp": None},
            "spec": POD | {"containers": [CONTAINER | {"name": "main", "image": "old"}], "restartPolicy": "Never"},
            "status": {},
        },
    ],
)
def test_each_form_of_template_is_merged_from_a_file_and_kept_in_the_spec(tmp_path, template):
    (tmp_path / "pod.yaml").write_bytes(b"\xef\xbb\xbf" + yaml.safe_dump(template).replace("\n", "\r\n").encode())
    (tmp_path / "spec.yaml").write_text(
        "workload: {command: 'true'}\nbaseline: {image: new}\ncluster: {kind: kubernetes, pod_template: pod.yaml}"
    )
    spec = load_spec(tmp_path / "spec.yaml").spec
    (tmp_path / "pod.yaml").unlink()
    assert load_resolved(json.loads(spec.model_dump_json())).spec.cluster == spec.cluster
    pod = job_of(spec)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["name"], container["image"], pod["nodeSelector"]) == ("paceline", "new", {"gpu": "true"})
    assert container["env"] == [{"name": "A", "value": "1"}]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert mounts == {"/dev/shm": "big", "/var/paceline": "paceline-scratch"}


def test_templates_are_layered_and_cannot_drop_what_a_run_needs():
    limits = {"rdma/shared_ib": None, "rdma/ib": 8}
    ours = {"name": "paceline", "resources": {"limits": limits}, "securityContext": {"capabilities": {"add": ["X"]}}}
    own = {"containers": [{"name": "helper", "image": "h"}, ours], "affinity": None, "hostNetwork": True}
    pod = pod_of(pod_template=["aks", own], gpus=4)
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4, "rdma/ib": 8}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK", "X"]
    assert {each["name"]: each["restartPolicy"] for each in pod["initContainers"]}["helper"] == "Always"
    assert "podAntiAffinity" in pod["affinity"] and pod["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_a_variable_is_replaced_whole_and_may_come_from_a_secret():
    from_secret = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "t", "optional": "true"}}}
    layers = [{"containers": [{"env": [entry]}]} for entry in ({"name": "HF_TOKEN", "value": "-"}, from_secret)]
    from_secret = json.loads(json.dumps(from_secret).replace('"true"', "true"))
    assert pod_of(pod_template=layers)["containers"][0]["env"] == [from_secret]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("eks", "Did you mean"),
        ({"kind": "Job"}, "spec.template"),
        ({"spec": {}, "volumes": []}, "'volumes' is beside 'spec'"),
        ({"containers": [{"command": ["sleep", "9"]}]}, "'command' is Paceline's to set"),
        ({"restartPolicy": "Always"}, "'restartPolicy' is Paceline's"),
        ({"nodeName": "n1"}, "nodeSelector"),
        ({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}, "Set cluster.queue"),
        ({"containers": [{"name": "a"}, {"name": "b"}]}, "Name the one that trains"),
        ({"containers": {"env": []}}, "'containers' needs a list"),
        ({"containers": [{"env": {"A": "1"}}]}, "'env' needs a list"),
        ({"containers": [{"resources": {"limits": 8}}]}, "'limits' needs a mapping"),
        ({"volumes": [{"name": "paceline-scratch", "nfs": {}}]}, "each pod's own"),
        ({"containers": [{"env": [{"name": "HF_TOKEN", "value": "hf_abcdefgh"}]}]}, "looks like a secret"),
        ({"containers": [{"env": [{"name": "HF_TOKEN", "value": "hf_abcdefgh", "valueFrom": None}]}]}, "like a secret"),
        ({"containers": [{"env": [{"name": "INDEX", "value": "https://me:hf_abcdefgh@x/"}]}]}, "holds a login"),
        ({"metadata": {"annotations": {"note": "of the shell"}}}, "the value of SOME_TOKEN"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, monkeypatch, template, words):
    monkeypatch.setenv("SOME_TOKEN", "of the shell")
    (tmp_path / "pod.json").write_text(json.dumps(template))
    with pytest.raises(InputError, match=r"cluster\.pod_template") as refusal:
        load(pod_template=template if isinstance(template, str) else str(tmp_path / "pod.json"))
    assert words in str(refusal.value) and "hf_abcdefgh" not in str(refusal.value)


def nodes_with(resource, *counts):
    return [{"status": {"allocatable": {resource: str(count)}}} for count in counts]


@pytest.mark.parametrize(
    ("keys", "nodes", "asked"),
    [
        ({"gpus": 8}, None, ("nvidia.com/gpu", 8)),
        ({"gpus": 8, "image": "rocm/jax"}, None, ("amd.com/gpu", 8)),
        ({"workload": {"command": "true", "gpu": "MI355X", "gpus": 8}}, None, ("amd.com/gpu", 8)),
        ({"gpus": 2}, nodes_with("amd.com/gpu", 8), ("amd.com/gpu", 2)),
        ({"pod_template": "amd"}, nodes_with("nvidia.com/gpu", 4), ("amd.com/gpu", 8)),
        ({"nodes": 2}, nodes_with("nvidia.com/gpu", 0, 4, 8, 4), ("nvidia.com/gpu", 4)),
        ({"workload": {"command": "true", "env": {"JAX_PLATFORMS": "cpu"}}}, nodes_with("nvidia.com/gpu", 8), None),
        ({}, nodes_with("nvidia.com/gpu", 0), None),
    ],
)
def test_the_gpus_that_a_pod_asks_for(keys, nodes, asked):
    spec = load(**keys)
    request = gpu_request(spec, spec.baseline.image, nodes)
    assert (request and (request.resource, request.count)) == asked


def test_a_templates_gpus_are_the_ones_that_the_nodes_are_checked_for():
    assert [load(pod_template="eks-efa", **keys).cluster.gpus for keys in ({}, {"gpus": 4})] == [8, 4]


def test_only_a_registrys_tag_is_pulled_afresh():
    images = ("image:1", "localhost/image:1", f"image@sha256:{'0' * 64}")
    policies = [pod_of(image=image)["initContainers"][0]["imagePullPolicy"] for image in images]
    assert policies == ["Always", "IfNotPresent", "IfNotPresent"]


def test_an_arm_needs_an_image_of_its_own_or_the_templates():
    assert pod_of(image=None, pod_template={"containers": [{"image": "site"}]})["containers"][0]["image"] == "site"
    with pytest.raises(InputError, match=r"Set baseline\.image"):
        cluster_of(load(image=None)).check()


def test_a_missing_kubectl_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="kubectl is not on PATH"):
        cluster_of(load()).check()


def test_other_kinds_are_tried_out_here_but_never_by_mistake():
    assert load("cluster.kind=local", namespace="team", pod_template="gke", nodes=2).cluster.nodes == 2
    assert load("cluster.kind=local", hosts=["a", "b", "c"], options="-F config").cluster.nodes == 3
    assert load(python="venv/bin/python").cluster.python == "venv/bin/python"
    for keys, kind in [({"hosts": ["a"], "options": "-v"}, "ssh"), ({"queue": "a", "queue_wait": "1m"}, "kubernetes")]:
        with pytest.raises(InputError, match=f"Add 'kind: {kind}'"):
            load_spec({"workload": "llama-tiny", "cluster": keys})
