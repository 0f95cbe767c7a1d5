# By words of the device's name; the entry with the most of them counts. `memory` is in GiB, which vendors write as GB,
# and the peaks are dense TFLOP/s. From AMD-AGI/maxtext-slurm, AMD-AGI/TraceLens, NVIDIA/dgxc-benchmarking and
# jax-ml/scaling-book; the MI350 series, the GH200 and the plug-in cards are from third parties' pages.
gpus:
  A100: {arch: sm_80, memory: 80, peaks: {bf16: 312}}
  A100 40GB: {arch: sm_80, memory: 40, peaks: {bf16: 312}}
  H100: {arch: sm_90, memory: 80, peaks: &hopper {bf16: 989, fp8: 1979}}
  H200: {arch: sm_90, memory: 141, peaks: *hopper}
  # Hopper's plug-in cards are slower than its modules.
  H100 PCIE: {arch: sm_90, memory: 80, peaks: {}}
  H100 NVL: {arch: sm_90, memory: 94, peaks: {}}
  H200 NVL: {arch: sm_90, memory: 141, peaks: {}}
  # The 120GB or 480GB in its name is the CPU's memory.
  GH200: {arch: sm_90, memory: 96, peaks: *hopper}
  GH200 144G: {arch: sm_90, memory: 144, peaks: *hopper}
  B200: {arch: sm_100, memory: 180, peaks: {bf16: 2250, fp8: 4500}}
  GB200: {arch: sm_100, memory: 186, peaks: {bf16: 2450, fp8: 4900}}
  B300: {arch: sm_103, memory: 270, peaks: {bf16: 2250, fp8: 4500}}
  GB300: {arch: sm_103, memory: 279, peaks: {bf16: 2450, fp8: 4900}}
  MI300X: {arch: gfx942, memory: 192, peaks: {bf16: 1307, fp8: 2614}}
  MI325X: {arch: gfx942, memory: 256, peaks: {bf16: 1307, fp8: 2614}}
  MI350X: {arch: gfx950, memory: 288, peaks: {bf16: 2307, fp8: 4614}}
  MI355X: {arch: gfx950, memory: 288, peaks: {bf16: 2517, fp8: 5033}}

# By MaxText's model_name, from its configs/models/. flops_from_options() in flops.py explains the keys.
models:
  default: {width: 2048, layers: 16, heads: 16, kv_heads: 16, head_dim: 128, mlp_dim: 7168, vocab_size: 32000}
  llama2-7b: {width: 4096, layers: 32, heads: 32, kv_heads: 32, head_dim: 128, mlp_dim: 11008, vocab_size: 32000}
  llama2-70b: {width: 8192, layers: 80, heads: 64, kv_heads: 8, head_dim: 128, mlp_dim: 28672, vocab_size: 32000}
  llama3-8b: &llama3-8b {width: 4096, layers: 32, heads: 32, kv_heads: 8, head_dim: 128, mlp_dim: 14336, vocab_size: 128256}
  llama3-70b: &llama3-70b {width: 8192, layers: 80, heads: 64, kv_heads: 8, head_dim: 128, mlp_dim: 28672, vocab_size: 128256}
  llama3.1-8b: *llama3-8b
  llama3.1-70b: *llama3-70b
  llama3.1-405b: {width: 16384, layers: 126, heads: 128, kv_heads: 8, head_dim: 128, mlp_dim: 53248, vocab_size: 128256}
  llama3.3-70b: *llama3-70b
  gpt3-52k: {width: 16, layers: 1, heads: 2, kv_heads: 2, head_dim: 8, mlp_dim: 64, gated: false, vocab_size: 1024}
  gpt3-6b: {width: 3072, layers: 48, heads: 12, kv_heads: 12, head_dim: 256, mlp_dim: 12288, gated: false, vocab_size: 32768}
  gpt3-175b: {width: 12288, layers: 96, heads: 96, kv_heads: 96, head_dim: 128, mlp_dim: 49152, gated: false, vocab_size: 50304}
  gemma-2b: {width: 2048, layers: 18, heads: 8, kv_heads: 1, head_dim: 256, mlp_dim: 16384, vocab_size: 256128}
  gemma-7b: {width: 3072, layers: 28, heads: 16, kv_heads: 16, head_dim: 256, mlp_dim: 24576, vocab_size: 256128}
  mistral-7b: &mistral {width: 4096, layers: 32, heads: 32, kv_heads: 8, head_dim: 128, mlp_dim: 14336, vocab_size: 32000}
  mixtral-8x7b: {<<: *mistral, experts: 8, routed_experts: 2}
  mixtral-8x22b: {width: 6144, layers: 56, heads: 48, kv_heads: 8, head_dim: 128, mlp_dim: 16384, vocab_size: 32768,
                  experts: 8, routed_experts: 2}
  qwen3-14b: {width: 5120, layers: 40, heads: 40, kv_heads: 8, head_dim: 128, mlp_dim: 17408, vocab_size: 151936}
  qwen3-30b-a3b: {width: 2048, layers: 48, heads: 32, kv_heads: 4, head_dim: 128, mlp_dim: 768, vocab_size: 151936,
                  experts: 128, routed_experts: 8}
  deepseek2-16b: {width: 2048, layers: 27, heads: 16, kv_heads: 16, head_dim: 128, mlp_dim: 10944, vocab_size: 102400,
                  experts: 64, routed_experts: 6, shared_experts: 2, expert_mlp_dim: 1408, dense_layers: 1,
                  latent_dim: 512, rope_dim: 64}
