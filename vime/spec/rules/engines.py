"""Rules on the engines' placement, parallelism and arguments."""

from collections.abc import Iterable
from itertools import accumulate, islice
from math import gcd

from vime.spec.backends.engine_args import (
    DERIVED_ENGINE_ARGS,
    argument_name,
    arguments_of_device,
    ascend_keys,
    engine_arguments,
    engine_settings,
    from_json,
    runs_pinned_vllm,
    vllm_arguments,
    vllm_version,
)
from vime.spec.backends.upstream import known_flags
from vime.spec.findings import nearest
from vime.spec.loading.other_names import key_for, missing_feature
from vime.spec.models import Job
from vime.spec.models.rollout import Rollout
from vime.spec.planning.layout import divisors, first_engine_slot
from vime.spec.rules.base import Problems, either, error, rule, warning
from vime.spec.rules.placement import colocated_devices
from vime.spec.rules.settings import backend_setting

_WIDTH = "rollout.devices_per_engine"


def _context(job: Job) -> int:
    """An engine's `max_model_len`."""
    return job.longest_context if job.runtime == "bundled" else job.rollout.max_context_tokens


def _widths(job: Job) -> dict[str, Iterable[int]]:
    return {_WIDTH: divisors(job.rollout.devices, job.hardware.max_devices_per_node)}


@rule("error", after=[backend_setting, colocated_devices])
def engine_placement(job: Job) -> Problems:
    """The rollout's devices do not make whole engines, each within one node.

    Devices are handed out in the order of the nodes, to the trainer first unless the roles are colocated.

    Fails: rollout={devices: 2, devices_per_engine: 4}
    Passes: rollout={devices: 4, devices_per_engine: 2}
    """
    devices, width, sizes = job.rollout.devices, job.rollout.devices_per_engine, job.cluster.node_sizes
    start = first_engine_slot(job)
    if width > max(sizes):
        message = f"an engine of {width} devices does not fit in a node of {max(sizes)}"
        yield error(_WIDTH, message, "an engine stays within one node", _widths(job))
    elif devices % width:
        message = f"the rollout's {devices} devices do not make whole engines of {width}"
        below = devices - devices % width
        counts = {} if job.is_colocated else {"rollout.devices": [n for n in (below, below + width) if n]}
        keys = ["rollout.devices", _WIDTH]
        yield error(keys, message, "make one a multiple of the other", _widths(job) | counts)
    elif edge := next((e for e in accumulate(sizes) if start < e < start + devices and (e - start) % width), 0):
        first = edge - (edge - start) % width
        message = f"an engine would take devices {first} to {first + width - 1}, but a node ends after {edge - 1}"
        hint = "choose a width that divides what the trainer leaves of each node"
        yield error([_WIDTH, "train.devices"], message, hint, _widths(job))


@rule("error", after=[backend_setting])
def engine_heads(job: Job) -> Problems:
    """The model cannot be split over an engine's devices.

    vLLM splits the query heads and the feed-forward blocks. It splits the key-value heads too, or repeats
    them if the devices are a multiple of them.

    Fails: model.path=Qwen/Qwen2.5-7B; placement=colocated; rollout.devices_per_engine=8
    Passes: model.path=Qwen/Qwen2.5-7B; placement=colocated; rollout.devices_per_engine=4
    """
    if not (shape := job.model.shape):
        return
    width, splits_experts = job.rollout.devices_per_engine, not job.rollout.expert_parallel
    sizes = {
        "attention heads": shape.num_attention_heads,
        "key-value heads": shape.num_key_value_heads if width % shape.num_key_value_heads else 0,
        "feed-forward columns": shape.intermediate_size if shape.has_dense_layers else 0,
        "columns in an expert": shape.expert_size if shape.count_sparse_layers() and splits_experts else 0,
    }
    for what, size in sizes.items():
        if size % width:
            message = f"the model's {size} {what} do not divide over an engine's {width} devices"
            yield error(_WIDTH, message, "choose a width that divides them", _widths(job))


@rule("error", after=[backend_setting])
def engine_experts(job: Job) -> Problems:
    """`rollout.expert_parallel` is on for a model without experts.

    vLLM exits at startup.

    Fails: rollout.expert_parallel=true
    Passes: rollout.expert_parallel=false
    """
    if job.rollout.expert_parallel and job.model.shape and not job.model.shape.num_experts:
        yield error("rollout.expert_parallel", "the model has no experts", "remove rollout.expert_parallel")


@rule("error")
def engine_batch(job: Job) -> Problems:
    """An engine's batch limits are invalid or too small.

    A batch needs a token for each of its sequences and, without chunked prefill, room for a whole
    context. vLLM exits at startup otherwise.

    Fails: rollout.engine_args={enable_chunked_prefill: false, max_num_batched_tokens: 2048}
    Passes: rollout.engine_args={enable_chunked_prefill: false, max_num_batched_tokens: 4096}
    """
    keys = {argument_name(name): f"rollout.engine_args.{name}" for name in job.rollout.engine_args}
    values = engine_arguments(job)
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        value = values.get(name, 1)
        # vLLM reads text such as 32k in the second.
        is_short_form = name != "max_num_seqs" and isinstance(value, str) and value[:1].isdigit()
        if not is_short_form and (type(value) is not int or value < 1):
            yield error(keys[name], f"{name} must be a whole number from 1", "give a count, or remove it")
    tokens, sequences = values.get("max_num_batched_tokens"), values.get("max_num_seqs")
    if not isinstance(tokens, int):
        return
    key, context = keys["max_num_batched_tokens"], _context(job)
    is_whole = values.get("enable_chunked_prefill") is False or values.get("no_enable_chunked_prefill") is True
    if is_whole and tokens < context:
        message = f"without chunked prefill, a batch of {tokens} tokens cannot hold a context of {context}"
        least = max(context, sequences if isinstance(sequences, int) else 0)
        yield error(key, message, f"raise it to {least}, or leave chunked prefill on")
    elif isinstance(sequences, int) and tokens < sequences:
        message = f"a batch of {tokens} tokens cannot hold {sequences} sequences"
        yield error(key, message, f"raise it to {sequences}, or lower max_num_seqs")


@rule("error", "warning", after=[backend_setting])
def engine_argument(job: Job) -> Problems:
    """`engine_args` has a name or a value that the pinned vLLM does not take.

    The engine would exit at startup. Dashes and underscores are the same, and an argument's inner keys go in
    a map or in JSON text. Under `runtime: upstream` an unknown name is a warning, since train.py ignores it
    and another image may have another vLLM.

    Fails: rollout.engine_args.swap_space=4
    Passes: rollout.engine_args.enable_prefix_caching=false
    """
    for written, value in islice(job.rollout.engine_args.items(), 200):
        key, name = f"rollout.engine_args.{written}", argument_name(written)
        if name.removeprefix("no_") in DERIVED_ENGINE_ARGS or _is_upstreams_own(job, name):
            continue
        if name in arguments_of_device(job):
            yield error(key, f"vime derives {name} on {job.cluster.hardware}", "remove it; the runtime relies on it")
        elif name not in vllm_arguments(job):
            report = error if job.runtime == "bundled" else warning
            yield report(key, f"vLLM {vllm_version(job)} has no argument {name[:60]}", _hint_for_unknown(job, name))
        elif fault := _value_fault(job, name, value):
            yield (error if runs_pinned_vllm(job) else warning)(key, *fault)


def _is_upstreams_own(job: Job, name: str) -> bool:
    flag = f"--vllm-{name.removeprefix('no_').replace('_', '-')}"
    return job.runtime == "upstream" and flag in known_flags()


def _hint_for_unknown(job: Job, name: str) -> str:
    outer, _, inner = name.partition(".")
    if inner and outer in vllm_arguments(job) and outer not in DERIVED_ENGINE_ARGS:
        return f"nest it: {outer}: {{{inner.replace('.', ': {')}: ...{'}' * name.count('.')}"
    if name in ascend_keys(job):
        return f"it is vLLM-Ascend's, and goes in additional_config: {{{name}: ...}}"
    if lacking := missing_feature(f"rollout.{name}"):
        return lacking
    if key := f"rollout.{name}" if name in Rollout.model_fields else key_for(f"rollout.{name}"):
        return f"remove it, and set {key}"
    close = nearest(outer, vllm_arguments(job), 0.9) or ""
    if (derived := close.removeprefix("no_")) in DERIVED_ENGINE_ARGS:
        source = DERIVED_ENGINE_ARGS[derived]
        return f"remove it, and set {source}" if source else "remove it"
    return f"did you mean {close}?" if close else "remove it; `vllm serve --help=all` lists the arguments"


def _value_fault(job: Job, name: str, value: object) -> tuple[str, str] | None:
    """Returns a message and a hint if vLLM would refuse this value."""
    choices = vllm_arguments(job)[name]
    if choices == ["true", "false"]:
        return None if isinstance(value, bool) else (f"{name} is a switch", "write true or false, without quotes")
    if choices and str(value) not in choices:
        return f"{name} takes {either(choices)}", "choose one of these, or remove it"
    if name.endswith("_config") and isinstance(text := from_json(value), str) and text.lstrip().startswith("{"):
        return f"{name} is not valid JSON", "write it as a YAML map, without quotes"
    return None


@rule("error", after=[engine_heads])
def engine_context_split(job: Job) -> Problems:
    """An engine cannot split its cache as `decode_context_parallel_size` asks.

    vLLM splits it only among the devices that would otherwise repeat a key-value head.

    Fails: rollout.engine_args.decode_context_parallel_size=2
    Passes: rollout.engine_args.decode_context_parallel_size=1
    """
    setting, shape = engine_settings(job).get("decode_context_parallel_size"), job.model.shape
    if not (setting and shape and isinstance(setting.value, int)):
        return
    width, heads = job.rollout.devices_per_engine, shape.num_key_value_heads
    sizes = divisors(gcd(width, shape.num_attention_heads // heads), max(width // heads, 1))
    if setting.value not in sizes:
        message = (
            f"an engine of {width} devices, with {heads} key-value heads, cannot split its cache {setting.value} ways"
        )
        yield error(setting.key, message, f"set it to {either(sizes)}")
