"""Bridge's model provider, set up from config.json, the job, the device and `backend_args`."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from vime.runtime.devices.base import MegatronAdapter
from vime.runtime.errors import JobError
from vime.runtime.trainers.megatron.architecture import architecture_settings
from vime.spec.models import Job
from vime.spec.rules.settings import ONLY_WITH_RECOMPUTE

REQUIRED = {
    "variable_seq_lengths": True,
    # With this, Megatron sums gradients over micro-batches and ranks instead of averaging them.
    "calculate_per_token_loss": True,
    # The trainer must compute the distribution that the engine sampled from, and no loss but GRPO's.
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_router_load_balancing_type": "none",
    "moe_aux_loss_coeff": 0.0,
    # Bridge numbers ungrouped experts from 0 on every rank, and so loads the wrong ones.
    "moe_grouped_gemm": True,
    # Without it, weights lack the marks that say they are sharded, and the gradient norm misses them.
    "perform_initialization": True,
    "should_pad_vocab": False,
}
DEFAULTS = {"moe_router_dtype": "fp32", "moe_token_dispatcher_type": "alltoall", "attention_softmax_in_fp32": True}
_OTHER_MODEL = re.compile(
    r"activation_func.*|glu_.*|rotary_.*|seq_len_interp.*|no_rope_freq|mrope_.*|qk_.*|softmax_.*|window_.*"
    r"|layernorm_zero.*|apply_(residual|query_key).*|attention_output_gate|multi_latent.*|experimental_.*"
    r"|(dsa|linear|mamba|mtp|hetero|hetereo|fp8|fp4|quant).*|is_hybrid_model"
    r"|moe_(shared|latent|layer_freq|z_loss|input_jitter|apply_probs|token_drop|expert_capacity|pad_expert).*"
    r"|moe_router_(topk_|num_groups|group_|score|enable|bias|force).*"
)
_BYPASSED = re.compile(
    r"virtual_.*|.*_vp_stage|hybrid_context.*|overlap_(p2p|moe).*|.*wgrad.*|.*cross_entropy.*|parallel_output"
    r"|.*init.*|.*_func|.*_spec|timers|seq_length|make_vocab.*|moe_use_legacy.*|transformer_impl|_.*"
    r"|pipeline_model_parallel_(layout|comm.*)|hierarchical_.*|tp_comm_.*|.*cuda_graph.*|.*inference.*"
    r"|flash_decode|enable_autocast|fp32_residual.*|hf_model_id|moe_per_layer_logging"
    r"|fine_grained_.*|offload_modules|min_offloaded.*"
)


def make_provider(bridge: Any, config: Any, job: Job, adapter: MegatronAdapter) -> Any:
    provider = bridge.to_megatron_provider(load_weights=False)
    derived = architecture_settings(config) | _job_settings(job) | REQUIRED
    derived["vocab_size"] += -config.vocab_size % job.train.parallel.tensor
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
    """Megatron checks its settings while it builds, with these errors."""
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
    if name not in vars(provider):
        nearest = difflib.get_close_matches(name, vars(provider), 1, cutoff=0)[0]
        raise JobError(f"{key} is not one of Megatron's settings; the nearest is {nearest}")
    if name in derived:
        raise JobError(f"{key} is set by vime, to {derived[name]}, from the spec and config.json; remove it")
    if _OTHER_MODEL.fullmatch(name):
        raise JobError(f"{key} would train another model than the engines run; remove it")
    if _BYPASSED.fullmatch(name):
        raise JobError(f"{key} belongs to a part of Megatron that vime does not use; remove it")
    if name.startswith("moe_") and not provider.num_moe_experts:
        raise JobError(f"{key} does nothing, since the model has no experts; remove it")
    if (needed := ONLY_WITH_RECOMPUTE.get(name)) and needed != provider.recompute_granularity:
        raise JobError(f"{key} does nothing unless train.recompute is {needed}")


def _parse(name: str, value: Any, provider: Any) -> Any:
    """A setting that the device added has no annotation, so its value is taken as it is."""
    kind: Any = next((field.type for field in dataclasses.fields(provider) if field.name == name), Any)
    if isinstance(kind, type) and issubclass(kind, Enum):
        if str(value) not in kind.__members__:
            raise JobError(f"train.backend_args.{name} is {value!r}, not one of {', '.join(kind.__members__)}")
        return kind[value]
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise JobError(f"train.backend_args.{name} is {value!r}: {error.errors()[0]['msg']}") from None
