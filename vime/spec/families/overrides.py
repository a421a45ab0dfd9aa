"""Validates and applies `model.config_overrides`, and reads the RoPE settings of a config.json.

transformers 4 saves RoPE as rope_scaling and rope_theta, and transformers 5 as rope_parameters.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vime.spec.families import EXPERT_KEYS, TEXT_CONFIG, WEIGHT_KEYS, Config, Refusal, family_of, is_nested
from vime.spec.findings import nearest

SPELLINGS = ("rope_scaling", "rope_parameters")
ORIGINAL_LENGTH = "original_max_position_embeddings"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")

# The types that transformers computes, with the keys that each needs.
NEEDED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "dynamic": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}


def rope_of(config: Config) -> dict[str, Any]:
    """Returns the RoPE settings as one map with a rope_type, with transformers' order of precedence."""
    written = config.get("rope_scaling") or config.get("rope_parameters")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = {name: value for name, value in outer.items() if value is not None}
    if isinstance(written, dict):
        rope |= {name: value for name, value in written.items() if value is not None}
    old_name = rope.pop("type", "default")
    return {"rope_type": old_name} | rope


def with_rope(config: Config, rope: dict[str, Any]) -> dict[str, Any]:
    """Copies the config with these RoPE settings, in its own format, so that older readers still work."""
    rest = {name: value for name, value in config.items() if name not in (*SPELLINGS, "rope_theta")}
    if "rope_parameters" in config:
        return rest | {"rope_parameters": rope}
    theta = {name: value for name, value in rope.items() if name == "rope_theta"}
    scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
    return rest | theta | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


class _Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _number(description: str, accepts: Callable[[float], bool]) -> _Kind:
    return _Kind(description, lambda value: type(value) in (int, float) and value < 1e15 and accepts(value))


_COUNT = _Kind("a whole number from 1", lambda value: type(value) is int and 1 <= value <= 10**9)
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_SWITCH = _Kind("true or false", lambda value: isinstance(value, bool))
_ROPE = _Kind("a map such as {rope_type: yarn, factor: 4}", lambda value: isinstance(value, dict) and bool(value))

# The keys that change what the model computes, and leave its weights as they are.
CHANGEABLE = {
    "max_position_embeddings": _COUNT,
    **dict.fromkeys(SPELLINGS, _ROPE),
    "rope_theta": _POSITIVE,
    "rms_norm_eps": _POSITIVE,
    "hidden_act": _Kind("an activation's name", lambda value: isinstance(value, str)),
    "attention_dropout": _number("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "use_sliding_window": _SWITCH,
    "num_experts_per_tok": _COUNT,
    "norm_topk_prob": _SWITCH,
}
_FACTOR = {"factor": _number("a number from 1", lambda value: value >= 1)}
# The RoPE types that transformers and vLLM compute alike, with the keys that both read.
_ROPE_KEYS: dict[str, dict[str, _Kind]] = {
    "default": {},
    "linear": _FACTOR,
    "yarn": _FACTOR | {ORIGINAL_LENGTH: _COUNT, "beta_fast": _POSITIVE, "beta_slow": _POSITIVE, "truncate": _SWITCH},
    "llama3": _FACTOR | {ORIGINAL_LENGTH: _COUNT, "low_freq_factor": _POSITIVE, "high_freq_factor": _POSITIVE},
}


def overridden(config: Config, overrides: Config) -> dict[str, Any]:
    """Applies overrides to a config. `override_refusals` must have accepted them."""
    if is_nested(config):
        return {**config, TEXT_CONFIG: overridden(config[TEXT_CONFIG], overrides)}
    plain = {name: value for name, value in overrides.items() if name not in (*SPELLINGS, "rope_theta")}
    changed = {**config, **_with_floats(plain)}
    if overrides.get("use_sliding_window") is False:  # transformers derives these two from it, and saves them
        changed["sliding_window"] = None
        if "linear_attention" not in (changed.get("layer_types") or ()):
            changed.pop("layer_types", None)
    return changed if len(plain) == len(overrides) else with_rope(changed, _overridden_rope(config, overrides))


def _overridden_rope(config: Config, overrides: Config) -> dict[str, Any]:
    """Applies RoPE overrides. A new type keeps the model's rope_theta, which transformers would reset to 10000."""
    own, given = rope_of(config), _with_floats(rope_of(overrides))
    if not any(_names_a_type(overrides.get(name, {})) for name in SPELLINGS):
        return own | {"rope_theta": given["rope_theta"]}
    kept: dict[str, Any] = {name: own[name] for name in _BESIDE_SCALING if name in own}
    # Left to transformers, this would follow an overridden max_position_embeddings.
    length = own.get(ORIGINAL_LENGTH, config.get("max_position_embeddings"))
    if length and ORIGINAL_LENGTH in _ROPE_KEYS[given["rope_type"]]:
        kept[ORIGINAL_LENGTH] = length
    return kept | given


def _names_a_type(rope: Config) -> bool:
    return "rope_type" in rope or "type" in rope


def _with_floats(values: Config) -> dict[str, Any]:
    """Converts integers to floats where transformers would otherwise refuse them or warn."""
    counts = (ORIGINAL_LENGTH, "max_position_embeddings", "num_experts_per_tok")
    return {
        name: float(value) if type(value) is int and name not in counts else value for name, value in values.items()
    }


def override_refusals(overrides: Config, config: Config) -> Iterator[Refusal]:
    """Yields a refusal for each key that is unknown, invalid or without effect. `config` is empty if unknown."""
    family = family_of(config)
    for name, value in overrides.items():
        if name not in CHANGEABLE:
            yield _unchangeable(name)
        elif not CHANGEABLE[name].accepts(value):
            yield _ill_formed(name, value, CHANGEABLE[name])
        elif name in SPELLINGS:
            yield from _rope_refusals(name, overrides)
        elif family and name in EXPERT_KEYS and name not in family.own_keys:
            why = "the model's router does not read it" if family.router else "the model has no experts"
            yield Refusal(f"{name} does nothing, since {why}", "remove it", name)


def _unchangeable(name: str) -> Refusal:
    if name == "quantization_config":
        return Refusal("a setting cannot change how the weights are stored", "remove it, and use bf16 weights", name)
    if name in WEIGHT_KEYS:
        return Refusal(f"{name} describes the weights, so it cannot be overridden", "remove it", name)
    close = nearest(name, CHANGEABLE, 0.85)
    hint = f"did you mean {close}?" if close else f"remove it; the keys are {', '.join(CHANGEABLE)}"
    return Refusal(f"{name} is not a setting that both the trainer and the engines follow", hint, name)


def _ill_formed(key: str, value: Any, kind: _Kind) -> Refusal:
    return Refusal(f"{key} is {value!r:.60}", f"give {kind.description}, without quotes", key)


def _rope_refusals(spelling: str, overrides: Config) -> Iterator[Refusal]:
    written = overrides[spelling]
    kind = written.get("rope_type", written.get("type", "default"))
    if overrides.keys() >= set(SPELLINGS):
        if spelling == SPELLINGS[-1]:
            yield Refusal(f"{' and '.join(SPELLINGS)} are one setting", "keep one", spelling)
    elif "rope_theta" in written and overrides.get("rope_theta", written["rope_theta"]) != written["rope_theta"]:
        yield Refusal("rope_theta is given twice", "keep one", "rope_theta")
    elif written.get("type", kind) != kind:
        yield Refusal("type and rope_type are one setting", "keep one", spelling)
    elif not _names_a_type(written) and written.keys() != {"rope_theta"}:
        yield Refusal(f"{spelling} has no rope_type", f"add one of {', '.join(_ROPE_KEYS)}", spelling)
    elif not isinstance(kind, str) or kind not in _ROPE_KEYS:
        message = f"the trainer and the engines have no common rope_type {kind!s:.60}"
        yield Refusal(message, f"use one of {', '.join(_ROPE_KEYS)}", spelling)
    else:
        yield from _rope_key_refusals(spelling, written, kind)


def _rope_key_refusals(spelling: str, written: Config, kind: str) -> Iterator[Refusal]:
    known = _ROPE_KEYS[kind] | {"rope_theta": _POSITIVE}
    unknown = [name for name in written if name not in (*known, "rope_type", "type")]
    for name in unknown:
        close = nearest(name, known.keys() - written.keys(), 0.8)
        hint = f"did you mean {close}?" if close else f"remove it; the keys are {', '.join(known)}"
        message = f"{name} is not a setting of {kind} RoPE that both the trainer and the engines follow"
        yield Refusal(message, hint, f"{spelling}.{name}")
    for name in known:
        if name in written and not known[name].accepts(written[name]):
            yield _ill_formed(f"{spelling}.{name}", written[name], known[name])
    if not unknown and (missing := [name for name in NEEDED_KEYS[kind] if name not in written]):
        yield Refusal(f"{kind} RoPE needs {' and '.join(missing)}", f"add that to {spelling}", spelling)
