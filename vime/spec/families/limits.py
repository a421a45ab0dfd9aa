"""Checks whether a job's trainer and engine support a model. Lint, doctor and the trainers all call `model_refusal`."""

from collections.abc import Iterator
from typing import NamedTuple

from vime.spec.families import FAMILIES, NUM_EXPERTS_ALIASES, TRAINABLE, Config, Family, Refusal, language_config
from vime.spec.families.deepseek_v3 import LATENT_NORM_EPS, ROUTING
from vime.spec.families.overrides import NEEDED_KEYS, overridden, override_refusals, rope_of
from vime.spec.models import Job
from vime.spec.models.defaults import with_values

# transformers' activations that have no weights of their own.
ACTIVATIONS = (
    *("silu", "swish", "mish", "hardswish", "relu", "relu2", "relu6", "leaky_relu", "sigmoid", "tanh", "linear"),
    *("gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python", "gelu_python_tanh"),
    *("gelu_pytorch_tanh", "quick_gelu", "laplace"),
)
# The only value of each key that Megatron and Bridge can follow.
_MEGATRON_LAYERS = {"mlp_bias": False, "decoder_sparse_step": 1, "rope_interleave": True}
_MEGATRON_ROPE = ("default", "linear", "yarn", "llama3")

MIN_THINKING_TOKENS = 8192


class _Limit(NamedTuple):
    backend: str
    what: str  # follows "cannot compute"
    override: str = ""  # what removes the limit, as an entry of model.config_overrides


def model_refusal(job: Job, config: Config) -> Refusal | None:
    """Returns why this job cannot run the model of this config.json, or None."""
    config = language_config(config)
    if (model_type := config.get("model_type")) not in TRAINABLE:
        message = f"vime does not support a model whose model_type is {model_type!s:.60}"
        return Refusal(message, f"use a model of one of these types: {', '.join(TRAINABLE)}")
    if refusal := storage_refusal(config) or next(override_refusals(job.model.config_overrides, config), None):
        return refusal
    changed = overridden(config, job.model.config_overrides)
    if not (limits := _limits(job, changed, job.train.backend, job.rollout.backend)):
        return None
    by_backend = {limit.backend: [each.what for each in limits if each.backend == limit.backend] for limit in limits}
    message = ", and ".join(f"{name} cannot compute {' or '.join(whats)}" for name, whats in by_backend.items())
    remedy = _remedy(job, changed)
    if culprit := _override_at_fault(job, config):
        removal = f"remove {culprit} from model.config_overrides"
        return Refusal(message, f"{remedy}; or {removal}" if remedy else removal, culprit)
    return Refusal(message, remedy or "use another model")


def or_use(job: Job, key: str, value: str) -> str:
    """Returns a hint's ending that advises another backend or runtime. Empty if that would refuse the model."""
    stated = job.model.architecture
    is_refused = stated and model_refusal(with_values(job, {key: value}), stated.config)
    return "" if is_refused else f", or use {key}: {value}"


def storage_refusal(config: Config) -> Refusal | None:
    """Returns why these weights cannot be loaded, or None. It also applies to starting and reference weights."""
    if not (quantization := language_config(config).get("quantization_config")):
        return None
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    message = f"the weights are quantized ({method or 'quantization_config'}), and vime does not support such weights"
    return Refusal(message, "convert the checkpoint to bf16, or download the model's bf16 release")


def _remedy(job: Job, config: Config) -> str | None:
    """Finds the smallest change of backends and overrides that makes the model work."""
    trainer, engine = job.train.backend, job.rollout.backend
    engines = [engine] if job.hardware.is_ascend else [engine, "transformers"]
    for other_engine in engines:
        for other_trainer in (trainer, "megatron" if trainer == "fsdp" else "fsdp"):
            limits = _limits(job, config, other_trainer, other_engine)
            if all(limit.override for limit in limits):
                entries = ", ".join(limit.override for limit in limits)
                changes = {
                    f"train.backend: {other_trainer}": other_trainer != trainer,
                    f"rollout.backend: {other_engine}": other_engine != engine,
                    f"model.config_overrides: {{{entries}}}": bool(entries),
                }
                needed = " and ".join(change for change, is_needed in changes.items() if is_needed)
                is_split = other_trainer == "fsdp" and _has_megatron_layout(job)
                return f"set {needed}" + ", with only `context` in train.parallel" * is_split
    return None


def _has_megatron_layout(job: Job) -> bool:
    parallel = job.train.parallel
    return parallel.tensor * parallel.pipeline * parallel.expert * parallel.expert_tensor > 1


def _override_at_fault(job: Job, config: Config) -> str | None:
    """Finds the config override whose removal would make the job work."""
    overrides = job.model.config_overrides
    for name in overrides:
        others = {other: value for other, value in overrides.items() if other != name}
        if not _limits(job, overridden(config, others), job.train.backend, job.rollout.backend):
            return name
    return None


def _limits(job: Job, config: Config, trainer: str, engine: str) -> list[_Limit]:
    family = FAMILIES[config["model_type"]]
    if not job.trains:
        trainer = "vime"  # no trainer starts, so only the limits that all of vime has apply
    elif trainer not in family.trainers:
        return [_Limit(trainer, f"a {config['model_type']} model")]
    ignored = {name for other in FAMILIES.values() for name in other.own_keys if name not in family.own_keys}
    read = {**family.defaults, **{name: value for name, value in config.items() if value is not None}}
    read = {name: value for name, value in read.items() if name not in ignored}
    limits = [_Limit(trainer, what) for what in _beyond_both(family, read)]
    if window := _sliding_window(config):
        limits.append(_Limit(trainer, f"a sliding window of {window} tokens", "use_sliding_window: false"))
    if trainer == "megatron":  # which always trains without dropout
        limits += [_Limit(trainer, what) for what in _beyond_megatron(family, read)]
    elif job.trains and (dropout := job.train.backend_args.get("attention_dropout", read.get("attention_dropout"))):
        limits.append(_Limit(trainer, f"attention dropout ({dropout})", "attention_dropout: 0"))
    if engine == "vllm" and not any(limit.override == "" for limit in limits):
        limits += [_Limit(engine, what) for what in _beyond_vllm(family, read)]
    return limits


def _sliding_window(config: Config) -> int | None:
    if "use_sliding_window" in FAMILIES[config["model_type"]].own_keys and not config.get("use_sliding_window"):
        return None
    window: int | None = config.get("sliding_window", 4096 if config.get("use_sliding_window") else None)
    return window


def _beyond_both(family: Family, config: Config) -> Iterator[str]:
    rope = rope_of(config)
    if (kind := str(rope["rope_type"])) not in NEEDED_KEYS:
        yield f"{kind:.60} RoPE"
    elif missing := [name for name in NEEDED_KEYS[kind] if name not in rope]:
        yield f"{kind} RoPE without {' and '.join(missing)}"
    if (share := rope.get("partial_rotary_factor", 1)) != 1 and not family.has_partial_rope:
        yield f"RoPE on a part of each head (partial_rotary_factor {share})"
    activation = config.get("hidden_act", "silu")
    if activation not in ACTIVATIONS:
        yield f"the activation {activation!s:.60}"
    chosen, experts = config.get("num_experts_per_tok"), _num_experts(config)
    if isinstance(chosen, int) and isinstance(experts, int) and 0 < experts < chosen:
        yield f"{chosen} experts for each token out of {experts}"
    for name, only in ROUTING.items():
        if config.get(name, only) != only:
            yield f"a router with {name} {config[name]!s:.60}"
    if family.attention == "latent" and config.get("num_key_value_heads") not in (None, config["num_attention_heads"]):
        yield "latent attention with fewer key-value heads than query heads"


def _num_experts(config: Config) -> object:
    return next((config[name] for name in (*NUM_EXPERTS_ALIASES, "num_experts") if name in config), None)


def _beyond_megatron(family: Family, config: Config) -> Iterator[str]:
    rope = rope_of(config)
    if (kind := str(rope["rope_type"])) in NEEDED_KEYS and kind not in _MEGATRON_ROPE:
        yield f"{kind} RoPE"
    if kind == "yarn" and "attention_factor" in rope:
        yield "yarn RoPE with an attention_factor"
    if (activation := config.get("hidden_act", "silu")) != "silu" and activation in ACTIVATIONS:
        yield f"the activation {activation}"
    for name, only in (_MEGATRON_LAYERS | ({"attention_bias": False} if family.has_output_bias else {})).items():
        if config.get(name, only) != only:
            yield f"layers with {name} {str(config[name]).lower()}"
    if config.get("mlp_only_layers"):
        yield "dense layers among the experts (mlp_only_layers)"
    chosen, is_normalized = config.get("num_experts_per_tok"), config.get("norm_topk_prob")
    if chosen == 1 and is_normalized:
        yield "one expert for each token with norm_topk_prob"
    if family.router == "sigmoid":
        if chosen != 1 and not is_normalized:
            yield "a sigmoid router without norm_topk_prob"
        # A group's score is the sum of its two best experts'. Megatron sums a token's share of experts instead.
        groups = config["topk_group"]
        if (
            isinstance(chosen, int)
            and isinstance(groups, int)
            and 0 < groups != config["n_group"]
            and chosen // groups != 2
        ):
            yield f"{chosen} experts for each token from {groups} of the groups"


def _beyond_vllm(family: Family, config: Config) -> Iterator[str]:
    """Lists what vLLM cannot compute. It exits on other activations, and silently computes the rest differently."""
    rope = rope_of(config)
    if (activation := config.get("hidden_act", "silu")) != "silu":
        yield f"the activation {activation}"
    if rope["rope_type"] == "dynamic" and rope["factor"] != 1:
        yield "dynamic RoPE as the trainer does"
    if rope["rope_type"] == "yarn" and "attention_factor" in rope:
        yield "yarn RoPE with an attention_factor"
    if rope["rope_type"] == "yarn" and family.has_vision_tower:  # it takes 4 times the original length, for videos
        yield "yarn RoPE in a model with a vision tower as the trainer does"
    if family.attention == "latent":
        yield from _latent_beyond_vllm(config)
    elif rope["rope_type"] == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        yield "yarn RoPE with mscale and mscale_all_dim"


def _latent_beyond_vllm(config: Config) -> Iterator[str]:
    if (kind := rope_of(config)["rope_type"]) not in ("default", "yarn"):
        yield f"latent attention with {kind} RoPE"
    for name, only in {"attention_bias": False, "rope_interleave": True}.items():
        if config.get(name, only) != only:
            yield f"latent attention with {name} {str(config[name]).lower()}"
    if isinstance(eps := config.get("rms_norm_eps"), int | float) and eps > 10.5 * LATENT_NORM_EPS:
        yield f"latent attention with rms_norm_eps {eps} as the trainer does"


def cut_off_thinking(job: Job, is_optional: bool = False) -> Refusal | None:
    """Returns why the response limit is too low for a thinking model, or None."""
    if (tokens := job.rollout.max_response_tokens) >= MIN_THINKING_TOKENS:
        return None
    hint = (
        f"allow at least {MIN_THINKING_TOKENS}" + ", or set data.chat_template: {enable_thinking: false}" * is_optional
    )
    return Refusal(f"this model thinks before it answers, and is cut off after {tokens} tokens", hint)
