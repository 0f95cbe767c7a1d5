# Oracle Kubernetes Engine with RDMA over the hosts' own interfaces. Never run there: only an API server has accepted it.
# It names no GPUs, as Oracle has both vendors'. NCCL's settings differ by shape, and go in the arms' `env`.
spec:
  hostNetwork: true
  containers:
    - securityContext:
        privileged: true
        capabilities: {add: [IPC_LOCK]}
      volumeMounts:
        - {name: infiniband, mountPath: /dev/infiniband}
  volumes:
    - {name: infiniband, hostPath: {path: /dev/infiniband}}
