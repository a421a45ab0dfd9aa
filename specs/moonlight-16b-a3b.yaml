# Moonlight, which has DeepSeek-V3's layers at 16B: Megatron and the engines take turns on one A2 node.
name: moonlight-16b-a3b
output_root: /data/runs
cluster: {hardware: a2}
placement: colocated
model:
  path: /models/Moonlight-16B-A3B-Instruct
  trust_remote_code: true  # its tokenizer is Python code in that folder
data:
  path: /data/dapo-math-17k/dapo-math-17k.jsonl
reward: math
rollout:
  devices_per_engine: 4
  expert_parallel: true
  prompts_per_step: 32
  samples_per_prompt: 8
  max_response_tokens: 4096
train:
  steps: 200
  parallel: {tensor: 2, expert: 8}
checkpoint: {every: 20}
