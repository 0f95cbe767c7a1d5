# Does this NCCL setting help on two Kubernetes nodes of eight H100s? This has never run on GPUs.
#
#     paceline gate examples/kubernetes.yaml --set cluster.namespace=MINE --dry-run
#
# The dry run prints the Job's manifest. For your cloud's fast network, add its `pod_template` (docs/kubernetes.md).
workload: {extends: llama-2-7b-maxtext, gpu: H100}
baseline:
  image: ghcr.io/nvidia/jax:maxtext
candidate:
  env: {NCCL_PROTO: Simple}
cluster: {kind: kubernetes, nodes: 2, gpus: 8}
gate: {tolerance: 2%, budget: 1h}
