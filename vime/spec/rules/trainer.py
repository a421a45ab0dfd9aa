"""Rules on `train.parallel`."""

from collections.abc import Iterable
from itertools import accumulate, takewhile
from math import prod

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import divisors, stage_layers, uneven_ends
from vime.spec.rules.base import Problems, error, rule, warning
from vime.spec.rules.placement import too_few_devices
from vime.spec.rules.settings import backend_setting

MAX_EXPERTS_PER_NPU = 128


def _keys(*names: str) -> list[str]:
    return [f"train.parallel.{name}" for name in names]


def _tries(job: Job, keys: Iterable[str]) -> dict[str, Iterable[int]]:
    return dict.fromkeys(keys, divisors(job.train.devices))


def _megatron_shape(job: Job) -> Architecture | None:
    return job.model.shape if job.train.backend == "megatron" else None


def _indivisible_devices(job: Job, *names: str) -> Problems:
    devices, degrees = job.train.devices, {name: getattr(job.train.parallel, name) for name in names}
    product = prod(degrees.values())
    if devices % product:
        # A degree that does not divide the devices by itself is the likeliest mistake.
        suspects = sorted((n for n in reversed(names) if degrees[n] > 1), key=lambda n: devices % degrees[n] == 0)
        factors = " x ".join(f"{name} {degree}" for name, degree in degrees.items())
        message = f"{factors} = {product} does not divide the trainer's {devices} devices"
        tries = _tries(job, _keys(*suspects)) | {"train.devices": range(product, 9 * product, product)}
        yield error([*_keys(*suspects), "train.devices"], message, "make the product divide them", tries)


@rule("error", after=[backend_setting, too_few_devices])
def trainer_devices(job: Job) -> Problems:
    """tensor x pipeline x context does not divide the trainer's devices.

    That product is one copy of the model, and the devices must make whole copies.

    Fails: train.parallel={tensor: 4, pipeline: 4}
    Passes: train.parallel={tensor: 2, pipeline: 2}
    """
    return _indivisible_devices(job, "tensor", "context", "pipeline")


@rule("error", after=[backend_setting])
def trainer_heads(job: Job) -> Problems:
    """The heads or the feed-forward width cannot be divided among the ranks that share a layer.

    Megatron splits query heads, key-value heads and the feed-forward block by `tensor`. Only its newest versions can
    repeat key-value heads, and that is not known to work on Ascend. `fsdp` splits query heads, and the heads of
    linear attention, by `context`.

    Fails: cluster.devices_per_node=7; train.devices=3; train.parallel.tensor=3
    Passes: cluster.devices_per_node=7; train.devices=3; train.parallel.tensor=1
    """
    if not (shape := job.model.shape):
        return
    name, sizes = "context", {"attention heads": shape.num_attention_heads}
    sizes["key heads of linear attention"] = shape.linear_attention.num_key_heads
    if job.train.backend == "megatron":
        name = "tensor"
        sizes["columns of shared experts"] = shape.shared_expert_size
        sizes["key-value heads"] = shape.num_key_value_heads
        sizes["feed-forward columns"] = shape.intermediate_size if shape.has_dense_layers else 0
    degree = getattr(job.train.parallel, name)
    for what, size in sizes.items():
        if size % degree:
            message = f"the model's {size} {what} do not divide over {name} {degree}"
            yield error(_keys(name), message, "choose a degree that divides them", _tries(job, _keys(name)))


@rule("error", after=[backend_setting])
def pipeline_stages(job: Job) -> Problems:
    """The layers cannot be divided among the pipeline stages.

    The first and last stage may have their own counts. The other stages share the rest equally, with at least one
    layer each. If there is no other stage, the two counts must add up to all layers.

    Fails: train.parallel={tensor: 2, pipeline: 2, first_stage_layers: 11, last_stage_layers: 13}
    Passes: train.parallel={tensor: 2, pipeline: 2, first_stage_layers: 17, last_stage_layers: 19}
    """
    parallel, shape = job.train.parallel, job.model.shape
    ends = {name: n for name in ("first_stage_layers", "last_stage_layers") if (n := getattr(parallel, name))}
    if ends and parallel.pipeline == 1:
        message = f"{next(iter(ends))} is set, but there is only one stage"
        yield error(_keys(*ends), message, "remove it, or raise train.parallel.pipeline")
    elif shape and not stage_layers(job, layers := shape.num_hidden_layers):
        left, stages = layers - sum(ends.values()), parallel.pipeline - len(ends)
        message = f"the model's {layers} layers do not divide over {stages} stages"
        if ends:
            given = " and ".join(f"{name} {count}" for name, count in ends.items())
            message = f"of the model's {layers} layers, {given} leave {left} for the other {stages} stages"
            if not stages:
                message = f"{given} make {layers - left} layers, but the model has {layers}"
        if uneven := uneven_ends(layers, parallel.pipeline):
            hint = "set first_stage_layers: {} and last_stage_layers: {}".format(*uneven)
        else:
            hint = f"use at most {layers} stages"
        yield error(_keys(*ends, "pipeline"), message, hint, {} if ends else _tries(job, _keys("pipeline")))


@rule("error", after=[backend_setting])
def expert_split(job: Job) -> Problems:
    """The experts cannot be spread as `expert` and `expert_tensor` say.

    A dense model has no experts. Each device must get the same number of them. On an NPU, the fused operators take at
    most 128 experts, and need bfloat16.

    Fails: train.parallel.expert=2
    Passes: train.parallel.expert=1
    """
    if not (shape := _megatron_shape(job)):
        return
    parallel, experts, keys = job.train.parallel, shape.num_experts, _keys("expert")
    if not shape.count_sparse_layers():
        for name in ("expert", "expert_tensor"):
            if (degree := getattr(parallel, name)) > 1:
                yield error(_keys(name), f"{name} is {degree}, but the model has no experts", "remove it")
        return
    if experts % parallel.expert:
        message = f"the model's {experts} experts do not divide over expert {parallel.expert}"
        yield error(keys, message, "choose a degree that divides them", _tries(job, keys))
    elif job.hardware.is_ascend and experts // parallel.expert > MAX_EXPERTS_PER_NPU:
        message = f"an NPU would hold {experts // parallel.expert} experts, of at most {MAX_EXPERTS_PER_NPU}"
        yield error(keys, message, "raise train.parallel.expert", _tries(job, keys))
    if shape.expert_size % parallel.expert_tensor:
        keys = _keys("expert_tensor")
        message = f"an expert's {shape.expert_size} columns do not divide over {parallel.expert_tensor} devices"
        yield error(keys, message, "choose a degree that divides them", _tries(job, keys))
    if parallel.expert > 1 and job.hardware.is_ascend and job.model.dtype != "bfloat16":
        yield error("model.dtype", "expert parallelism runs only in bfloat16", "remove model.dtype")


@rule("error", after=[trainer_devices, expert_split])
def expert_devices(job: Job) -> Problems:
    """expert x expert_tensor x pipeline does not divide the trainer's devices.

    The experts have their own parallel groups over the same devices. `tensor` and `context` do not count there, so
    `expert` may be larger than the data parallelism.

    Fails: model.path=Qwen/Qwen3-30B-A3B; train.offload.optimizer=true; placement=colocated;
        train.parallel={expert: 8, pipeline: 2}
    Passes: model.path=Qwen/Qwen3-30B-A3B; train.offload.optimizer=true; placement=colocated;
        train.parallel={expert: 4, pipeline: 2}
    """
    return _indivisible_devices(job, "pipeline", "expert_tensor", "expert")


@rule("error", "warning", after=[backend_setting])
def sequence_parallel(job: Job) -> Problems:
    """Sequence parallelism does not match tensor parallelism.

    Megatron refuses sequence parallelism without tensor parallelism; upstream's train.py switches it off. A model
    with experts needs it whenever `tensor` is above 1, and without it Megatron fails only after the first rollout.
    The default, `auto`, is always right.

    Fails: train.parallel={tensor: 1, sequence: true}
    Passes: train.parallel={tensor: 1, sequence: auto}
    """
    parallel, shape, hint = job.train.parallel, _megatron_shape(job), "remove train.parallel.sequence"
    if parallel.sequence and parallel.tensor == 1:
        report = warning if job.runtime == "upstream" else error
        yield report(_keys("sequence"), "sequence parallelism needs tensor above 1", hint)
    if shape and shape.count_sparse_layers() and parallel.tensor > 1 and not parallel.sequence:
        message = f"a model with experts needs sequence parallelism at tensor {parallel.tensor}"
        yield error(_keys("sequence"), message, hint)


@rule("warning", after=[trainer_devices, trainer_heads])
def tensor_across_nodes(job: Job) -> Problems:
    """A tensor-parallel group spans two nodes.

    Its ranks communicate several times in every layer, and the network between nodes is far slower than the
    links inside one.

    Fails: cluster={devices_per_node: 6, slurm: {nodes: 2}}; placement=colocated; rollout.devices_per_engine=2
    Passes: cluster={devices_per_node: 8, slurm: {nodes: 2}}; placement=colocated
    """
    tensor = job.train.parallel.tensor
    edges = takewhile(lambda edge: edge < job.train.devices, accumulate(job.cluster.node_sizes))
    if tensor > 1 and (edge := next((edge for edge in edges if edge % tensor), None)):
        message = f"a group of tensor {tensor} spans two nodes, since a node ends after {edge} devices"
        yield warning(_keys("tensor"), message, "choose a degree that divides a node's devices")
