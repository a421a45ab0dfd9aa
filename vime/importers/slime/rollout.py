"""Imports train.py's flags for sampling, lengths and the engines."""

from vime.importers.masking import is_credential_name
from vime.importers.names import shape_by_name
from vime.importers.options import Options, import_top_k, json_or_typed
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS, argument_name
from vime.spec.backends.upstream import MULTI_AGENT
from vime.spec.models.defaults import MAX_PROMPT_TOKENS

_SGLANG_ARGUMENTS = {
    "--sglang-max-running-requests": "max_num_seqs",
    "--sglang-chunked-prefill-size": "max_num_batched_tokens",
}
# By family: the end tokens in the published models' own files, at which vime stops without being told.
_END_TOKENS = {"glm4_moe": {"151329", "151336", "151338"}}
# train.py reads these itself, although they start with --vllm-.
_TRAIN_PY_ONLY = ("router_", "server_concurrency", "weight_sync_", "enable_deterministic_inference")


def import_rollout(options: Options) -> None:
    for part in (_generation, _lengths, _engine):
        part(options)


def _generation(options: Options) -> None:
    draft = options.draft
    generate = options.text("--custom-generate-function-path", "rollout.generate")
    draft.set("rollout.generate", "multi_agent" if generate == MULTI_AGENT else generate)
    if draft.is_upstream:
        return
    import_top_k(options, "--rollout-top-k", "rollout.top_k")
    _top_p(options)
    _stop_tokens(options)
    draft.set("rollout.stop", options.words("--rollout-stop", "rollout.stop"))
    if generate == MULTI_AGENT:
        draft.notes.append("multi_agent is vime's version of upstream's example. It normalizes rewards by prompt.")


def _top_p(options: Options) -> None:
    if options.peek(flag := "--rollout-top-p", 1) == 1:
        return
    difference = "slime renormalizes probabilities within the nucleus, and vime trains on the whole vocabulary's"
    if options.framework == "slime":
        options.refuse(flag, difference)
    elif not any(name.startswith("--vllm-") for name in options.values):
        options.draft.notes.append(f"If this script is for slime, {flag} trains differently here: {difference}.")


def _stop_tokens(options: Options) -> None:
    shape, flag = shape_by_name(options.draft), "--rollout-stop-token-ids"
    if shape and flag in options and set(options.values[flag]) == _END_TOKENS.get(shape.model_type):
        options.draft.account(flag, "derived", "they are the model's own end tokens, at which vime always stops")


def _lengths(options: Options) -> None:
    draft, key = options.draft, "rollout.max_context_tokens"
    response = options.require("--rollout-max-response-len", "rollout.max_response_tokens")
    draft.set("rollout.max_response_tokens", response)
    flags = ("--rollout-max-context-len", "--vllm-max-model-len", "--sglang-context-length")
    limits = [options.value(flag, key) for flag in flags if flag in options]
    context = min(limits, key=lambda limit: limit if type(limit) is int else 0, default=None)
    is_bounded = options.copy("--rollout-max-prompt-len", "data.max_prompt_tokens") is not None
    draft.set(key, context, "" if is_bounded else "prompts that leave no room for the response are dropped")
    if not is_bounded and context is None:
        draft.set("data.max_prompt_tokens", MAX_PROMPT_TOKENS, "assumed: the script keeps prompts of any length")


def _engine(options: Options) -> None:
    draft, is_slime = options.draft, options.framework == "slime"
    options.copy(
        "--sglang-mem-fraction-static" if is_slime else "--vllm-gpu-memory-utilization", "rollout.memory_fraction"
    )
    is_eager = options.switch("--sglang-disable-cuda-graph" if is_slime else "--vllm-enforce-eager", "rollout.eager")
    if not is_slime:
        draft.set("rollout.eager", is_eager, "as in the script; graph replay has failed after weight updates")
    sizes = [options.value(f"--sglang-{name}-size", "rollout.expert_parallel", 1) for name in ("ep", "expert-parallel")]
    switches = [
        options.switch(f"--{name}", "rollout.expert_parallel")
        for name in ("vllm-enable-expert-parallel", "sglang-enable-ep-moe")
    ]
    draft.set("rollout.expert_parallel", any(switches) or sizes != [1, 1])
    if not draft.is_upstream:
        _engine_data_parallel(options)
    _engine_args(options)


def _engine_data_parallel(options: Options) -> None:
    """Without its switch for attention, SGLang's data parallelism only makes more engines."""
    key = "rollout.data_parallel"
    options.copy("--vllm-data-parallel-size", key)
    if "--num-experts" in options and options.switch("--sglang-enable-dp-attention", key):
        for flag in ("--sglang-dp-size", "--sglang-data-parallel-size"):
            options.copy(flag, key)


def _engine_args(options: Options) -> None:
    key = "rollout.engine_args"
    arguments = {name: options.value(flag, key) for flag, name in _SGLANG_ARGUMENTS.items() if flag in options}
    if options.switch("--sglang-disable-radix-cache", key):
        arguments["enable_prefix_caching"] = False
    for flag in options.unread():
        written = flag.replace("--vllm-no-", "--no-vllm-", 1)
        name = argument_name(written.partition("-vllm-")[2])
        is_own = name in DERIVED_ENGINE_ARGS or name.startswith(_TRAIN_PY_ONLY) or is_credential_name(name)
        if written.startswith(("--vllm-", "--no-vllm-")) and name and not is_own:
            values = [json_or_typed(word) for word in options.words(flag, key)] or [written.startswith("--vllm-")]
            arguments[name] = values if len(values) > 1 else values[0]
    options.draft.set(key, arguments)
