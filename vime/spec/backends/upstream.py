"""Facts about upstream vime's published images and their train.py."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture

IMAGES = {
    "a2": "quay.io/ascend/vime:0.3.0-a2-vllm0.22.1rc1",
    "a3": "quay.io/ascend/vime:0.3.0-a3-vllm0.22.1rc1",
}
SOURCE_FOLDER = "/root/vime"
MULTI_AGENT = "examples.multi_agent.rollout_with_multi_agents.generate_with_multi_agents"
MEMORY_MARGIN = 2 << 30  # bytes that a colocated trainer leaves free, as in the published jobs
REWARDS = ("math", "deepscaler", "dapo")

_FLAGS_OF_KEY = {
    "seed": "--seed --rollout-seed",
    "placement": "--colocate --vllm-enable-sleep-mode --no-vllm-enable-sleep-mode",
    "cluster": "--num-gpus-per-node",
    "output_root": "--save --wandb-dir",
    "checkpoint.every": "--save-interval",
    "model.path": "--hf-checkpoint --megatron-to-hf-mode --norm-epsilon --rotary-base",
    "model.weights": "--load --finetune --no-load-optim --no-load-rng --start-rollout-id",
    "model.reference": "--ref-load",
    "data.path": "--prompt-data",
    "data.prompt_key": "--input-key",
    "data.label_key": "--label-key",
    "data.chat_template": "--apply-chat-template --apply-chat-template-kwargs",
    "data.shuffle": "--rollout-shuffle",
    "data.max_prompt_tokens": "--rollout-max-prompt-len",
    "reward": "--rm-type --rm-url --custom-rm-path",
    "rollout.devices": "--rollout-num-gpus",
    "rollout.devices_per_engine": "--rollout-num-gpus-per-engine",
    "rollout.prompts_per_step": "--rollout-batch-size",
    "rollout.samples_per_prompt": "--n-samples-per-prompt",
    "rollout.max_response_tokens": "--rollout-max-response-len",
    "rollout.max_context_tokens": "--rollout-max-context-len --vllm-max-model-len",
    "rollout.temperature": "--rollout-temperature",
    "rollout.top_p": "--rollout-top-p",
    "rollout.memory_fraction": "--vllm-gpu-memory-utilization",
    "rollout.expert_parallel": "--vllm-enable-expert-parallel --no-vllm-enable-expert-parallel",
    "rollout.eager": "--vllm-enforce-eager --no-vllm-enforce-eager",
    "rollout.generate": "--custom-generate-function-path",
    "train.backend": "--train-backend",
    "train.devices": "--actor-num-nodes --actor-num-gpus-per-node",
    "train.steps": "--num-rollout",
    "train.epochs": "--num-epoch",
    "train.samples_per_update": "--global-batch-size --num-steps-per-rollout",
    "train.max_tokens_per_device": "--use-dynamic-batch-size --max-tokens-per-gpu --micro-batch-size --qkv-format",
    "train.recompute": "--recompute-granularity --recompute-method --recompute-num-layers",
    "train.parallel": "--tensor-model-parallel-size --pipeline-model-parallel-size --context-parallel-size "
    "--expert-model-parallel-size --expert-tensor-parallel-size --sequence-parallel --seq-length "
    "--decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers",
    "train.offload.optimizer": "--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d "
    "--use-precision-aware-optimizer",
    "train.optimizer": "--optimizer --lr --lr-decay-style --lr-warmup-iters --weight-decay --adam-beta1 "
    "--adam-beta2 --adam-eps --clip-grad",
    "algorithm": "--advantage-estimator --eps-clip --eps-clip-high --entropy-coef --use-kl-loss --kl-loss-coef "
    "--kl-loss-type --kl-coef --calculate-per-token-loss",
    "eval": "--eval-interval --eval-prompt-data --eval-input-key --eval-label-key --n-samples-per-eval-prompt "
    "--eval-temperature --eval-top-p --eval-max-response-len --skip-eval-before-train",
    "tracking": "--use-tensorboard --use-wandb --wandb-project --wandb-team --wandb-group --wandb-mode "
    "--disable-wandb-random-suffix",
    "secrets": "--wandb-key",
    # No key changes these.
    "": "--balance-data --attention-dropout --hidden-dropout --accumulate-allreduce-grads-in-fp32 "
    "--attention-softmax-in-fp32 --attention-backend --use-flash-attn",
}
_SHAPE_FLAGS = (
    "--num-layers --hidden-size --ffn-hidden-size --num-attention-heads --group-query-attention --num-query-groups "
    "--kv-channels --vocab-size --untie-embeddings-and-output-weights --swiglu --normalization "
    "--position-embedding-type --disable-bias-linear --add-qkv-bias --qk-layernorm --num-experts --moe-router-topk "
    "--moe-ffn-hidden-size --moe-layer-freq --moe-router-score-function --moe-token-dispatcher-type "
    "--moe-grouped-gemm --moe-router-dtype --moe-aux-loss-coeff"
)


def upstream_shape(job: Job) -> Architecture | None:
    """The model's shape, if vime can give train.py the flags for it. Otherwise `upstream.args` must have them."""
    shape = job.model.shape
    return shape if shape and shape.family.is_in_upstream else None


@cache
def derived_flags(has_shape: bool) -> Mapping[str, str]:
    """Maps each flag that vime sets to its spec key. Shape flags count only if vime knows the model's shape."""
    table = _FLAGS_OF_KEY | ({"model.architecture": _SHAPE_FLAGS} if has_shape else {})
    return {flag: key for key, flags in table.items() for flag in flags.split()}


def optional_flags(job: Job) -> dict[str, dict[str, Any]]:
    """The flags that vime sets only for a key that is not at its default, with their values, by that key.

    Until then `upstream.args` may hold them. True is a switch that is on, and a list is several words.
    """
    rollout, correction = job.rollout, job.algorithm.correction
    flags: dict[str, dict[str, Any]] = {}
    if rollout.top_k:
        flags["rollout.top_k"] = {"--rollout-top-k": rollout.top_k}
    if rollout.stop:
        flags["rollout.stop"] = {"--rollout-stop": list(rollout.stop)}
    if job.eval and job.eval.top_k != rollout.top_k:  # train.py has the same default
        flags["eval.top_k"] = {"--eval-top-k": job.eval.top_k or -1}
    if job.algorithm.advantage == "centered":
        flags["algorithm.advantage"] = {"--disable-grpo-std-normalization": True}
    if correction:
        flags["algorithm.correction"] = {
            "--use-tis": True,
            "--tis-clip": correction.high,
            "--tis-clip-low": correction.low,
        }
    return flags


@cache
def known_flags() -> Mapping[str, bool]:
    """Maps each flag of train.py to whether it takes a value."""
    lines = files("vime.spec.backends").joinpath("upstream_flags.txt").read_text(encoding="utf-8").splitlines()
    return {flag.rstrip("="): "=" in flag for line in lines if line.startswith("--") for flag in line.split()}


def without_row_slice(path: str) -> str:
    """Removes the row slice that train.py allows after a data file's name, as in `rows.jsonl@[:100]`."""
    return re.sub(r"@\[-?\d*:-?\d*\]$", "", path)


def flag_words(flag: str, values: list[str]) -> list[str]:
    """A flag with its values, as words. One value that argparse would take for a flag is joined to it with `=`."""
    is_dashed = len(values) == 1 and values[0].startswith("-") and not values[0][1:].replace(".", "").isdigit()
    return [f"{flag}={values[0]}"] if is_dashed else [flag, *values]


def flags_among(words: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    return ((index, word.partition("=")[0]) for index, word in enumerate(words) if word.startswith("--"))
