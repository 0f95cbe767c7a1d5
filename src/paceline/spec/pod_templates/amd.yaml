# AMD's device plugin, with eight GPUs on a node. Never run there: only an API server has accepted it.
# It gives no RDMA. Add your site's in a second template.
spec:
  # ROCm's processes share memory with each other.
  hostIPC: true
  containers:
    - resources:
        limits: {amd.com/gpu: 8}
      securityContext:
        # The default profile blocks calls that ROCm maps memory with.
        seccompProfile: {type: Unconfined}
