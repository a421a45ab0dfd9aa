# Qwen3-0.6B adds with a calculator, on a CPU.
extends: addition.yaml
name: tools
model: {path: Qwen/Qwen3-0.6B}
data: {chat_template: {enable_thinking: false}}
python_path: [specs/code]
rollout:
  tools: [calculator.calculate]
  max_turns: 3
  max_response_tokens: 96
  max_context_tokens: 768
