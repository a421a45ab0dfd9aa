"""The value types that several keys share: counts, text, paths, sizes and free-form arguments."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    WithJsonSchema,
)

from vime.spec.loading.tree import Bare
from vime.spec.models.base import as_tuple, expected, matching

# A key that takes several shapes is checked against the one that was written, not against all of them.
AS_MAP, AS_LIST, AS_SCALAR = Tag("<map>"), Tag("<list>"), Tag("<scalar>")
SHAPE_TAGS = {AS_MAP.tag, AS_LIST.tag, AS_SCALAR.tag}


def _shape(tag: Tag, *kinds: type) -> Callable[[Any], str]:
    return lambda value: tag.tag if isinstance(value, kinds) else AS_SCALAR.tag


MAP_OR_SCALAR = Discriminator(_shape(AS_MAP, dict, BaseModel))
LIST_OR_SCALAR = Discriminator(_shape(AS_LIST, list, tuple))
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


# Arguments that vime reads itself. They are never text, so quotes around them change nothing.
_NEVER_TEXT = {"enable_thinking", "enable_chunked_prefill", "max_num_seqs", "max_num_batched_tokens"}


def _guessed(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _guessed(inner, name) for name, inner in value.items()}
    if isinstance(value, str) and name.replace("-", "_") in _NEVER_TEXT:
        return Bare(value).guess()
    if isinstance(value, list):
        return [_guessed(inner) for inner in value]
    return value.guess() if isinstance(value, Bare) else value


def _switch(value: Any) -> Any:
    """`true` turns a section on with its defaults, and `false` turns it off."""
    value = Bare(value).guess() if isinstance(value, str) else value
    if not isinstance(value, bool | dict | BaseModel):
        raise expected("true, false or a map of keys")
    return {} if value is True else value


SWITCH = BeforeValidator(_switch)
Off = Annotated[Literal[False], AS_SCALAR]

_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"]


def _bytes(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(?:i?b?)|b)", str(value).lower(), re.ASCII)
    if not match or not (size := int(float(match[1]) * 1024 ** "bkmgt".index(match[2] or "b"))):
        raise expected("a size with a unit, such as 500g or 1TiB")
    return size


def format_size(size: int) -> str:
    """Formats a size exactly, in the largest unit that divides it."""
    power = max(power for power in range(len(_UNITS)) if size % 1024**power == 0)
    return f"{size // 1024**power}{_UNITS[power]}"


MAX_COUNT = 10**9
MAX_NODES = 4096
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
# For a key whose default is a sum or a product of counts.
Total = Annotated[int, Field(ge=1, le=MAX_COUNT**2)]
TopK = Annotated[int, Field(ge=-1, le=MAX_COUNT), AfterValidator(lambda count: max(count, 0))]
Text = Annotated[str, matching(r"[^\0]*", "text without a NUL character")]
NonEmptyText = Annotated[str, matching(r"[^\0]+", "text that is not empty and has no NUL character")]
Texts = Annotated[
    tuple[NonEmptyText, ...],
    BeforeValidator(as_tuple, json_schema_input_type=NonEmptyText | tuple[NonEmptyText, ...]),
]
Paths = Annotated[
    Annotated[NonEmptyText, AS_SCALAR] | Annotated[tuple[NonEmptyText, ...], Field(min_length=1), AS_LIST],
    LIST_OR_SCALAR,
]
# Memory is always counted in powers of 1,024, as Docker does: g, GB and GiB are the same.
Size = Annotated[int, BeforeValidator(_bytes), PlainSerializer(format_size), WithJsonSchema({"type": "string"})]
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda value: _guessed(value))]
DOTTED_PATH = r"[^\s./:]+(\.[^\s./:]+)+"
VariableName = Annotated[str, matching(r"[A-Za-z_]\w*", "a variable's name: letters, digits and underscores")]
Name = Annotated[str, matching(r"\w[\w.-]*", "letters, digits, dots, hyphens and underscores")]
FunctionPath = Annotated[str, matching(DOTTED_PATH, "a dotted path, such as my_module.my_function")]
