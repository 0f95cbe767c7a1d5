llama-nano:
  description: The built-in trainer on a 2-layer Llama, for a verdict within a minute on a laptop
  options: {model: llama-nano}

llama-tiny:
  description: The built-in trainer on a 4-layer Llama of 6M parameters
  options: {model: llama-tiny}

gpt-tiny:
  description: The built-in trainer on a 4-layer GPT
  options: {model: gpt-tiny}

mistral-tiny:
  description: The built-in trainer on a 4-layer Mistral with a sliding window
  options: {model: mistral-tiny}

gemma-tiny:
  description: The built-in trainer on a 4-layer Gemma
  options: {model: gemma-tiny}

mixtral-tiny:
  description: The built-in trainer on a 2-layer Mixtral with 8 experts
  options: {model: mixtral-tiny}

llama-1b:
  description: The built-in trainer on a Llama of 1B parameters, for one GPU
  gpus: 1
  options: {model: llama-1b}

gpt-2:
  description: The built-in trainer on GPT-2, 124M
  options: {model: gpt-2}

gpt-2-xl:
  description: The built-in trainer on GPT-2, 1.5B
  gpus: 8
  options: {model: gpt-2-xl, fsdp: true, remat: dots}

gemma-2b:
  description: The built-in trainer on Gemma 2B
  gpus: 8
  options: {model: gemma-2b, fsdp: true, remat: dots}

gemma-7b:
  description: The built-in trainer on Gemma 7B
  gpus: 8
  options: {model: gemma-7b, fsdp: true, remat: full, scan: true}

llama-2-7b:
  description: The built-in trainer on Llama 2 7B
  gpus: 8
  options: {model: llama-2-7b, fsdp: true, remat: full, scan: true}

llama-2-70b:
  description: The built-in trainer on Llama 2 70B
  gpus: 8
  options: {model: llama-2-70b, fsdp: true, remat: full, scan: true}

llama-3.1-8b:
  description: The built-in trainer on Llama 3.1 8B
  gpus: 8
  options: {model: llama-3.1-8b, fsdp: true, remat: full, scan: true}

llama-3.1-70b:
  description: The built-in trainer on Llama 3.1 70B
  gpus: 8
  options: {model: llama-3.1-70b, fsdp: true, remat: full, scan: true}

llama-3.1-405b:
  description: The built-in trainer on Llama 3.1 405B
  gpus: 8
  options: {model: llama-3.1-405b, fsdp: true, remat: full, scan: true}

gpt-3-6.7b:
  description: The built-in trainer on GPT-3 6.7B
  gpus: 8
  options: {model: gpt-3-6.7b, fsdp: true, remat: full, scan: true}

gpt-3-175b:
  description: The built-in trainer on GPT-3 175B
  gpus: 8
  options: {model: gpt-3-175b, fsdp: true, remat: full, scan: true}

mistral-7b:
  description: The built-in trainer on Mistral 7B
  gpus: 8
  options: {model: mistral-7b, fsdp: true, remat: full, scan: true}

mixtral-8x7b:
  description: The built-in trainer on Mixtral 8x7B
  gpus: 8
  options: {model: mixtral-8x7b, expert: 8, fsdp: true, remat: full, scan: true}

mixtral-8x22b:
  description: The built-in trainer on Mixtral 8x22B
  gpus: 8
  options: {model: mixtral-8x22b, expert: 8, fsdp: true, remat: full, scan: true}

all-reduce-jax:
  description: Bus bandwidth of all-reduce in plain JAX
  framework: jax-collectives
  options: {op: all-reduce}

all-gather-jax:
  description: Bus bandwidth of all-gather in plain JAX
  framework: jax-collectives
  options: {op: all-gather}

reduce-scatter-jax:
  description: Bus bandwidth of reduce-scatter in plain JAX
  framework: jax-collectives
  options: {op: reduce-scatter}

all-to-all-jax:
  description: Bus bandwidth of all-to-all in plain JAX
  framework: jax-collectives
  options: {op: all-to-all}

permute-jax:
  description: Bus bandwidth of permute in plain JAX
  framework: jax-collectives
  options: {op: permute}
