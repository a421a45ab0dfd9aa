"""Derives the on-device miniature: the job's hardware, layout and settings, with a tiny random model."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vime.rehearsal import stand_ins
from vime.rehearsal.miniature import Miniature
from vime.rehearsal.on_device.hook import FUNCTION
from vime.rehearsal.shrink import shrink
from vime.rehearsal.stand_ins import keep_to_this_machine
from vime.rehearsal.tiny_model import use_tiny_model
from vime.runtime.doctor.network import has_address
from vime.runtime.system.errors import JobError
from vime.spec.backends.engine_args import engine_arguments
from vime.spec.models import Job
from vime.spec.models.defaults import with_values
from vime.spec.planning.layout import NodeLayout, devices_per_replica, nodes_of

_PROMPT_LENGTHS = (9, 30, 61, 120)  # the last one's responses reach a second block of vLLM's cache
_SAMPLES_PER_PROMPT, _RESPONSE_TOKENS, _CONTEXT_TOKENS = 4, 32, 256
_HEAD_DIM = 128  # as in the real models, so that an NPU picks the same kernels
_OTHER_HEADS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64} | dict.fromkeys(
    ("qk_nope_head_dim", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim"), _HEAD_DIM
)
_WIDTH, _WIDTH_FOR_DISPATCH = 512, 1024  # an A3 sends no narrower token to another device's experts
_CACHE_BLOCKS = 256  # or two layers would share the memory meant for dozens
_SMALLEST_BLOCK = 16  # tokens
_REAL_MODELS_ENGINE_ARGS = {"speculative_config", "quantization", "tokenizer", "hf_overrides", "hf_config_path"}
# The kinds of parallelism in the order in which they are dropped, each with its related keys.
_SPLITS: dict[str, dict[str, Any]] = {
    "context": {},
    "pipeline": {"first_stage_layers": None, "last_stage_layers": None},
    "expert_tensor": {},
    "expert": {},
    "tensor": {"sequence": False},
}


def derive(job: Job, folder: Path) -> Miniature:
    mini = _on_this_node(job, folder)
    _use_made_up_task(mini)
    _use_comparable_algorithm(mini)
    use_tiny_model(mini, _model_settings(mini.job), tries_tokenizer=False)
    _keep_engine_args(mini)
    return mini


def derive_with_inputs(job: Job, folder: Path, calls_urls: bool, replies: Path | None = None) -> Miniature:
    """Derives a miniature with the job's own tokenizer, data, reward and hooks, as a CPU rehearsal has."""
    mini = _on_this_node(job, folder)
    stand_ins.use_data(mini, calls_urls)
    stand_ins.wrap_generation(mini, replies)
    use_tiny_model(mini, _model_settings(mini.job))
    _keep_engine_args(mini)
    return mini


def _on_this_node(job: Job, folder: Path) -> Miniature:
    node = _this_node(job)
    mini = _shrunk_to_fit(job, folder, len(node.devices))
    _place_on(mini, node)
    keep_to_this_machine(mini)
    return mini


def _model_settings(job: Job) -> dict[str, Any]:
    width = _WIDTH_FOR_DISPATCH if job.rollout.expert_parallel else _WIDTH
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": width // _HEAD_DIM}
    # Saved in the job's precision, so that a trainer with fp32 masters starts where one without does.
    return sizes | _OTHER_HEADS | {"head_dim": _HEAD_DIM, "initializer_range": 0.02, "dtype": job.model.dtype}


def _this_node(job: Job) -> NodeLayout:
    """Finds this host among the job's nodes. The result has no address if none matches, as under Slurm."""
    nodes = nodes_of(job)
    if node := next((node for node in nodes if has_address(node.address)), None):
        return node
    if len({node.devices for node in nodes}) > 1:
        raise JobError(
            "the job's nodes give different devices, and this host has the address of none of them; "
            "run this on one of the nodes, or correct cluster.nodes"
        )
    return NodeLayout(name="local", devices=nodes[0].devices)


def _shrunk_to_fit(job: Job, folder: Path, num_devices: int) -> Miniature:
    for smaller in _ever_smaller(job):
        shrink(mini := Miniature(smaller, folder))
        if mini.changes["cluster"]["devices_per_node"] <= num_devices:
            if smaller is not job:
                mini.table.unknown["parallelism"] = f"what did not fit on this node's {num_devices} devices"
            return mini
    raise JobError(
        "this node gives one device, and a decoupled job needs two; to try that device, add --set placement=colocated"
    )


def _ever_smaller(job: Job) -> Iterator[Job]:
    yield job
    yield (job := with_values(job, {"rollout.devices": job.rollout.devices_per_engine}))
    for name, others in _SPLITS.items():
        yield with_values(job, {"train.devices": devices_per_replica(job)})
        job = with_values(job, {f"train.parallel.{key}": value for key, value in (others | {name: 1}).items()})
    yield (job := with_values(job, {"train.devices": 1}))
    if (ranks := job.rollout.data_parallel) > 1:  # one device for each rank
        yield with_values(job, {"rollout.devices": ranks, "rollout.devices_per_engine": ranks})
    narrow = {"devices": 1, "devices_per_engine": 1, "data_parallel": 1, "expert_parallel": False}
    yield with_values(job, {f"rollout.{name}": value for name, value in narrow.items()})


def _place_on(mini: Miniature, node: NodeLayout) -> None:
    devices = list(node.devices[: mini.changes["cluster"]["devices_per_node"]])
    kept = mini.job.cluster.model_dump(mode="json", include={"hardware", "cann_path"})
    nodes = [node.model_dump(exclude={"devices"}, exclude_none=True)] if node.address else None
    mini.changes |= {
        "cluster": kept | {"devices": devices, "nodes": nodes, "dashboard": False},
        "container": False,  # for a job that has one, this process is in it
    }


def _use_made_up_task(mini: Miniature) -> None:
    """Uses synthetic prompts and rewards, so that no user data can reach the report."""
    letters, path = random.Random(0), mini.folder / "prompts.jsonl"
    prompts = ["".join(letters.choices(string.ascii_letters, k=length)) for length in _PROMPT_LENGTHS]
    path.write_text("".join(json.dumps({"prompt": prompt, "label": "0"}) + "\n" for prompt in prompts))
    sampling = {
        "samples_per_prompt": _SAMPLES_PER_PROMPT,
        "max_response_tokens": _RESPONSE_TOKENS,
        # The tolerances hold near 1, and for a distribution that is not cut.
        "temperature": 1.0 if mini.job.rollout.temperature == 1 else 0.8,
        "top_p": 1.0,
        "top_k": 0,
    }
    mini.changes |= {f"rollout.{key}": value for key, value in sampling.items()} | {
        "data": {"path": str(path), "chat_template": False, "max_prompt_tokens": max(_PROMPT_LENGTHS)},
        "reward": "exact",
        "rollout.stop": [],
        "rollout.generate": FUNCTION,
        **dict.fromkeys(("rollout.tools", "rollout.max_turns", "rollout.agent")),
        "rollout.generate_args": {"samples_file": str(mini.folder / "samples.jsonl")},
        "rollout.prompts_per_step": len(prompts),
        "rollout.max_context_tokens": _CONTEXT_TOKENS,
        "train.steps": 1,
        "lint.ignore": ["single-update"],  # one update is what the CPU repeats
        "train.samples_per_update": len(prompts) * _SAMPLES_PER_PROMPT,
        "train.optimizer.eps": None,
        "train.optimizer.warmup_steps": 0,
        "checkpoint": {"every": 1},
        "eval": sampling | {"every": 1, "at_start": False, "data": {"after": str(path)}},
        "python_path": [],
        "tracking": {},
    }
    mini.changes = {key: value for key, value in mini.changes.items() if not key.startswith("eval.")}


def _use_comparable_algorithm(mini: Miniature) -> None:
    """Keeps the built-in loss, which the device computes. The CPU must be able to repeat the update within rounding."""
    algorithm = mini.job.algorithm
    stand_ins.use_built_in_algorithm(mini, dict.fromkeys(algorithm.functions, "the job's own function"))
    on_driver = ("algorithm.dynamic_sampling", "algorithm.overlong")
    mini.changes = {key: value for key, value in mini.changes.items() if not key.startswith(on_driver)}
    # Rounding would move a product of ratios, or a weight at a mask's limit, too far.
    mini.changes |= dict.fromkeys(on_driver, False) | {"algorithm.correction": bool(algorithm.correction)}


def _keep_engine_args(mini: Miniature) -> None:
    written = engine_arguments(mini.job)
    kept = {name: value for name, value in written.items() if name not in _REAL_MODELS_ENGINE_ARGS}
    if left_out := sorted(written.keys() - kept.keys()):
        mini.table.unknown["engine_args"] = f"{', '.join(left_out)}, which need the real model"
    if mini.job.rollout.backend == "vllm":
        kept["num_gpu_blocks_override"] = _CACHE_BLOCKS + mini.value("rollout.max_context_tokens") // _SMALLEST_BLOCK
    mini.changes["rollout.engine_args"] = kept
