# Does this XLA flag help on two hosts that `ssh gpu1` and `ssh gpu2` reach? This has never run on GPUs.
#
#     paceline gate examples/ssh.yaml --set 'cluster.hosts=[HOST1, HOST2]' --dry-run
#
# The hosts need Python 3.10 and a container runtime, and share no files with this machine.
workload: llama-3-8b-maxtext
baseline:
  image: rocm/jax-training:maxtext-v26.6
candidate:
  xla_flags: {xla_gpu_enable_while_loop_double_buffering: true}
cluster: {kind: ssh, hosts: [gpu1, gpu2]}
gate: {tolerance: 2%, budget: 1h}
