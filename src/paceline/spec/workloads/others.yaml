# Other frameworks on GPUs. Paths are those inside the image that each description names.

llama-3.1-70b-megatron:
  description: Llama 3.1 70B, bf16, FSDP2, through Primus. Needs HF_TOKEN
  source: AMD-AGI/Primus examples/megatron/configs; ROCm/rocm-systems pull request 10396
  framework: megatron
  gpus: 8
  gpu: MI300X
  # Primus's files say the same. Here they let Paceline count the FLOPs.
  options:
    hidden_size: 8192
    num_layers: 80
    num_attention_heads: 64
    num_query_groups: 8
    ffn_hidden_size: 28672
    swiglu: true
    vocab_size: 128256
    seq_length: 8192
  per_gpu:
    default: {primus_config: examples/megatron/configs/MI300X/llama3.1_70B-BF16-pretrain.yaml}
    MI325X: {primus_config: examples/megatron/configs/MI325X/llama3.1_70B-BF16-pretrain.yaml}
    gfx950: {primus_config: examples/megatron/configs/MI355X/llama3.1_70B-BF16-pretrain.yaml}

llama-3.1-70b-fp8-megatron:
  extends: llama-3.1-70b-megatron
  description: Llama 3.1 70B in fp8, through Primus. Needs HF_TOKEN
  options: {fp8: hybrid}
  per_gpu:
    default: {primus_config: examples/megatron/configs/MI300X/llama3.1_70B-FP8-pretrain.yaml}
    MI325X: {primus_config: examples/megatron/configs/MI325X/llama3.1_70B-FP8-pretrain.yaml}
    gfx950: {primus_config: examples/megatron/configs/MI355X/llama3.1_70B-FP8-pretrain.yaml}

all-reduce-nccl-tests:
  description: NCCL's all-reduce, from 1 MiB to 1 GiB. Needs all_reduce_perf on PATH, and mpirun for several nodes
  source: NVIDIA/nccl-tests README.md
  framework: nccl-tests
  gpus: 8
  gpu: H100

all-reduce-rccl-tests:
  description: RCCL's all-reduce, from 1 MiB to 1 GiB. Needs all_reduce_perf on PATH, and mpirun for several nodes
  source: ROCm/rccl-tests README.md
  framework: rccl-tests
  gpus: 8
  gpu: MI300X

collectives-nccl-tests:
  description: NCCL's four collectives of training, in bfloat16 and float. Needs the tests on PATH, and mpirun for several nodes
  source: NVIDIA/nccl-tests README.md
  framework: nccl-tests
  gpus: 8
  gpu: H100
  options: &collectives {operations: [all_reduce, all_gather, reduce_scatter, alltoall], datatype: [bfloat16, float]}

collectives-rccl-tests:
  description: RCCL's four collectives of training, in bfloat16 and float. Needs the tests on PATH, and mpirun for several nodes
  source: ROCm/rccl-tests README.md
  framework: rccl-tests
  gpus: 8
  gpu: MI300X
  options: *collectives

gpt-126m-paxml:
  <<: &paxml {source: google/paxml paxml/contrib/gpu/scripts_gpu/configs.py, framework: paxml, gpus: 8, gpu: H100}
  description: GPT 126M on synthetic data and 8 GPUs, in nvidia/jax:pax
  options:
    <<: &one_node {MAX_STEPS: 150, ICI_MESH_SHAPE: [8, 1, 1], DCN_MESH_SHAPE: [1, 1, 1]}
    fdl_config: paxml.contrib.gpu.scripts_gpu.configs.Synthetic126M
  # It insists on a vocabulary, and never reads it.
  env: {VOCAB_PATH: /dev/null}

llama-2-7b-paxml:
  <<: *paxml
  description: Llama 2 7B with LoRA on 8 GPUs, in nvidia/jax:pax. Needs BoolQ, VOCAB_PATH and a checkpoint
  options:
    <<: *one_node
    fdl_config: paxml.contrib.gpu.scripts_gpu.configs.LLaMA7B
    ICI_MESH_SHAPE: [1, 8, 1]
    USE_LORA: true

glam-126m-paxml:
  <<: *paxml
  description: GLaM 126M with 64 experts on 64 GPUs, in nvidia/jax:pax. Needs the Pile and VOCAB_PATH
  nodes: 8
  options: {fdl_config: paxml.contrib.gpu.scripts_gpu.configs.PileGLaM126M64E, MAX_STEPS: 150}

t5-small-t5x:
  description: T5 1.1 small, in nvidia/jax:t5x. Needs C4 and its vocabulary
  source: google-research/t5x t5x/contrib/gpu/t5/t5_1_1/examples
  framework: t5x
  gpus: 8
  gpu: H100
  options:
    <<: &no_checkpoints {CheckpointConfig.save: None, train.train_eval_dataset_cfg: None}
    gin_file: t5x/contrib/gpu/t5/t5_1_1/examples/small_c4_pretrain.gin

vit-base-t5x:
  description: ViT base, in nvidia/jax:t5x. Needs ImageNet as a WebDataset
  source: NVIDIA/JAX-Toolbox rosetta/rosetta/projects/vit, November 2024
  framework: t5x
  gpus: 8
  gpu: H100
  options:
    <<: *no_checkpoints
    gin_file: rosetta/projects/vit/configs/base_pretrain_imagenet.gin
    gin_search_paths: /opt/rosetta

imagen-500m-t5x:
  description: Imagen base 500M on its dummy data, in nvidia/t5x:imagen-2023-10-02.v3
  source: NVIDIA/JAX-Toolbox rosetta/rosetta/projects/imagen, November 2024
  framework: t5x
  gpus: 8
  gpu: H100
  options:
    <<: *no_checkpoints
    gin_file: rosetta/projects/imagen/configs/imagen_base_500M_dummy.gin
    gin_search_paths: /opt/rosetta
    DTYPE: bfloat16
    # 64 for each of 8 GPUs.
    BATCH_SIZE: 512

paligemma-3b-big-vision:
  description: PaliGemma 3B fine-tuning, in nvidia/jax:gemma. Needs COCO captions and the checkpoint
  source: google-research/big_vision big_vision/configs/proj/paligemma/transfers
  framework: big-vision
  gpus: 8
  gpu: H100
  command: [python, -m, big_vision.trainers.proj.paligemma.train]
  options:
    config: /opt/big_vision/big_vision/configs/proj/paligemma/transfers/cococap.py
    # About 130 steps.
    total_epochs: 0.3
    log_training_steps: 5

gpt-2-small-levanter:
  description: GPT-2 small on random tokens
  source: stanford-crfm/levanter config/gpt2_small.yaml
  framework: levanter
  gpus: 8
  gpu: H100
  options:
    model.type: gpt2
    model.hidden_dim: 768
    model.num_layers: 12
    model.num_heads: 12
    model.max_seq_len: 1024
    data.vocab_size: 50257
    <<: &mixed {trainer.mp: "p=f32,c=bfloat16", trainer.train_batch_size: 64}

llama-2-7b-levanter:
  description: Llama 2 7B on random tokens and 8 GPUs
  source: stanford-crfm/levanter src/levanter/models/llama.py
  framework: levanter
  gpus: 8
  gpu: H100
  options:
    model.type: llama
    model.hidden_dim: 4096
    model.intermediate_dim: 11008
    model.num_layers: 32
    model.num_heads: 32
    model.num_kv_heads: 32
    model.max_seq_len: 2048
    data.vocab_size: 32000
    <<: *mixed
    trainer.train_batch_size: 32

# Levanter has since dropped these two models. Its 2024 version lacks the key that null leaves out.
mpt-125m-levanter:
  description: MPT 125M, in nvidia/jax:levanter of 2024. Downloads WikiText and a tokenizer
  source: stanford-crfm/levanter src/levanter/models/mpt.py, November 2024
  framework: levanter
  gpus: 8
  gpu: H100
  options:
    <<: [*mixed, &of_2024 {data.id: dlwh/wikitext_103_detokenized, trainer.distributed.initialize_jax_distributed: null}]
    model.type: mpt

backpack-170m-levanter:
  description: Backpack 170M, in nvidia/jax:levanter of 2024. Downloads WikiText and a tokenizer
  source: stanford-crfm/levanter config/backpack.yaml, November 2024
  framework: levanter
  gpus: 8
  gpu: H100
  options:
    <<: [*mixed, *of_2024]
    model.type: backpack
    model.hidden_dim: 768
    model.num_layers: 12
    model.num_heads: 12
    model.seq_len: 512
    model.num_senses: 16
