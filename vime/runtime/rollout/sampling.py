"""The `sampling_params` that a hook may pass to `args.generate`, with slime's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int
    temperature: float = Field(ge=0)
    top_p: float = Field(gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], _AS_LIST] = []
    stop_token_ids: list[int] = []
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "sampling_seed"))
    skip_special_tokens: bool = False
    no_stop_trim: Literal[True] = True
    spaces_between_special_tokens: Literal[False] = False

    @classmethod
    def of(cls, defaults: dict[str, Any], given: dict[str, Any]) -> Self:
        given = {key: value for key, value in given.items() if value is not None}
        if "max_tokens" in given:  # vLLM's name for it. The defaults never have it, so it wins
            given["max_new_tokens"] = given.pop("max_tokens")
        try:
            return cls.model_validate(defaults | given)
        except ValidationError as error:
            first = error.errors()[0]
            is_unknown = first["type"] == "extra_forbidden"
            cause = f"vime takes only {', '.join(cls.model_fields)}" if is_unknown else first["msg"]
            raise ValueError(f"sampling_params has {first['loc'][0]}={first['input']!r:.40}: {cause}") from None
