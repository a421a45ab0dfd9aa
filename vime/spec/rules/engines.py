"""Rules on the engines' placement, parallelism and arguments."""

from collections.abc import Iterable
from itertools import islice
from math import gcd

from vime.spec.backends.engine_args import (
    DERIVED_ENGINE_ARGS,
    argument_name,
    arguments_of_device,
    arguments_of_layout,
    ascend_keys,
    engine_arguments,
    engine_settings,
    from_json,
    max_num_seqs,
    runs_pinned_vllm,
    vllm_arguments,
    vllm_version,
)
from vime.spec.backends.upstream import known_flags
from vime.spec.families.limits import or_use
from vime.spec.findings import nearest
from vime.spec.loading.other_names import key_for, missing_feature
from vime.spec.models import Job
from vime.spec.models.rollout import Rollout
from vime.spec.planning import dispatch
from vime.spec.planning.layout import divisors, engine_devices_by_node
from vime.spec.rules.base import Problems, either, error, rule, warning
from vime.spec.rules.placement import colocated_devices
from vime.spec.rules.settings import backend_setting

_WIDTH, _RANKS = "rollout.devices_per_engine", "rollout.data_parallel"


def _context(job: Job) -> int:
    """An engine's `max_model_len`."""
    return job.longest_context if job.runtime == "bundled" else job.rollout.max_context_tokens


def _widths(job: Job) -> dict[str, Iterable[int]]:
    return {_WIDTH: divisors(job.rollout.devices)}


@rule("error", after=[backend_setting])
def engine_data_parallel(job: Job) -> Problems:
    """`rollout.data_parallel` does not divide an engine's devices, or the model has no experts.

    An engine's data-parallel ranks divide the experts among them, and each holds a copy of the other weights. Without
    experts, they would be the same as separate engines. Upstream's train.py is not given this key.

    Fails: rollout={devices_per_engine: 4, data_parallel: 2}
    Passes: rollout={devices_per_engine: 2, data_parallel: 1}
    """
    ranks, width, shape = job.rollout.data_parallel, job.rollout.devices_per_engine, job.model.shape
    if ranks == 1:
        return
    if job.runtime == "upstream":
        message = "upstream's train.py is not given rollout.data_parallel"
        yield error(_RANKS, message, "remove it" + or_use(job, "runtime", "bundled"))
    elif shape and not shape.count_sparse_layers():
        narrower = f", and set {_WIDTH} to {width // ranks} for as many separate engines" * (width % ranks == 0)
        yield error(_RANKS, "the model has no experts for data-parallel ranks to share", f"remove it{narrower}")
    elif width % ranks:
        message = f"an engine's {width} devices do not make {ranks} data-parallel ranks"
        hint = "devices_per_engine counts the devices of all ranks, so make it a multiple"
        yield error([_RANKS, _WIDTH], message, hint, {_RANKS: divisors(width)} | _widths(job))


@rule("error", "warning", after=[backend_setting, colocated_devices])
def engine_placement(job: Job) -> Problems:
    """The rollout's devices do not make whole engines, or an engine is split badly over nodes.

    Devices are assigned in the order of the nodes. Unless the job is colocated, the trainer gets the first ones. An
    engine that spans nodes needs the same number of devices on each. It is a warning if such an engine would fit in
    one node.

    Fails: rollout={devices: 2, devices_per_engine: 4}
    Passes: rollout={devices: 4, devices_per_engine: 2}
    """
    devices, width = job.rollout.devices, job.rollout.devices_per_engine
    if devices % width:
        message = f"the rollout's {devices} devices do not make whole engines of {width}"
        below = devices - devices % width
        counts = {} if job.is_colocated else {"rollout.devices": [n for n in (below, below + width) if n]}
        keys = [_WIDTH, "rollout.devices"] if width > max(job.cluster.node_sizes) else ["rollout.devices", _WIDTH]
        yield error(keys, message, "make one a multiple of the other", _widths(job) | counts)
    else:
        problems = (problem for shares in engine_devices_by_node(job) for problem in _split_problems(job, shares))
        yield from sorted(problems, key=lambda problem: problem.severity != "error")[:1]


def _split_problems(job: Job, shares: list[int]) -> Problems:
    """Checks one engine that spans nodes. `shares` has the number of its devices on each."""
    width, tensor, keys = job.rollout.devices_per_engine, job.rollout.tensor_parallel, [_WIDTH, "train.devices"]
    counts = shares if len(shares) <= 4 else [*shares[:2], "...", shares[-1]]
    split = f"an engine would take {' + '.join(map(str, counts))} devices of {len(shares)} nodes"
    within_nodes = "choose a width that divides what the trainer leaves of each node"
    if job.runtime == "upstream":
        yield error(keys, f"{split}, and upstream's engines stay within one", within_nodes, _widths(job))
    elif len(set(shares)) > 1:
        hint = f"{within_nodes}, or give the engines whole nodes"
        yield error(keys, f"{split}, and vLLM needs equally many on each", hint, _widths(job))
    elif width % job.rollout.data_parallel == 0 and tensor % shares[0] and shares[0] % tensor:
        message = f"{split}, which data-parallel ranks of {tensor} devices do not fill evenly"
        hint = "give each node whole ranks, or each rank whole nodes"
        yield error([_RANKS, _WIDTH], message, hint, {_RANKS: divisors(width)})
    elif width <= max(job.cluster.node_sizes):
        yield warning(keys, f"{split}, though it would fit in one; every token would cross the network", within_nodes)


@rule("error", after=[backend_setting, engine_data_parallel])
def engine_heads(job: Job) -> Problems:
    """The model cannot be split over an engine's devices.

    vLLM splits the query heads and the feed-forward blocks. It splits the key-value heads too, or repeats
    them if the devices are a multiple of them. With `data_parallel`, only the experts are split over all of
    an engine's devices, and the rest over those of one rank.

    Fails: model.path=Qwen/Qwen2.5-7B; placement=colocated; rollout.devices_per_engine=8
    Passes: model.path=Qwen/Qwen2.5-7B; placement=colocated; rollout.devices_per_engine=4
    """
    if not (shape := job.model.shape):
        return
    width, whole = job.rollout.tensor_parallel, job.rollout.devices_per_engine
    sizes = {
        "attention heads": shape.num_attention_heads,
        "key-value heads": shape.num_key_value_heads if width % shape.num_key_value_heads else 0,
        "feed-forward columns": shape.intermediate_size if shape.has_dense_layers else 0,
        "columns of shared experts": shape.shared_expert_size,
        "key heads of linear attention": shape.linear_attention.num_key_heads,
    }
    owner = "an engine's" if width == whole else "a data-parallel rank's"
    splits = [(what, size, width, owner) for what, size in sizes.items()]
    if shape.count_sparse_layers() and not job.rollout.expert_parallel:
        splits.append(("columns in an expert", shape.expert_size, whole, "an engine's"))
    elif shape.count_sparse_layers() and job.hardware.is_ascend:  # vLLM-Ascend gives each device equally many
        splits.append(("experts", shape.num_experts, whole, "an engine's"))
    ranks = {_RANKS: divisors(whole)} if shape.count_sparse_layers() else {}
    for what, size, devices, whose in splits:
        if size % devices:
            message = f"the model's {size} {what} do not divide over {whose} {devices} devices"
            yield error(_WIDTH, message, "choose a width that divides them", _widths(job) | ranks)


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
        elif name.removeprefix("no_") in arguments_of_layout(job):
            message = f"vime derives {name} for an engine with several nodes or data-parallel ranks"
            yield error(key, message, "remove it; the runtime relies on it")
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
    """An engine cannot split its KV cache as `decode_context_parallel_size` asks.

    vLLM splits it only among the devices that would otherwise repeat a key-value head.

    Fails: rollout.engine_args.decode_context_parallel_size=2
    Passes: rollout.engine_args.decode_context_parallel_size=1
    """
    setting, shape = engine_settings(job).get("decode_context_parallel_size"), job.model.shape
    if not (setting and shape and isinstance(setting.value, int)):
        return
    is_latent = shape.family.attention == "latent"  # all heads share one latent vector
    width, heads = job.rollout.tensor_parallel, 1 if is_latent else shape.num_key_value_heads
    sizes = divisors(gcd(width, shape.num_attention_heads // heads), max(width // heads, 1))
    if setting.value not in sizes:
        holder = "an engine" if job.rollout.data_parallel == 1 else "a data-parallel rank"
        message = (
            f"{holder} of {width} devices, with {heads} key-value heads, cannot split its cache {setting.value} ways"
        )
        yield error(setting.key, message, f"set it to {either(sizes)}")


@rule("warning", after=[engine_heads, engine_batch, engine_placement])
def dispatch_buffer(job: Job) -> Problems:
    """HCCL's buffer is too small for the tokens that an engine's devices send to each other's experts.

    vLLM-Ascend's fused dispatch then fails, at startup or in the first full batch. A larger `HCCL_BUFFSIZE` takes
    memory in each of the trainer's process groups too, so it is better to lower `max_num_seqs`.

    Fails: model.path=Qwen/Qwen3-30B-A3B; cluster.hardware=a3; train.devices=8; train.offload.optimizer=true;
        train.parallel.expert=8; rollout={devices: 8, devices_per_engine: 8, data_parallel: 8, expert_parallel: true}
    Passes: model.path=Qwen/Qwen3-30B-A3B; cluster.hardware=a3; train.devices=8; train.offload.optimizer=true;
        train.parallel.expert=8; rollout={devices: 8, devices_per_engine: 8, data_parallel: 4, expert_parallel: true}
    """
    needed, size, sequences = dispatch.needed_megabytes(job), dispatch.buffer_megabytes(job), max_num_seqs(job)
    if needed > size:
        fewer = (count for count in (256, 192, 128, 96, 64, 32, 16, 8) if dispatch.needed_megabytes(job, count) <= size)
        fixes = [f"set rollout.engine_args.max_num_seqs to {count}" for count in islice(fewer, 1)]
        fixes.append(f"set env.{dispatch.BUFFER_VARIABLE} to {needed}")
        message = f"dispatching {sequences} sequences to the experts needs {needed} MB, and HCCL's buffer has {size}"
        keys = [f"env.{dispatch.BUFFER_VARIABLE}", "rollout.engine_args.max_num_seqs", _RANKS, _WIDTH]
        yield warning(keys, message, ", or ".join(fixes))
