workload:
  options:
    {model: llama-nano, layers: 1, width: 8, heads: 2, kv_heads: 1, head_dim: 4, mlp_dim: 8, vocab_size: 256, seq_len: 16,
     batch: 4, dtype: float32, learning_rate: 0.03, warmup_steps: 2, decay_steps: 24, data: text.txt, steps: 24}
baseline: {env: {JAX_PLATFORMS: cpu}}
history: false
