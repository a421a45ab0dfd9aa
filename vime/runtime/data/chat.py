"""Formats a stored prompt as the model's input text. An invalid prompt raises ValueError."""

import ast
import re
from typing import Any

from vime.runtime.sample import Messages
from vime.runtime.system.errors import JobError
from vime.runtime.system.nested import from_json_text
from vime.spec.models.inputs import Data

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_GIVE_TEMPLATE = "name a Jinja file in model.chat_template (docs/models.md has one)"


class ChatFormat:
    def __init__(self, data: Data, tokenizer: Any) -> None:
        self.tokenizer, self.is_on = tokenizer, data.chat_template is not False
        if self.is_on and not tokenizer.chat_template:
            raise JobError(
                f"the model has no chat template; {_GIVE_TEMPLATE}, or for prompts of plain text, "
                "set data.chat_template: false"
            )
        given = data.chat_template if isinstance(data.chat_template, dict) else {}
        self.arguments = {"add_generation_prompt": not given.get("continue_final_message")} | given
        markers = (token.content for token in tokenizer.added_tokens_decoder.values())
        self.markers = tuple(marker for marker in markers if self.is_on and self._opens_a_chat(marker))
        self._automatic_bos = tuple(tokenizer.convert_ids_to_tokens(tokenizer.encode("")[:1]))

    def _opens_a_chat(self, marker: str) -> bool:
        return marker == self.tokenizer.bos_token or bool(re.search("im_start|header_id|User", marker))

    def messages(self, prompt: Any, suffix: str = "") -> Messages:
        """Converts a prompt to validated chat messages. Plain text becomes one user message."""
        if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
            prompt = _parse_messages(prompt)
        if isinstance(prompt, str):
            if prompt.lstrip().startswith(self.markers):
                raise ValueError("already has a chat template's markers; set data.chat_template: false")
            messages = [{"role": "user", "content": prompt}]
        elif not isinstance(prompt, list):
            raise ValueError(f"is {prompt!r:.80}, neither text nor a list of messages")
        elif not self.is_on:
            also = "" if self.tokenizer.chat_template else f", and a template, which the model lacks; {_GIVE_TEMPLATE}"
            raise ValueError(f"holds messages, which need data.chat_template: true{also}")
        else:
            messages = [checked_message(message) for message in prompt]
        question = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if question is None or not question["content"].strip():
            raise ValueError("is empty" if question else "has no message whose role is user")
        if messages[-1]["role"] == "assistant" and not self.arguments.get("continue_final_message"):
            raise ValueError("ends with the assistant's message, which would give the answer away; remove it")
        question["content"] += suffix
        return messages

    def render(self, chats: list[Messages]) -> list[str]:
        if not self.is_on:
            return [messages[0]["content"] for messages in chats]
        try:
            return list(self.tokenizer.apply_chat_template(chats, tokenize=False, **self.arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"does not suit the chat template, or data.chat_template: {error}") from None

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=self._lacks_special_tokens(text)))

    def count_tokens(self, texts: list[str]) -> list[int]:
        backend, lacks = getattr(self.tokenizer, "backend_tokenizer", None), set(map(self._lacks_special_tokens, texts))
        if backend is None or len(lacks) != 1:
            return [len(self.encode(text)) for text in texts]
        backend.no_truncation()
        backend.no_padding()
        return list(map(len, backend.encode_batch_fast(texts, add_special_tokens=lacks.pop())))

    def _lacks_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer should add BOS. A chat template writes it, whether applied here or earlier."""
        return not self.is_on and not text.lstrip().startswith(self._automatic_bos)


def _parse_messages(text: str) -> Any:
    if (parsed := from_json_text(text)) is not text:
        return parsed
    try:
        return ast.literal_eval(text.strip())  # as pandas and str() write them
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise ValueError("looks like messages saved as text, but is not valid JSON") from None


def checked_message(message: Any) -> dict[str, Any]:
    """Returns the message with its content as one text."""
    if not isinstance(message, dict) or "role" not in message or "content" not in message:
        raise ValueError(f"has the item {message!r:.80}; a message needs a role and a content")
    role, content = message["role"], message["content"]
    if role not in _ROLES:  # templates silently drop such a message
        raise ValueError(f"has the role {role!r:.40}; use one of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else []
        kind = next((part.get("type") for part in parts if isinstance(part, dict) and not _is_text_part(part)), None)
        found = f"a part of the type {kind!r:.40}" if kind else f"the content {content!r:.80}"
        raise ValueError(f"has {found}; only text can be used")
    # Parquet gives each message the keys of all the others, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
