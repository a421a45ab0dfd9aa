"""A request to OpenAI's Chat Completions API, and that API's errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from vime.runtime.data.chat import checked_message
from vime.runtime.sample import Messages
from vime.runtime.system.nested import from_json_text

# These do not change a reply in OpenAI's API either.
_BOOKKEEPING = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# The values that ask for what vime does anyway.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"), 0),
    "repetition_penalty": 1,
    "logit_bias": {},
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


class ApiError(Exception):
    """A call that is refused. The episode goes on."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class ContextFull(ApiError):
    def __init__(self, limit: int, num_tokens: int) -> None:
        super().__init__(  # frameworks search for OpenAI's wording
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in {num_tokens} "
            "tokens. Shorten them, or raise rollout.max_context_tokens.",
            "context_length_exceeded",
            "messages",
        )


class _Function(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(from_json_text)] = {}  # templates want a map


class _ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    """The keys that a chat template reads. Clients add others, such as `refusal`."""

    role: str
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_ToolCall] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatRequest(BaseModel):
    """A Chat Completions request. Its fields are the parameters that vime honours."""

    model_config = ConfigDict(extra="allow")

    messages: Messages = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1)]], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = Field(default=[], max_length=64)
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            problem = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'The body'}: {problem}", first["type"], param) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("messages")
    @classmethod
    def _checked_messages(cls, messages: Messages) -> Messages:
        plain = (_Message.model_validate(message).model_dump() for message in messages)
        return [checked_message(message | {"content": message["content"] or ""}) for message in plain]

    @field_validator("tools")
    @classmethod
    def _checked_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            if not isinstance(function := tool.get("function"), dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"{tool!r:.80} is not a function with a name; the model can call no other tools")
        return tools

    def unapplied(self, sampling: dict[str, Any]) -> dict[str, Any]:
        """The parameters that would make the reply other than a sample of the policy under `sampling`."""
        neutral = _NEUTRAL | sampling
        others = dict(self.model_extra or {})
        if self.tool_choice not in ("auto", "none"):
            others["tool_choice"] = self.tool_choice
        return {
            name: value for name, value in others.items() if name not in _BOOKKEEPING and value != neutral.get(name)
        }
