"""Reads the tool calls in a model's text. A malformed one is kept with its problem, so the model can be told."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Tools = list[dict[str, Any]]  # as OpenAI's API describes them

_BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_START = re.compile(r'\s*(<\|python_tag\|>|(?=\{\s*"(name|type)"\s*:.*"(parameters|arguments)"))\s*', re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str | None = None  # why it is malformed


# From a reply and the tools: the reply without its well-formed calls, and all its calls.
Parser = Callable[[str, Tools], tuple[str, list[ToolCall]]]


def tagged_json(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Hermes' format, of Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""
    return _tagged(text, lambda body: _from_json(_DECODER.decode(body)))


def tagged_xml(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`."""
    return _tagged(text, lambda body: _from_xml(body, tools))


def bare_json(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Llama 3's format: the whole reply is `{"name": ..., "parameters": {...}}`, or several with semicolons."""
    if not (start := _BARE_START.match(text)):
        return text, []
    calls, rest = list[ToolCall](), text[start.end() :]
    try:
        while not calls or rest.startswith("{"):
            value, end = _DECODER.raw_decode(rest)
            calls.append(_from_json(value))
            rest = rest[end:].lstrip("; \n")
    except (ValueError, RecursionError) as error:
        calls.append(_malformed(error))
    return rest, calls


def _tagged(text: str, read: Callable[[str], ToolCall]) -> tuple[str, list[ToolCall]]:
    calls = []

    def take(block: re.Match[str]) -> str:
        try:
            calls.append(read(block[1]))
        except (ValueError, RecursionError) as error:
            calls.append(_malformed(error))
            return block[0]
        return ""

    return _BLOCK.sub(take, text), calls


def _malformed(error: Exception) -> ToolCall:
    kind = "it is not valid JSON: " if isinstance(error, json.JSONDecodeError) else ""
    return ToolCall("", {}, f"the tool call is malformed: {kind}{error}")


def _from_json(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        raise ValueError("it has no name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if not isinstance(arguments := _DECODER.decode(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("its arguments are not an object")
    json.dumps(call, ensure_ascii=False).encode()  # raises for half of a surrogate pair, which no client can send back
    return ToolCall(name, arguments)


def _from_xml(body: str, tools: Tools) -> ToolCall:
    if not (function := _FUNCTION.fullmatch(body)) or _PARAMETER.sub("", function[2]).strip():
        raise ValueError("it must be <function=NAME>, then <parameter=KEY>VALUE</parameter> for each, then </function>")
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    properties = (schemas.get(function[1]) or {}).get("properties", {})
    arguments = {key: _typed(value, properties.get(key, {})) for key, value in _PARAMETER.findall(function[2])}
    return _from_json({"name": function[1], "arguments": arguments})


def _typed(text: str, schema: Any) -> Any:
    """Converts a parameter to the type that the tool's schema gives it. The XML format writes all values as text."""
    choices = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if not any(choices) or any("string" in choice.get("type", "") for choice in choices):
        return text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text  # the tool refuses it


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)  # models write newlines in strings
