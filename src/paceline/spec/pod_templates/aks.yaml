# Azure Kubernetes Service with InfiniBand, on ND-series nodes. Never run there: only an API server has accepted it.
# The cluster needs NVIDIA's GPU and network operators, the latter with its shared RDMA device plugin.
spec:
  containers:
    - resources:
        limits:
          nvidia.com/gpu: 8
          # One slot gives all of a node's adapters. With the SR-IOV plugin, set this to null and ask for 8 of rdma/ib.
          rdma/shared_ib: 1
      securityContext:
        # RDMA locks more memory than a container otherwise may.
        capabilities: {add: [IPC_LOCK]}
