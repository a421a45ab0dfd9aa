"""Bridge's model provider, set up from config.json, the job, the device and `backend_args`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from vime.runtime.devices.base import MegatronAdapter
from vime.runtime.system.errors import JobError
from vime.runtime.trainers.megatron.hugging_face import HuggingFaceWeights
from vime.runtime.trainers.megatron.layers import mixed_layers
from vime.spec.backends.backend_args import (
    MEGATRON_REQUIRED,
    ONLY_WITH_RECOMPUTE,
    bypassed_part,
    changes_megatrons_model,
    config_override_hint,
)
from vime.spec.families.megatron import architecture_settings
from vime.spec.findings import nearest
from vime.spec.models import Job

DEFAULTS = {"moe_router_dtype": "fp32", "moe_token_dispatcher_type": "alltoall", "attention_softmax_in_fp32": True}


def make_provider(original: HuggingFaceWeights, job: Job, adapter: MegatronAdapter) -> Any:
    config, provider = original.config, original.bridge.to_megatron_provider(load_weights=False)
    derived = architecture_settings(original.shape, config) | _job_settings(job) | MEGATRON_REQUIRED
    derived["vocab_size"] += -config.vocab_size % job.train.parallel.tensor
    if "moe_layer_freq" in derived:
        derived["transformer_layer_spec"] = mixed_layers
    recompute = {"recompute_method": "uniform", "recompute_num_layers": 1}
    vars(provider).update(DEFAULTS | (recompute if job.train.recompute == "full" else {}) | derived)
    adapter.configure(provider)
    for name, value in job.train.backend_args.items():
        _check_name(name, provider, derived)
        setattr(provider, name, _parse(name, value, provider))
    if provider.num_moe_experts and job.train.parallel.tensor > 1 and not provider.sequence_parallel:
        raise JobError("a mixture of experts with train.parallel.tensor above 1 needs train.parallel.sequence")
    with refusing_bad_settings():
        provider.finalize()
    return provider


@contextmanager
def refusing_bad_settings() -> Iterator[None]:
    """Turns the errors of Megatron's own checks of its settings into a JobError."""
    try:
        yield
    except (AssertionError, ImportError, ValueError) as error:
        if not str(error):
            raise
        raise JobError(
            f"Megatron refuses these settings: {error}; check train.parallel and train.backend_args"
        ) from None


def _job_settings(job: Job) -> dict[str, Any]:
    parallel, dtype = job.train.parallel, getattr(torch, job.model.dtype)
    return {
        "tensor_model_parallel_size": parallel.tensor,
        "sequence_parallel": bool(parallel.sequence) and parallel.tensor > 1,
        "pipeline_model_parallel_size": parallel.pipeline,
        "num_layers_in_first_pipeline_stage": parallel.first_stage_layers,
        "num_layers_in_last_pipeline_stage": parallel.last_stage_layers,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor,
        "recompute_granularity": None if job.train.recompute == "none" else job.train.recompute,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "autocast_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
    }


def _check_name(name: str, provider: Any, derived: dict[str, Any]) -> None:
    key = f"train.backend_args.{name}"
    if changes_megatrons_model(name):
        raise JobError(f"{key} would change the model in the trainer alone; {config_override_hint(name)}")
    if name not in vars(provider):
        close = nearest(name, vars(provider), 0.8)
        raise JobError(f"{key} is not one of Megatron's settings; {f'did you mean {close}?' if close else 'remove it'}")
    if name in derived:
        raise JobError(f"{key} is set by vime, to {derived[name]}; remove it")
    if message := bypassed_part(name):
        raise JobError(f"{key}: {message}; remove it")
    if name.startswith("moe_") and not provider.num_moe_experts:
        raise JobError(f"{key} does nothing, since the model has no experts; remove it")
    if (needed := ONLY_WITH_RECOMPUTE.get(name)) and needed != provider.recompute_granularity:
        raise JobError(f"{key} does nothing unless train.recompute is {needed}; remove it, or set that")


def _parse(name: str, value: Any, provider: Any) -> Any:
    """Converts a value to its setting's type. A setting that the device added has no type, and takes any value."""
    kind: Any = next((field.type for field in dataclasses.fields(provider) if field.name == name), Any)
    if isinstance(kind, type) and issubclass(kind, Enum):
        if str(value) not in kind.__members__:
            raise JobError(f"train.backend_args.{name} is {value!r}, not one of {', '.join(kind.__members__)}")
        return kind[value]
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise JobError(f"train.backend_args.{name} is {value!r}: {error.errors()[0]['msg']}") from None
