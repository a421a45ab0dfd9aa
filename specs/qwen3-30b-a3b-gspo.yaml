# GSPO on Qwen3-30B-A3B, a mixture of experts, on GSM8K: Megatron and two engines take turns on one A3 node.
name: qwen3-30b-a3b-gspo
output_root: /data/runs
cluster: {hardware: a3}
placement: colocated
model: {path: /models/Qwen3-30B-A3B-Instruct-2507}
data: {path: /data/verl/gsm8k/train.parquet, label_key: reward_model.ground_truth, max_prompt_tokens: 2048}
reward: gsm8k
rollout:
  devices_per_engine: 8
  memory_fraction: 0.7
  prompts_per_step: 32
  samples_per_prompt: 4
  max_response_tokens: 2048
train:
  steps: 15
  samples_per_update: 64  # 16 prompts. With one update a step, GSPO would equal GRPO
  max_tokens_per_device: 30720
  parallel: {tensor: 2, expert: 8}
  optimizer: {lr: 1e-6, weight_decay: 0.01, betas: [0.9, 0.999]}
algorithm: {name: gspo}
checkpoint: {every: 5}
env: {HCCL_OP_EXPANSION_MODE: AIV}
