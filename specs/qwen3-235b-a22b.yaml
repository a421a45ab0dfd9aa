# Qwen3-235B-A22B on sixteen A2 nodes. Megatron and the engines take turns, and each engine spans four nodes.
name: qwen3-235b-a22b
extends: clusters/sixteen-a2.yaml
placement: colocated
model: {path: /models/Qwen3-235B-A22B}
data: {path: /data/dapo-math-17k/dapo-math-17k.jsonl}
reward: deepscaler
rollout:
  devices_per_engine: 32
  data_parallel: 8  # 4 devices to a rank, one for each key-value head
  expert_parallel: true
  memory_fraction: 0.7
  prompts_per_step: 64
  samples_per_prompt: 8
  max_response_tokens: 8192
train:
  steps: 200
  max_tokens_per_device: 9216
  parallel: {tensor: 4, pipeline: 8, expert: 16, first_stage_layers: 11, last_stage_layers: 11}
checkpoint: {every: 20}
