"""Imports the layout and the arguments of verl's inference engines."""

import operator

from vime.importers.options import computed, import_top_k, is_number, typed
from vime.importers.verl.overrides import ROLLOUT, Overrides, hydra_list
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS

_PROMPTS = "data.max_prompt_tokens"
_ENGINE_ARGUMENTS = ("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching")


def import_engines(options: Overrides) -> None:
    _layout(options)
    import_top_k(options, f"{ROLLOUT}.top_k", "rollout.top_k")
    padded, longest = options.value(name := f"{ROLLOUT}.prompt_length", _PROMPTS), options.draft.settings.get(_PROMPTS)
    if is_number(padded) and is_number(longest) and padded < longest:
        options.refuse(name, "it is below data.max_prompt_length, and vime cuts no prompt")
    _arguments(options)


def _layout(options: Overrides) -> None:
    draft, key = options.draft, "rollout.devices_per_engine"
    tensor = options.value(name := f"{ROLLOUT}.tensor_model_parallel_size", key, 2)
    data = options.copy(f"{ROLLOUT}.data_parallel_size", "rollout.data_parallel", 1)
    devices = tensor if data == 1 else computed("an engine's devices", operator.mul, tensor, data)
    draft.set(key, devices, options.if_default(name) if data == 1 else f"tensor x data: {tensor} x {data}")
    key = "rollout.expert_parallel"
    is_asked = options.value(f"{ROLLOUT}.engine_kwargs.vllm.enable_expert_parallel", key) is True
    draft.set(key, options.value(f"{ROLLOUT}.expert_parallel_size", key, 1) != 1 or is_asked)


def _arguments(options: Overrides) -> None:
    draft, key, prefix = options.draft, "rollout.engine_args", f"{ROLLOUT}.engine_kwargs.vllm."
    options.drop("it is for images", f"{prefix}*mm_*")
    arguments = {
        name: options.value(f"{ROLLOUT}.{name}", key) for name in _ENGINE_ARGUMENTS if f"{ROLLOUT}.{name}" in options
    }
    for override in options.unread():
        name, *inner = override.removeprefix(prefix).split(".")
        if override.startswith(prefix) and name not in DERIVED_ENGINE_ARGS and len(inner) < 2:
            text = options.text(override, key) or ""
            value = list(map(typed, hydra_list(text))) if text.startswith("[") else typed(text)
            others = arguments[name] if isinstance(arguments.get(name), dict) else {}
            arguments[name] = others | {inner[0]: value} if inner else value
    draft.set(key, arguments)
