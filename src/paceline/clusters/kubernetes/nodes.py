"""What the cluster's nodes offer: which GPUs to ask for, and whether enough nodes could ever have them."""

from collections.abc import Sequence

from paceline.clusters.kubernetes.kubectl import Kubectl, KubectlError
from paceline.clusters.kubernetes.manifest import GpuRequest
from paceline.frameworks.peaks import gpu_named
from paceline.spec.cluster import KubernetesSpec
from paceline.spec.gpus import meant_for_cpu
from paceline.spec.model import Spec
from paceline.spec.pod_template import Manifest, gpus_in, own_container

_NVIDIA, _AMD = "nvidia.com/gpu", "amd.com/gpu"


def eligible_nodes(kubectl: Kubectl, cluster: KubernetesSpec) -> list[Manifest] | None:
    """List the nodes that the template's nodeSelector allows, or return None if the user may not list nodes."""
    labels = (cluster.pod_template or {}).get("spec", {}).get("nodeSelector", {})
    selector = ",".join(f"{key}={value}" for key, value in labels.items() if value is not None)
    try:
        return kubectl.items("nodes", f"--selector={selector}")
    except KubectlError:
        return None


def gpu_request(spec: Spec, image: str, nodes: Sequence[Manifest] | None) -> GpuRequest | None:
    """Decide what each pod asks for. Where nothing gives a count, it is all of a node's GPUs, as under Slurm."""
    assert isinstance(spec.cluster, KubernetesSpec)
    for resource, count in gpus_in(spec.cluster.pod_template).items():
        return GpuRequest(resource, spec.cluster.gpus or count)
    if own_container(spec.cluster.pod_template).get("resources", {}).get("claims"):
        return None
    offered = [name for name in (_NVIDIA, _AMD) if any(_offer(node, name) for node in nodes or ())]
    if len(offered) == 1:
        resource = offered[0]
    elif spec.workload.gpu:
        resource = _AMD if gpu_named(spec.workload.gpu).vendor == "rocm" else _NVIDIA
    else:
        resource = _AMD if "rocm" in image else _NVIDIA
    if spec.cluster.gpus:
        return GpuRequest(resource, spec.cluster.gpus)
    if resource not in offered or meant_for_cpu(spec):
        return None
    counts = sorted(filter(None, (_offer(node, resource) for node in nodes or ())), reverse=True)
    return GpuRequest(resource, counts[: spec.cluster.nodes][-1])


def shortage(nodes: Sequence[Manifest], wanted: int, gpus: GpuRequest | None) -> str | None:
    """Say what is missing if these nodes could not hold the pods even when idle."""
    if len(nodes) < wanted:
        return f"cluster.nodes is {wanted}, and the cluster has {len(nodes)} that the pods may use"
    if gpus and (enough := sum(_offer(node, gpus.resource) >= gpus.count for node in nodes)) < wanted:
        most = max(_offer(node, gpus.resource) for node in nodes)
        return (
            f"{wanted} node(s) with {gpus.count} of {gpus.resource} are needed, and the cluster has {enough}. "
            f"The most on one node is {most}"
        )
    return None


def _offer(node: Manifest, resource: str) -> int:
    count = str(node["status"].get("allocatable", {}).get(resource, 0))
    return int(count) if count.isdigit() else 0
