"""The checks of the rule `ascend-setting`: settings that vLLM-Ascend refuses, or that break training."""

import re
from itertools import islice
from typing import Any

from vime.spec.backends.engine_args import Setting, ascend_keys, engine_settings, vllm_version
from vime.spec.findings import nearest
from vime.spec.models import Job
from vime.spec.planning.layout import divisors
from vime.spec.rules.base import Problems, either, error, warning

_CONFIG = "additional_config"
_FINE_GRAINED = ("oproj", "olora", "lmhead", "embedding", "mlp")


class Switches:
    """vLLM-Ascend's settings, by their names in `additional_config`. A key there overrides its variable."""

    def __init__(self, job: Job) -> None:
        self.env, self.arguments, self.variables = job.env, engine_settings(job), ascend_keys(job)

    def __getitem__(self, name: str) -> Setting:
        """Looks up a setting. Its value is None if the spec does not set it."""
        if given := self.arguments.get(f"{_CONFIG}.{name}"):
            return given
        variable = self.variables.get(name)
        return Setting(f"env.{variable}", whole_number(self.env.get(variable or "", "")))


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r" *[-+]?[0-9]{1,18} *", text) else None


def ascend_problems(job: Job) -> Problems:
    if job.env or job.rollout.engine_args:
        switches = Switches(job)
        for check in (_variables, _weight_formats, _communication, _unusable_features, _sampling, _unknown_keys):
            yield from check(job, switches)


def _variables(job: Job, switches: Switches) -> Problems:
    for variable in ascend_keys(job).values():
        if variable in job.env and whole_number(job.env[variable]) is None:
            yield error(f"env.{variable}", f"vLLM-Ascend reads {variable} as a whole number", "write 1 or 0")
    version = vllm_version(job)
    if not re.fullmatch(rf"v?{re.escape(version)}(\.0)*", job.env.get("VLLM_VERSION", version).strip()):
        message = f"VLLM_VERSION makes vLLM-Ascend patch another vLLM than the job's, which is {version}"
        yield error("env.VLLM_VERSION", message, "remove it")


def _weight_formats(job: Job, switches: Switches) -> Problems:
    # `variable-value` checks the variable itself: a weight update reads it, whatever this key says.
    if (nz := switches["weight_nz_mode"]).value and not nz.key.startswith("env."):
        if job.is_colocated or nz.value == 2:
            yield error(nz.key, "weights in the NZ format cannot be updated or woken", "set weight_nz_mode to 0")
        else:
            message = "this weight_nz_mode converts only quantised weights, and a colocated engine refuses it"
            yield warning(nz.key, message, "set weight_nz_mode to 0")
    if (fused := switches["enable_fused_mc2"]).value and _has_experts(job):
        message = "fused MC2 keeps the experts in the NZ format, which is not safe to update"
        yield warning(fused.key, message, "set it to 0")
    if (cache := switches.arguments.get("kv_cache_dtype")) and cache.value not in ("auto", job.model.dtype):
        message = f"attention on an {job.cluster.hardware} takes a cache only in the model's {job.model.dtype}"
        yield error(cache.key, message, "remove it")
    if (balancer := switches["eplb_config.dynamic_eplb"]).value:
        is_allowed = job.env.get("DYNAMIC_EPLB", "").lower() in ("true", "1")
        report = warning if is_allowed or job.env.get("EXPERT_MAP_RECORD") == "true" else error
        message = "dynamic_eplb needs DYNAMIC_EPLB, and then moves experts away from where weight updates put them"
        yield report(balancer.key, message, "remove it")


def _communication(job: Job, switches: Switches) -> Problems:
    width = job.rollout.tensor_parallel
    holder = "an engine" if job.rollout.data_parallel == 1 else "a data-parallel rank"
    if (first := switches["enable_flashcomm1"]).value:
        if width == 1:
            yield error(first.key, f"FlashComm needs {holder} of several devices, and this has 1", "set it to 0")
        elif _has_experts(job) and not job.rollout.expert_parallel:
            message = "FlashComm needs expert parallelism for a model with experts"
            yield error(first.key, message, "set rollout.expert_parallel: true, or set it to 0")
    second, sizes = switches["enable_flashcomm2_parallel_size"], divisors(width)[:-1]
    if _count(second.value) and second.value not in sizes:
        message = f"FlashComm2's size must be below {holder}'s {width} devices, and divide them"
        yield error(second.key, message, f"set it to {either([0, *sizes])}")
    if switches["enable_mc2_hierarchy_comm"].value and (fused := switches["enable_fused_mc2"]).value:
        yield error(fused.key, "fused MC2 cannot be used with enable_mc2_hierarchy_comm", "set it to 0")
    if (most := switches["mega_moe_max_tokens"]).value is not None and not _count(most.value):
        yield error(most.key, "mega_moe_max_tokens must be a whole number from 1", "give a count, or remove it")


def _unusable_features(job: Job, switches: Switches) -> Problems:
    reasons = {
        "enable_kv_nz": "is only for latent attention on a decode server",
        "profiling_chunk_config.enabled": "needs an engine with pipeline stages",
        "enable_reduce_sample": "reports the log-probabilities of other tokens than those that it draws",
    }
    if not any(name.startswith("kv_transfer_config") for name in switches.arguments):
        for name in ("layer_sharding", "recompute_scheduler_enable"):
            reasons[name] = "needs separate prefill and decode servers"
    if job.runtime == "bundled":
        reasons["xlite_graph_config.enabled"] = "needs a worker of its own, and vime's takes its place"
    refused_at_any_size = ("oproj", "olora", *["embedding"] * (job.runtime == "bundled"))
    for part in _FINE_GRAINED:
        size = _count(switches[name := f"finegrained_tp_config.{part}_tensor_parallel_size"].value)
        is_dense = job.model.shape and not _has_experts(job)
        ranks = job.rollout.data_parallel
        if size and ranks > 1 and not is_dense and (size > 1 or part in refused_at_any_size):
            reasons[name] = "splits weights over data-parallel ranks, which vime's weight sync does not support"
        elif size > 1 or (size and (is_dense or part in refused_at_any_size)):
            reasons[name] = "needs a model with experts in a data-parallel engine"
    for name, reason in reasons.items():
        if (setting := switches[name]).value:
            yield error(setting.key, f"vLLM-Ascend's {name} {reason}", "remove it")


def _sampling(job: Job, switches: Switches) -> Problems:
    """Reports settings that bypass vime's sampler."""
    if job.runtime != "bundled":
        return
    invariant = Setting("env.VLLM_BATCH_INVARIANT", whole_number(job.env.get("VLLM_BATCH_INVARIANT", "")))
    for setting in (switches["enable_async_exponential"], invariant):
        if setting.value:
            name = setting.key.rpartition(".")[2]
            message = f"{name} replaces vime's sampler with one that draws request by request"
            yield warning(setting.key, message, "remove it")
    for name in ("speculative_config", "spec_method", "spec_model", "spec_tokens"):
        if (drafts := switches.arguments.get(name)) and drafts.value:
            if job.rollout.temperature == 1:
                yield warning(drafts.key, "speculative decoding bypasses vime's sampler", "remove it")
            else:
                message = "with speculative decoding, vLLM-Ascend reports log-probabilities from before the temperature"
                yield error(drafts.key, message, "remove it")


def _unknown_keys(job: Job, switches: Switches) -> Problems:
    if (config := switches.arguments.get(_CONFIG)) and not isinstance(config.value, dict):
        yield error(config.key, f"{_CONFIG} must be a map of keys", "write it as {enable_cpu_binding: false}")
    given = (name.split(".") for name in switches.arguments if name.startswith(f"{_CONFIG}."))
    for parts in islice((parts for parts in given if len(parts) == 2 and parts[1] not in switches.variables), 20):
        keys = {variable: key for key, variable in ascend_keys(job).items()}
        close = keys.get(parts[1]) or nearest(parts[1].replace("-", "_"), ascend_keys(job), 0.85)
        hint = f"did you mean {close}?" if close else "remove it"
        yield warning(switches[parts[1]].key, f"vLLM-Ascend would ignore {parts[1][:60]} in {_CONFIG}", hint)


def _has_experts(job: Job) -> bool:
    return bool(job.model.shape and job.model.shape.num_experts)


def _count(value: Any) -> int:
    return max(value, 0) if isinstance(value, int) else 0
