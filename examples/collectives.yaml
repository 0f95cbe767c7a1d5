# Is this build of RCCL slower across four nodes, for any operation, data type or message size?
#
#     paceline gate examples/collectives.yaml --set candidate.libraries=/path/to/librccl.so --dry-run
#
# The nodes need rccl-tests built with MPI=1, and that MPI's mpirun on PATH. For NCCL, the framework is nccl-tests.
# This spec needs AMD GPUs and has not run on them.
workload:
  framework: rccl-tests
  command: /opt/rccl-tests/build/all_reduce_perf    # the other operations' programs are beside it
  gpu: MI300X
  options:
    operations: [all_reduce, all_gather, reduce_scatter, alltoall]
    datatype: [bfloat16, float]
    minbytes: 1M
    maxbytes: 4G
candidate:
  libraries: [build/lib/librccl.so]
cluster: {kind: ssh, hosts: [gpu1, gpu2, gpu3, gpu4], gpus: 8, processes: 8}    # one process a GPU
gate: {budget: 2h}
