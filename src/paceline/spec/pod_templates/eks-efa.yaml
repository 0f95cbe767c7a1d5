# Amazon EKS with EFA, on p5.48xlarge. Never run there: only an API server has accepted it.
# The cluster needs the NVIDIA and EFA device plugins, and the image needs libfabric and aws-ofi-nccl.
spec:
  containers:
    - resources:
        limits:
          nvidia.com/gpu: 8
          # All of a node's interfaces. `kubectl describe node` gives the count for another type.
          vpc.amazonaws.com/efa: 32
          hugepages-2Mi: 5120Mi
        requests:
          # Huge pages are only granted along with memory or CPUs. This is no limit.
          memory: 32000Mi
