# DAPO on the base model Qwen2.5-32B, with FSDP and Ulysses on two A3 nodes, evaluated on AIME 2024.
name: qwen2.5-32b-dapo
extends: clusters/two-a3.yaml
placement: colocated
model: {path: /models/Qwen2.5-32B}
data: {path: /data/verl/dapo-math-17k.parquet, label_key: reward_model.ground_truth, max_prompt_tokens: 2048}
reward: dapo
rollout:
  devices_per_engine: 4
  memory_fraction: 0.9
  prompts_per_step: 128
  samples_per_prompt: 16
  max_response_tokens: 20480
  engine_args: {enable_chunked_prefill: true, max_num_batched_tokens: 22528}
train:
  backend: fsdp
  epochs: 1
  samples_per_update: 512  # 32 prompts
  max_tokens_per_device: 2816
  parallel: {context: 8}
  offload: {parameters: true, optimizer: true}
  optimizer: {lr: 1e-6, betas: [0.9, 0.999], warmup_steps: 10}
algorithm:
  name: dapo  # its length penalty grows over the last 4,096 tokens
  dual_clip: 10
  dynamic_sampling: {max_rounds: 30}  # 10 batches of 384 prompts
eval:
  every: 5
  top_p: 0.7
  data: {aime: /data/verl/aime-2024.parquet}
checkpoint: {every: 20}
tracking: {wandb: {project: DAPO-Qwen2.5-32B}}
secrets: [WANDB_API_KEY]
