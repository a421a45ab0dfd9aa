"""The specs that `vime init` prints. Each passes lint unchanged."""

_ASCEND = """\
# One A2 node: four NPUs train and four generate. `vime show` prints every key, `vime plan` the layout.
name: my-job
output_root: /data/runs

cluster:
  hardware: a2                  # a2 or a2-32g (910B), or a3 (910C)

model:
  path: /models/Qwen3-4B        # a folder on the node, or a hub id

data:
  path: /data/train.jsonl       # rows with a `prompt` and a `label`
  # prompt_suffix: ' Put your final answer in \\boxed{}.'   # unless the prompts ask for that already
  chat_template: {enable_thinking: false}

reward: math                    # reads the last \\boxed{} of a response

rollout:
  devices_per_engine: 4
  max_response_tokens: 2048

train:
  steps: 200
  parallel: {tensor: 4}
"""

_MULTI_NODE = """\
# Two A2 nodes: the first trains and the second generates. `vime plan --suggest` lists other layouts.
name: my-job
output_root: /shared/runs       # the same storage on every node

cluster:
  hardware: a2
  host_memory: 1TiB
  nodes:                        # the first is the head
    - {name: npu-01, address: 192.0.2.1}
    - {name: npu-02, address: 192.0.2.2}

model:
  path: /models/Qwen3-30B-A3B

data:
  path: /data/train.jsonl       # rows with a `prompt` and a `label`
  # prompt_suffix: ' Put your final answer in \\boxed{}.'   # unless the prompts ask for that already

reward: deepscaler              # reads the \\boxed{} answer that follows </think>

rollout:
  devices_per_engine: 4
  max_response_tokens: 8192
  memory_fraction: 0.7          # of each device, for the weights and the KV cache

train:
  steps: 200
  max_tokens_per_device: 9216
  parallel: {tensor: 4, expert: 8}
  offload: {optimizer: true}
"""

_KUBERNETES = """\
# Two pods of eight A2 devices: the first trains and the second generates. Start it with `kubectl apply`.
name: my-job
output_root: /shared/runs

cluster:
  hardware: a2
  kubernetes:
    nodes: 2
    kind: volcano               # or job, or ascendjob
    volumes:
      /shared: {claim: my-claim}

container:
  image: registry.example.com/vime:a2   # built by docker/build.sh

model:
  path: /shared/models/Qwen3-4B

data:
  path: /shared/data/train.jsonl   # rows with a `prompt` and a `label`
  chat_template: {enable_thinking: false}

reward: math                    # reads the last \\boxed{} of a response

rollout:
  devices_per_engine: 4
  max_response_tokens: 2048

train:
  steps: 200
  parallel: {tensor: 4}
"""

_CPU = """\
# A small job for this machine's CPU. Start it with `vime run`.
name: my-job
placement: colocated

cluster:
  hardware: cpu
  devices_per_node: 1

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: train.jsonl             # rows such as {"prompt": "What is 12 + 30?", "label": "42"}
  max_prompt_tokens: 128

reward: last_number

rollout:
  prompts_per_step: 8
  max_response_tokens: 32

train:
  steps: 25
  max_tokens_per_device: 2048
  optimizer: {lr: 1e-5}
"""

STARTERS = {"ascend": _ASCEND, "multi-node": _MULTI_NODE, "kubernetes": _KUBERNETES, "cpu": _CPU}
