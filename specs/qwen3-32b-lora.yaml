# Qwen3-32B with LoRA on one A2 node. Only the adapters have an optimizer, so nothing has to live on the host.
name: qwen3-32b-lora
output_root: /data/runs
cluster: {hardware: a2}
placement: colocated
model: {path: /models/Qwen3-32B}
data: {path: /data/dapo-math-17k/dapo-math-17k.jsonl}
reward: deepscaler
rollout:
  devices_per_engine: 4
  memory_fraction: 0.8
  prompts_per_step: 16
  samples_per_prompt: 8
  max_response_tokens: 8192
train:
  steps: 200
  lora: {rank: 32, alpha: 64}
  optimizer: {lr: 1e-5}
  max_tokens_per_device: 9216
  parallel: {tensor: 4}
algorithm: {kl_loss_coef: 0.001}  # the frozen weights are the reference, so no second model is loaded
checkpoint: {every: 10}
