"""Builds a tiny model of the job's architecture, with random weights."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from vime.rehearsal.miniature import Miniature
from vime.rehearsal.shrink import count_layers
from vime.runtime.models.tokenizer import load_tokenizer
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json
from vime.spec.families import EXPERT_KEYS, FAMILIES, NUM_EXPERTS_ALIASES, language_config
from vime.spec.families.limits import model_refusal
from vime.spec.families.overrides import overridden, rope_of
from vime.spec.families.tensors import ROUTER_BIAS
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import is_folder

_HEADS, _HEAD_DIM = 4, 32  # the narrowest head that vLLM's CPU attention has
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Each is used if the family reads it.
_OWN_SIZES = {
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "shared_expert_intermediate_size": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": _HEAD_DIM,
    "qk_rope_head_dim": _HEAD_DIM,
    "v_head_dim": _HEAD_DIM,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": _HEAD_DIM,
    "linear_value_head_dim": _HEAD_DIM,
}
_VISION_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
# Keys that describe the real model's layers, its files or its token ids.
_DROPPED = {
    *("layer_types", "max_window_layers", "mlp_only_layers", "quantization_config"),
    *("auto_map", "architectures", "dtype", "torch_dtype", "bos_token_id", "pad_token_id"),
    *("mlp_layer_types", "qk_head_dim", "head_dim", *NUM_EXPERTS_ALIASES),
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
_BYTES_PER_TOKEN, _MAX_STRETCHED_PROMPT = 4, 8192
_CHAT_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def use_tiny_model(mini: Miniature, settings: dict[str, Any] | None = None, tries_tokenizer: bool = True) -> None:
    """Saves a tiny model, and points the miniature to it. `settings` override its config.json."""
    job, real = mini.job, _local_folder(mini.job.model.path)
    tokenizer = _tokenizer(mini, real) if tries_tokenizer else _byte_tokenizer()
    real_config = _real_config(mini, real)
    if real_config and (refusal := model_refusal(mini.real, real_config)):  # the tiny model may lose what is refused
        raise JobError(f"{job.model.path}: {refusal}")
    _choose_template(mini, tokenizer, tries_tokenizer)
    config = _tiny_config(mini, real_config or _stand_in_config(mini), tokenizer, settings or {})
    _fit_overrides(mini, config)
    folders: dict[str, str] = {}  # weights that differ in the job differ here too
    for name in ("path", "weights", "reference"):
        if (source := getattr(job.model, name)) not in folders:
            folders[source] = str(mini.folder / "models" / name)
            _save_random_model(config, tokenizer, Path(folders[source]), seed=len(folders))
        mini.changes[f"model.{name}"] = folders[source]
    mini.changes["model.architecture"] = f"{folders[job.model.path]}/config.json"
    experts = f", {config['num_experts']} experts" if config.get("num_experts") else ""
    tying = "tied" if config.get("tie_word_embeddings") else "untied"
    mini.table.shrunk["model"] = (
        f"{job.model.path} -> a random {config['model_type']} with {config['num_hidden_layers']} layers"
        f"{experts} and {config['vocab_size']:,} {tying} embeddings of width {config['hidden_size']}"
    )
    if others := [source for source in folders if source != job.model.path]:
        mini.table.replaced["weights"] = f"random ones in Hugging Face's format, for {' and '.join(others)}"
    mini.table.unknown["learning"] = "whether the real weights load, and whether the model earns a reward"


def real_shape(job: Job) -> Architecture | None:
    """The real model's shape: from the spec, or else from its config.json if that is on this machine."""
    if not job.model.shape and (folder := _local_folder(job.model.path)):
        with contextlib.suppress(ValueError):
            stated = Architecture.from_config(read_json(folder / "config.json"))
            job = with_values(job, {"model.architecture": stated})
    return job.model.shape


def _local_folder(path: str) -> Path | None:
    """Finds the model's folder on this machine. A hub model counts only if it is already downloaded."""
    if is_folder(path):
        return Path(path).absolute() if Path(path).is_dir() else None
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        return Path(snapshot_download(path, local_files_only=True))
    return None


def _tokenizer(mini: Miniature, real: Path | None) -> Any:
    if real and any((real / name).exists() for name in _TOKENIZER_FILES):
        mini.table.exercised["tokenizer"] = f"that of {mini.job.model.path}"
        return load_tokenizer(str(real), None, mini.job.model.trust_remote_code)
    mini.table.replaced["tokenizer"] = (
        "a token for each byte and a plain chat template, since the model's own is not on this machine"
    )
    rollout = mini.job.rollout
    text_tokens = rollout.max_context_tokens if rollout.has_conversations else mini.job.data.max_prompt_tokens
    mini.make_room_for_prompts(min(text_tokens * _BYTES_PER_TOKEN, _MAX_STRETCHED_PROMPT))
    tokenizer, arguments = _byte_tokenizer(), mini.job.data.chat_template
    if isinstance(arguments, dict):  # or doctor would advise removing them, since this template reads none
        tokenizer.chat_template += f"{{# {' '.join(arguments)} #}}"
    return tokenizer


def _choose_template(mini: Miniature, tokenizer: Any, tries_file: bool) -> None:
    if not (path := mini.job.model.chat_template):
        return
    if tries_file and os.path.exists(path):
        mini.table.exercised["chat template"] = path
        return
    mini.changes["model.chat_template"], tokenizer.chat_template = None, _CHAT_TEMPLATE
    if tries_file:
        mini.table.replaced["chat template"] = f"a plain one for {path}, which this machine lacks"


def _fit_overrides(mini: Miniature, config: dict[str, Any]) -> None:
    """Adapts config_overrides to the tiny model's fewer experts, and the context to its position limit."""
    overrides = dict(mini.job.model.config_overrides)
    if "num_experts_per_tok" in overrides:
        overrides["num_experts_per_tok"] = min(overrides["num_experts_per_tok"], config["num_experts"])
    if overrides:
        mini.changes["model.config_overrides"] = overrides
        mini.table.exercised["config_overrides"] = ", ".join(overrides)
    limit, context = Architecture.from_config(overridden(config, overrides)).max_tokens, "rollout.max_context_tokens"
    if limit and mini.job.rollout.max_context_tokens <= limit < mini.value(context):
        mini.changes["data.max_prompt_tokens"] = mini.value("data.max_prompt_tokens") - (mini.value(context) - limit)
        mini.changes[context] = limit


def _byte_tokenizer() -> Any:
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_CHAT_TEMPLATE)


def _real_config(mini: Miniature, real: Path | None) -> dict[str, Any] | None:
    if real and "model_type" in (config := read_json(real / "config.json")):
        return language_config(config)
    if architecture := mini.job.model.architecture:
        # A preset leaves this out, and published Qwen3 models have it.
        return ({"norm_topk_prob": True} if architecture.num_experts else {}) | architecture.config
    return None


def _stand_in_config(mini: Miniature) -> dict[str, Any]:
    mini.table.replaced["architecture"] = "qwen3, since the job's is not known; set model.architecture"
    parallel = mini.real.train.parallel
    rollout = mini.real.rollout
    has_experts = rollout.expert_parallel or rollout.data_parallel * parallel.expert * parallel.expert_tensor > 1
    has_experts |= any(name in EXPERT_KEYS for name in mini.job.model.config_overrides)
    return {"model_type": "qwen3_moe", **_EXPERTS} if has_experts else {"model_type": "qwen3"}


def _tiny_config(mini: Miniature, real: dict[str, Any], tokenizer: Any, settings: dict[str, Any]) -> dict[str, Any]:
    is_grouped = real.get("num_key_value_heads", 0) != real.get("num_attention_heads")
    family = FAMILIES[real["model_type"]]
    layers, context = count_layers(mini.job), mini.value("rollout.max_context_tokens")
    tiny = {
        "num_hidden_layers": layers,
        # Qwen3's heads are together wider than its residual stream. Other families' must match it.
        "hidden_size": _HEADS * _HEAD_DIM // (2 if real["model_type"].startswith("qwen3") else 1),
        "intermediate_size": 128,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS // 2 if is_grouped else _HEADS,
        "head_dim": _HEAD_DIM,
        "vocab_size": -(-len(tokenizer) // 128) * 128,
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": max(real.get("max_position_embeddings", 0), context),
        "initializer_range": 0.05,
    }
    unread = _OWN_SIZES.keys() - family.own_keys
    tiny |= {name: value for name, value in (_OWN_SIZES | settings).items() if name not in unread}
    if family.attention == "latent":
        tiny |= {"q_lora_rank": real.get("q_lora_rank") and 32, "num_key_value_heads": tiny["num_attention_heads"]}
        del tiny["head_dim"]
    if family.router:
        tiny |= _EXPERTS | {"decoder_sparse_step": min(real.get("decoder_sparse_step", 1), layers)}
        tiny |= {"mlp_only_layers": [0]} if real.get("mlp_only_layers") else {}
    if family.has_vision_tower:  # RoPE's frequencies are divided among an image's three axes
        rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25} | rope_of(real) | {"mrope_interleaved": True}
        num_frequencies = int(tiny["head_dim"] * rope["partial_rotary_factor"]) // 2
        tiny["rope_parameters"] = rope | {"mrope_section": [len(range(at, num_frequencies, 3)) for at in range(3)]}
        real = {name: value for name, value in real.items() if name != "rope_scaling"}
    return {name: value for name, value in real.items() if name not in _DROPPED} | tiny


def _save_random_model(config: dict[str, Any], tokenizer: Any, folder: Path, seed: int) -> None:
    disable_progress_bar()
    torch.manual_seed(seed)
    try:
        with torch.device("meta"):
            size = _random_model(config).num_parameters()
        if size - 2 * config["vocab_size"] * config["hidden_size"] > 10**8:
            raise ValueError(f"with the usual keys shrunk it still has {size:,} parameters")
        model = _random_model(config)
        for bias in (buffer for name, buffer in model.named_buffers() if name.endswith(ROUTER_BIAS)):
            bias.normal_(std=0.1)  # at 0, a bias that is lost would go unnoticed
        model.save_pretrained(folder, save_original_format=not FAMILIES[config["model_type"]].has_vision_tower)
    except (ValueError, TypeError, KeyError) as error:
        raise JobError(f"cannot make a tiny {config['model_type']} model: {str(error)[:200]}") from None
    tokenizer.save_pretrained(folder)


def _random_model(config: dict[str, Any]) -> Any:
    family, keys = FAMILIES[config["model_type"]], config | {"bos_token_id": None, "pad_token_id": None}
    if family.router == "sigmoid":
        keys["n_routed_experts"] = keys.pop("num_experts")
    if not family.has_vision_tower:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
    outer = {"model_type": keys.pop("model_type"), "dtype": keys.get("dtype")}
    outer["tie_word_embeddings"] = keys.get("tie_word_embeddings", False)
    vision = _VISION_TOWER | {"out_hidden_size": config["hidden_size"]}
    return AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(**outer, text_config=keys, vision_config=vision)
    )
