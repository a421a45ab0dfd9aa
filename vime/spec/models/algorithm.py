"""The `algorithm` section, and the defaults that each algorithm's name stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from vime.spec.loading.tree import Bare
from vime.spec.models.base import Section, derived, expected, key, required, section
from vime.spec.models.values import ANY_CASE, AS_MAP, AS_SCALAR, MAP_OR_SCALAR, SWITCH, Count, FunctionPath, Off


class CustomFunction(Section):
    function: FunctionPath = required("Your function, by its dotted path.")


class Sapo(Section):
    tau_pos: float = key(1.0, "The temperature of SAPO's soft gate for a positive advantage.", gt=0)
    tau_neg: float = key(1.05, "The temperature of SAPO's soft gate for a negative advantage.", gt=0)


class Correction(Section):
    level: Annotated[Literal["token", "sequence"], ANY_CASE] = key(
        "token",
        "A token's importance weight: its own ratio (token), or the product of its response's ratios (sequence).",
    )
    mode: Annotated[Literal["truncate", "mask"], ANY_CASE] = key(
        "truncate", "For a weight outside the limits: truncate clamps it, and mask sets it to 0."
    )
    low: float = key(0.0, "The lower limit of an importance weight.", ge=0, le=1)
    high: float = key(2.0, "The upper limit of an importance weight.", ge=1)


class DynamicSampling(Section):
    max_rounds: Count = key(10, "A step draws at most this many times rollout.prompts_per_step prompts.")
    function: FunctionPath | None = key(
        None, "Your function that decides which groups to keep. Default: keep those whose rewards differ."
    )


class Overlong(Section):
    buffer_tokens: Count = derived(
        "The penalty grows linearly over this many tokens before rollout.max_response_tokens. Default: a fifth of "
        "that limit."
    )
    penalty: float = key(
        0.5,
        "Subtracted from the reward of a response that reaches the limit. For rewards of 0 and 1, 0.5 equals DAPO's "
        "1 for rewards of ±1.",
        ge=0,
    )
    mask: bool = key(
        False, "Leave truncated responses out of the loss. Their rewards still count in their group's advantages."
    )


def _off_or_above_one(value: Any) -> Any:
    value = Bare(value).guess() if isinstance(value, str) else value
    if value is not False and not (type(value) in (int, float) and value > 1):
        raise expected("false or a number above 1")
    return value


_Custom = Annotated[CustomFunction, AS_MAP]
AdvantageName = Literal["normalized", "centered", "leave_one_out"]
PolicyLossName = Literal["ppo", "gspo", "cispo", "sapo"]


class Algorithm(Section):
    name: Annotated[Literal["grpo", "dapo", "gspo", "dr_grpo", "rloo", "cispo", "sapo"], ANY_CASE] = key(
        "grpo", "A preset. It only sets defaults for the other keys, which `vime show` lists."
    )
    advantage: Annotated[Annotated[AdvantageName, ANY_CASE, AS_SCALAR] | _Custom, MAP_OR_SCALAR] = derived(
        "The advantage estimator, which compares a reward with its group. Default: normalized, or the preset's."
    )
    policy_loss: Annotated[Annotated[PolicyLossName, ANY_CASE, AS_SCALAR] | _Custom, MAP_OR_SCALAR] = derived(
        "The policy term of the loss. Default: ppo, or the preset's."
    )
    clip_low: float = derived(
        "The probability ratio is clipped at 1 - clip_low. Default: 0.2, or the preset's.", gt=0, le=1
    )
    clip_high: float = derived(
        "The probability ratio is clipped at 1 + clip_high. Default: 0.28, or the preset's. Under grpo, it equals "
        "clip_low if only that is set.",
        gt=0,
    )
    dual_clip: Annotated[Literal[False] | Annotated[float, Field(gt=1)], BeforeValidator(_off_or_above_one)] = key(
        False,
        "Dual-clip PPO, for ppo or gspo: the upper limit of the ratio where the advantage is negative. false turns "
        "it off.",
    )
    sapo: Sapo = section(Sapo, "Settings for `policy_loss: sapo`.")
    kl_loss_coef: float = key(
        0.0, "The weight of the KL term in the loss. Above 0, the reference model is loaded.", ge=0
    )
    kl_type: Annotated[Literal["low_var_kl", "k1", "k2", "k3"], ANY_CASE] = key(
        "low_var_kl", "The KL estimator. low_var_kl is k3, clamped to 10."
    )
    entropy_coef: float = key(0.0, "The weight of the entropy bonus.")
    loss_average: Annotated[Literal["sample", "token", "constant"], ANY_CASE] = derived(
        "How the loss is averaged. With sample, each sample counts equally; with token, each token does. constant "
        "divides the sum over tokens by samples x rollout.max_response_tokens. Default: sample, or the preset's."
    )
    correction: Annotated[Off | Annotated[Correction, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Importance sampling, which corrects the mismatch between the engines' and the trainer's probabilities. "
        "Default: on with train.overlap."
    )
    dynamic_sampling: Annotated[Off | Annotated[DynamicSampling, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Dynamic sampling: drop groups whose rewards are all equal, and draw more prompts until the step is full. "
        "Default: on under dapo."
    )
    overlong: Annotated[Off | Annotated[Overlong, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Overlong reward shaping: a length penalty for responses near the limit. Default: on under dapo."
    )

    @property
    def title(self) -> str:
        """The preset's name as papers write it."""
        return "Dr. GRPO" if self.name == "dr_grpo" else self.name.upper()

    @property
    def has_clip_range(self) -> bool:
        """Whether the policy loss reads clip_low and clip_high."""
        return self.policy_loss in ("ppo", "gspo", "cispo")

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.clip_low, 1 + self.clip_high

    @property
    def functions(self) -> dict[str, str]:
        """The dotted paths of the user's functions, by their keys."""
        paths = {name: getattr(getattr(self, name), "function", None) for name in _KEYS_WITH_FUNCTIONS}
        return {f"algorithm.{name}.function": path for name, path in paths.items() if path}


_KEYS_WITH_FUNCTIONS = ("advantage", "policy_loss", "dynamic_sampling")
_GRPO = {
    "advantage": "normalized",
    "policy_loss": "ppo",
    "loss_average": "sample",
    "clip_low": 0.2,
    "clip_high": 0.28,
    "dynamic_sampling": False,
    "overlong": False,
}
_DIFFERENCES_FROM_GRPO: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"loss_average": "token", "dynamic_sampling": {}, "overlong": {}},
    "gspo": {"policy_loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "dr_grpo": {"advantage": "centered", "loss_average": "constant"},
    "rloo": {"advantage": "leave_one_out"},
    "cispo": {"policy_loss": "cispo", "loss_average": "token", "clip_low": 1.0, "clip_high": 4.0},
    "sapo": {"policy_loss": "sapo"},
}


def default_buffer_tokens(max_response_tokens: int) -> int:
    return max(max_response_tokens // 5, 1)


def preset(name: str) -> Algorithm:
    """The settings that a name stands for. Those that depend on other sections are still None."""
    return Algorithm.model_validate({"name": name} | _GRPO | _DIFFERENCES_FROM_GRPO[name])
