# Google Kubernetes Engine with GPUDirect RDMA, on A3 Ultra or A4. Never run there: only an API server has accepted it.
# The cluster needs the networks rdma-0 to rdma-7, and Google's installer of the gIB plugin for NCCL.
metadata:
  annotations:
    networking.gke.io/default-interface: eth0
    networking.gke.io/interfaces: >-
      [{"network": "default", "interfaceName": "eth0"},
      {"network": "rdma-0", "interfaceName": "eth2"}, {"network": "rdma-1", "interfaceName": "eth3"},
      {"network": "rdma-2", "interfaceName": "eth4"}, {"network": "rdma-3", "interfaceName": "eth5"},
      {"network": "rdma-4", "interfaceName": "eth6"}, {"network": "rdma-5", "interfaceName": "eth7"},
      {"network": "rdma-6", "interfaceName": "eth8"}, {"network": "rdma-7", "interfaceName": "eth9"}]
spec:
  containers:
    - resources:
        limits: {nvidia.com/gpu: 8}
      env:
        # The driver and the plugin. This replaces the image's own value.
        - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
        # What /usr/local/gib/scripts/set_nccl_env.sh exports. Compare it with your nodes' copy, and add its
        # NCCL_TUNER_CONFIG_PATH, which differs by machine type.
        - {name: NCCL_NET, value: gIB}
        - {name: NCCL_CROSS_NIC, value: "0"}
        - {name: NCCL_NET_GDR_LEVEL, value: PIX}
        - {name: NCCL_P2P_NET_CHUNKSIZE, value: "131072"}
        - {name: NCCL_NVLS_CHUNKSIZE, value: "524288"}
        - {name: NCCL_IB_ADAPTIVE_ROUTING, value: "1"}
        - {name: NCCL_IB_QPS_PER_CONNECTION, value: "4"}
        - {name: NCCL_IB_TC, value: "52"}
        - {name: NCCL_IB_FIFO_TC, value: "84"}
      volumeMounts:
        - {name: nvidia, mountPath: /usr/local/nvidia}
        - {name: gib, mountPath: /usr/local/gib}
  volumes:
    - {name: nvidia, hostPath: {path: /home/kubernetes/bin/nvidia}}
    - {name: gib, hostPath: {path: /home/kubernetes/bin/gib}}
