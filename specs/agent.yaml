# A small model learns a task of two turns, on a laptop's CPU. The agent needs `pip install openai`.
extends: addition.yaml
name: agent
python_path: [specs/code]
rollout:
  agent: {function: running_sum.run}
  max_context_tokens: 256
reward: agent
