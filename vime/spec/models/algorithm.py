"""The `algorithm` section, and the defaults that each algorithm's name stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from vime.spec.loading.tree import Bare
from vime.spec.models.base import Section, derived, expected, key, required, section
from vime.spec.models.values import ANY_CASE, AS_MAP, AS_SCALAR, MAP_OR_SCALAR, SWITCH, Count, FunctionPath, Off


class CustomFunction(Section):
    function: FunctionPath = required("Your function, by its dotted path.")


class Sapo(Section):
    tau_pos: float = key(1.0, "The gate's temperature where the advantage is positive.", gt=0)
    tau_neg: float = key(1.05, "The gate's temperature where it is not.", gt=0)


class Correction(Section):
    level: Annotated[Literal["token", "sequence"], ANY_CASE] = key(
        "token", "Whether a token's weight is its own ratio, or the product of its response's ratios."
    )
    mode: Annotated[Literal["truncate", "mask"], ANY_CASE] = key(
        "truncate", "Whether a weight outside the limits becomes the nearer limit, or 0."
    )
    low: float = key(0.0, "The weight's lower limit.", ge=0, le=1)
    high: float = key(2.0, "The weight's upper limit.", ge=1)


class DynamicSampling(Section):
    max_rounds: Count = key(10, "A step draws at most this many times rollout.prompts_per_step prompts.")
    function: FunctionPath | None = key(None, "Decides which groups to keep. Default: those whose rewards differ.")


class Overlong(Section):
    buffer_tokens: Count = derived(
        "The penalty grows over this many tokens before rollout.max_response_tokens. Default: a fifth of that."
    )
    penalty: float = key(0.5, "Subtracted from the reward at the limit. DAPO's 1, for rewards of ±1, is 0.5.", ge=0)
    mask: bool = key(False, "Leave truncated responses out of the loss. They are still compared with their group.")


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
        "How a reward is compared with its group. Default: normalized, or the preset's."
    )
    policy_loss: Annotated[Annotated[PolicyLossName, ANY_CASE, AS_SCALAR] | _Custom, MAP_OR_SCALAR] = derived(
        "The policy term of the loss. Default: ppo, or the preset's."
    )
    clip_low: float = derived(
        "The probability ratio is clipped at 1 - clip_low. Default: 0.2, or the preset's.", gt=0, le=1
    )
    clip_high: float = derived(
        "And at 1 + clip_high. Default: 0.28, or the preset's; under grpo, clip_low when only that is given.", gt=0
    )
    dual_clip: Annotated[Literal[False] | Annotated[float, Field(gt=1)], BeforeValidator(_off_or_above_one)] = key(
        False, "With ppo or gspo: the largest ratio that counts where the advantage is negative, or false."
    )
    sapo: Sapo = section(Sapo, "Settings for `policy_loss: sapo`.")
    kl_loss_coef: float = key(0.0, "Above 0, the reference is loaded and the KL term is in the loss.", ge=0)
    kl_type: Annotated[Literal["low_var_kl", "k1", "k2", "k3"], ANY_CASE] = key(
        "low_var_kl", "The KL estimator. low_var_kl is k3, clamped to 10."
    )
    entropy_coef: float = key(0.0, "The weight of the entropy bonus.")
    loss_average: Annotated[Literal["sample", "token", "constant"], ANY_CASE] = derived(
        "Whether each sample or each token counts equally. constant divides the sum over tokens by "
        "samples x rollout.max_response_tokens. Default: sample, or the preset's."
    )
    correction: Annotated[Off | Annotated[Correction, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Importance sampling weights for the gap between engine and trainer. Default: on with train.overlap."
    )
    dynamic_sampling: Annotated[Off | Annotated[DynamicSampling, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Draw prompts until the step is full of groups whose rewards differ. Default: on under dapo."
    )
    overlong: Annotated[Off | Annotated[Overlong, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "A length penalty for responses near the limit. Default: on under dapo."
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
