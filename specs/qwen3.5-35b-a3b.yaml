# Qwen3.5-35B-A3B, with linear attention, on text: FSDP and the engines take turns on two A3 nodes.
name: qwen3.5-35b-a3b
extends: clusters/two-a3.yaml
placement: colocated
model: {path: /models/Qwen3.5-35B-A3B}
data: {path: /data/dapo-math-17k/dapo-math-17k.jsonl}
reward: deepscaler
rollout:
  devices_per_engine: 4
  expert_parallel: true
  prompts_per_step: 32
  samples_per_prompt: 8
  max_response_tokens: 8192
train:
  backend: fsdp
  steps: 200
  max_tokens_per_device: 9216
checkpoint: {every: 20}
