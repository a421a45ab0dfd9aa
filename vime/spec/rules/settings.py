"""Rules on settings that a backend would ignore or cannot honour."""

from collections.abc import Iterator

from vime.spec.backends.backend_args import (
    DERIVED_BACKEND_ARGS,
    ONLY_WITH_RECOMPUTE,
    bypassed_part,
    is_refused_kernel_switch,
)
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS, argument_name
from vime.spec.families.limits import or_use
from vime.spec.models import Job
from vime.spec.models.base import Section
from vime.spec.models.rollout import VLLM_ONLY_KEYS
from vime.spec.rules.base import Problems, either, error, rule, warning

_DERIVED_DOCKER_FLAGS = {"--name", "--net", "--network", "--entrypoint", "--restart"}


def _changed_keys(section: Section, *names: str) -> Iterator[str]:
    return (name for name in names if getattr(section, name) != type(section).model_fields[name].default)


@rule("error")
def backend_setting(job: Job) -> Problems:
    """The chosen backend or hardware does not support a setting.

    The `transformers` engine runs on `cpu`, on one device, with no argument but `max_num_seqs`. `fsdp` takes only
    `context` in `train.parallel`, and only `full` or `none` for `train.recompute`. On `cpu`, `megatron` offloads its
    optimizer only in bfloat16.

    Fails: train.backend=fsdp; train.parallel.tensor=4
    Passes: train.backend=fsdp; train.parallel.tensor=1
    """
    if job.rollout.backend == "transformers":
        yield from _transformers_settings(job)
    train = job.train
    if train.backend == "fsdp":
        names = ("tensor", "pipeline", "expert", "expert_tensor", "first_stage_layers", "last_stage_layers")
        unusable = [*_changed_keys(train.parallel, *names)] or ["sequence"] * bool(train.parallel.sequence)
        if unusable:
            keys = [*(f"train.parallel.{name}" for name in unusable), "train.backend"]
            message = f"fsdp cannot honour train.parallel.{either(unusable)}"
            hint = "keep only `context` in train.parallel" + or_use(job, "train.backend", "megatron")
            yield error(keys, message, hint)
        if train.recompute == "selective":
            yield error("train.recompute", "fsdp has no selective recomputation", "use full or none")
        return
    if train.offload.optimizer and not job.hardware.is_ascend and job.model.dtype != "bfloat16":
        message = "on cpu, megatron offloads its optimizer only in bfloat16"
        yield error("train.offload.optimizer", message, "remove it, or set model.dtype: bfloat16")


def _transformers_settings(job: Job) -> Problems:
    rollout = job.rollout
    if job.hardware.is_ascend:
        yield error("rollout.backend", "the transformers engine runs only on cpu", "use vllm")
        return
    hint = "remove it" + or_use(job, "rollout.backend", "vllm")
    for name in _changed_keys(rollout, *VLLM_ONLY_KEYS):
        yield error(f"rollout.{name}", f"the transformers engine cannot honour rollout.{name}", hint)
    for name in rollout.engine_args:
        if name != "max_num_seqs":
            message = f"the transformers engine takes only max_num_seqs, not {name}"
            yield error(f"rollout.engine_args.{name}", message, hint)


@rule("error")
def derived_argument(job: Job) -> Problems:
    """`engine_args`, `backend_args` or `container.args` repeats something that vime derives.

    The layout, the rules and the weight sync rely on vime's value. Change the key that it comes from.

    Fails: rollout.engine_args.tensor_parallel_size=2
    Passes: rollout.devices_per_engine=2
    """
    for index, word in enumerate(job.container.args if job.container else ()):
        if (flag := word.partition("=")[0]) in _DERIVED_DOCKER_FLAGS:
            yield error(f"container.args.{index}", f"docker.sh decides {flag} itself", "remove it")
    for section, arguments, table in (
        ("rollout.engine_args", job.rollout.engine_args, DERIVED_ENGINE_ARGS),
        ("train.backend_args", job.train.backend_args, DERIVED_BACKEND_ARGS[job.train.backend]),
    ):
        spellings: dict[str, str] = {}
        for written in arguments:
            name = argument_name(written).removeprefix("no_")
            if name in table:
                hint = f"remove it, and set {table[name]}" if table[name] else "remove it; the runtime relies on it"
                yield error(f"{section}.{written}", f"vime derives {name}", hint)
            elif (first := spellings.setdefault(name, written)) != written:
                yield error(f"{section}.{written}", f"{first} and {written} are one argument", "keep one")
    for name, value in job.train.backend_args.items():
        if is_refused_kernel_switch(name, value):
            hint = "remove it; on Ascend, train.fused_kernels turns them on and off"
            yield error(f"train.backend_args.{name}", f"vime chooses the fused kernels, and cannot honour {name}", hint)


@rule("error", "warning")
def unused_setting(job: Job) -> Problems:
    """A setting would have no effect.

    It belongs to a feature that this job does not turn on. Turn that on, or remove the setting.

    Fails: model.reference=/models/Qwen3-4B-Base
    Passes: model.reference=/models/Qwen3-4B-Base; algorithm.kl_loss_coef=0.001
    """
    if job.upstream.args and job.runtime != "upstream":
        message = "upstream.args are flags for train.py, which this job does not run"
        yield error("upstream.args", message, "remove them, or set runtime: upstream")
    if job.upstream.path and job.runtime != "upstream":
        message = "upstream.path is where train.py lives, which this job does not run"
        yield error("upstream.path", message, "remove it, or set runtime: upstream")
    if job.rollout.generate_args and not _has_function_with_args(job):
        message = "no function would read rollout.generate_args"
        yield error("rollout.generate_args", message, "set rollout.generate, or remove them")
    if job.train.backend == "megatron" and job.runtime == "bundled":
        yield from _unused_megatron_args(job)
    if job.model.chat_template and job.data.chat_template is False and not job.rollout.generate:
        message = "no prompt goes through model.chat_template while data.chat_template is false"
        yield warning("model.chat_template", message, "remove one of the two")
    if not job.algorithm.kl_loss_coef:
        message, hint = "no reference model is loaded while kl_loss_coef is 0", "raise algorithm.kl_loss_coef"
        if job.model.reference != job.model.weights:
            yield warning("model.reference", message, f"{hint}, or remove model.reference")
        if job.train.offload.reference:
            yield warning("train.offload.reference", message, f"{hint}, or remove the offload")
    elif job.train.offload.reference and not job.loads_reference:
        message = "with LoRA the frozen weights are the reference, so no second model is loaded"
        yield warning("train.offload.reference", message, "remove the offload")
    if not job.hardware.is_ascend:
        if any(_changed_keys(job.cluster, "cann_path")):
            yield warning("cluster.cann_path", "CANN is not used on cpu", "remove cluster.cann_path")
        if job.container and job.container.npu_smi:
            yield warning("container.npu_smi", "npu-smi is not used on cpu", "remove container.npu_smi")


def _has_function_with_args(job: Job) -> bool:
    """Whether any of the user's functions is given `args`: generate, a reward, or dynamic sampling's filter."""
    sampling = job.algorithm.dynamic_sampling
    return bool(job.rollout.generate or job.reward_functions or (sampling and sampling.function))


def _unused_megatron_args(job: Job) -> Problems:
    for name in job.train.backend_args:
        key, shape = f"train.backend_args.{name}", job.model.shape
        if message := bypassed_part(name):
            yield error(key, message, "remove it")
        elif name.startswith("moe_") and shape and not shape.num_experts:
            yield error(key, f"{name} does nothing, since the model has no experts", "remove it")
        elif (needed := ONLY_WITH_RECOMPUTE.get(name)) and job.train.recompute != needed:
            message = f"{name} does nothing unless train.recompute is {needed}"
            yield error(key, message, f"remove it, or set train.recompute: {needed}")
