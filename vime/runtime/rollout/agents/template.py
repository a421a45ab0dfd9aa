"""Writes a conversation's messages with the chat template, and reads the model's replies."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from vime.runtime.data.chat import ChatFormat
from vime.runtime.rollout.agents.request import ApiError, ChatRequest
from vime.runtime.rollout.agents.tool_calls import Parser, ToolCall, Tools, bare_json, tagged_json, tagged_xml
from vime.runtime.sample import Messages

_MARKER = "vime-7c1e-reply"  # stands for a reply whose tokens are known
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}},
    },
}
NO_TOOLS = (
    "the model's chat template does not describe tools, or writes their calls in a format that vime cannot read; "
    "use a model with tools, such as Qwen2.5, Qwen3 or Llama 3.1, or give such a template in model.chat_template"
)


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str | None
    calls: list[ToolCall]  # malformed ones too, whose text stays in `content`
    call_ids: list[str]
    stop: str = ""  # the request's stop text that ended it, which the API leaves out

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat message for a template, with each call's arguments as a map."""
        calls = [
            {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call, call_id in zip(self.calls, self.call_ids, strict=True)
            if not call.problem
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}

    def is_repeated_by(self, message: dict[str, Any]) -> bool:
        """Whether a client has sent this reply back unedited.

        It may trim the text, restore the stop text, and drop or move the thinking.
        """
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        reasoning, content = message.get("reasoning_content", "").strip(), message["content"]
        if self.reasoning is not None and content.lstrip().startswith("<think>"):
            reasoning, content = _split_thinking(content)
        return (
            message["role"] == "assistant"
            and content.strip() in (self.content.strip(), (self.content + self.stop).strip())
            and calls == [(call.name, call.arguments) for call in self.calls if not call.problem]
            and reasoning in ("", self.reasoning)
        )


def _split_thinking(text: str) -> tuple[str, str]:
    thought, _, rest = text.partition("</think>")
    return thought.strip().removeprefix("<think>").strip(), rest.lstrip()


class Template:
    def __init__(self, chat: ChatFormat) -> None:
        self.tokenizer, self.arguments = chat.tokenizer, chat.arguments
        source = json.dumps(self.tokenizer.chat_template)  # a model may have several
        self.has_thinking, self._has_developer = "</think>" in source, "developer" in source

    def opening(self, request: ChatRequest) -> str:
        """Renders the whole prompt of a request that continues no earlier turn."""
        return self._render(request.messages, request.tools, request.chat_template_kwargs)

    def continuation(self, request: ChatRequest, num_known: int) -> str | None:
        """What the template writes after the text of the reply that ends the first `num_known` messages.

        How it would write those does not matter, so it may drop their thinking or reformat their calls. None if it
        would write a new message before that reply, as some templates do with every system message.
        """
        earlier, new = request.messages[: num_known - 1], request.messages[num_known:]
        earlier = [{"role": "assistant", "content": "."} if each["role"] == "assistant" else each for each in earlier]

        def around_reply(later: Messages) -> tuple[str, str, str]:
            messages = [*earlier, {"role": "assistant", "content": _MARKER}, *later]
            return self._render(messages, request.tools, request.chat_template_kwargs).partition(_MARKER)

        before, marker, after = around_reply(new)
        others = [each for each in new if each["role"] not in ("system", "developer")]
        return after if marker and (len(others) == len(new) or around_reply(others)[0] == before) else None

    def read(self, text: str, request: ChatRequest, is_thinking: bool, number: int) -> Reply:
        """Parses a reply into its thinking, its text and its tool calls.

        `is_thinking` says that the prompt has opened <think>. `number` makes the calls' ids unique.
        """
        end, stop = min(((text.find(each), each) for each in request.stop if each in text), default=(len(text), ""))
        text, reasoning, calls = text[:end], None, list[ToolCall]()
        if self.has_thinking and (is_thinking or text.lstrip().startswith("<think>")):
            reasoning, text = _split_thinking(text)
        if request.tools and request.tool_choice != "none" and self.parser:
            text, calls = self.parser(text, request.tools)
        ids = [f"call_{number}_{index}" for index in range(len(calls))]
        return Reply(text.strip() if calls else text, reasoning, calls, ids, stop)

    @cached_property
    def parser(self) -> Parser | None:
        """The parser for this template's format of tool calls, if there is one. Each is tried on a rendered call."""
        call = ToolCall("probe_tool", {"x": 7})
        try:
            is_described = call.name in self._render([{"role": "user", "content": "?"}], [_PROBE_TOOL], {})
            written = self.written_call(call, [_PROBE_TOOL])
        except ApiError:
            return None
        parsers = (each for each in (tagged_json, tagged_xml, bare_json) if each(written, [_PROBE_TOOL])[1] == [call])
        return next(parsers, None) if is_described else None

    def written_call(self, call: ToolCall, tools: Tools) -> str:
        """The text of a reply that makes this call, without the end of its turn."""

        def rendered(reply: dict[str, Any]) -> str:
            messages = [{"role": "user", "content": "?"}, reply, {"role": "user", "content": "!"}]
            return self._render(messages, tools, {})

        before, _, after = rendered({"role": "assistant", "content": _MARKER}).partition(_MARKER)
        return rendered(Reply("", None, [call], ["probecall"]).message).removeprefix(before).removesuffix(after)

    def _render(self, messages: Messages, tools: Tools, arguments: dict[str, Any]) -> str:
        if not self._has_developer:  # OpenAI's newer name for system, which a template would drop
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if any(len(each.get("tool_calls", ())) > 1 for each in messages) and self.parser is bare_json:
            messages = list(chain.from_iterable(map(_with_one_call_each, messages)))  # Llama's refuses several
        fixed = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False, "chat_template": None}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **self.arguments | arguments | fixed))
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(f"The chat template refuses these messages: {error}", param="messages") from None


def _with_one_call_each(message: dict[str, Any]) -> Messages:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
