"""Scripts the replies for a job's tools or agent, since a random model calls no tool, and prints one episode."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from vime.runtime.engines.pool import Completion
from vime.runtime.output.report.samples import shortened
from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.request import ChatRequest
from vime.runtime.rollout.agents.template import Template
from vime.runtime.rollout.agents.tool_calls import ToolCall
from vime.runtime.rollout.agents.turns import Context
from vime.runtime.rollout.sampling import SamplingParams
from vime.runtime.rollout.session import Session
from vime.runtime.sample import Episode, Sample
from vime.runtime.system.errors import JobError

MAX_TOOLS_CALLED = 4
WRONG_ANSWER = "987654"
_EXAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "null": None}
_MAX_BRANCHES_SHOWN, _MAX_CHARACTERS = 8, 1500


def read_replies(path: Path) -> list[str]:
    try:
        replies = yaml.load(path.read_bytes(), yaml.BaseLoader)  # which keeps each value as text
    except (OSError, yaml.YAMLError) as error:
        raise JobError(f"cannot read --replies: {error}") from None
    if not isinstance(replies, list) or not all(isinstance(reply, str) for reply in replies):
        raise JobError(f"{path} must be a YAML or JSON list of texts, with one for each call of the model")
    return replies


def right_answer(sample: Sample) -> str:
    """Returns the end of the label, since a label may be a whole worked solution."""
    return str(sample.label)[-64:]


class ScriptedConversation(Conversation):
    """A conversation with scripted text. Its tokens are still those that the engines sampled, so it can be trained."""

    def __init__(self, replies: list[str], session: Session, template: Template, sample: Sample) -> None:
        super().__init__(session, template, sample)
        self._replies, self._called = iter(replies), set[str]()

    async def draw(self, request: ChatRequest, context: Context, params: SamplingParams) -> tuple[Completion, str]:
        text = self.next_reply(request, context)
        completion, _ = await super().draw(request, context, params)
        return replace(completion, is_truncated=False), text

    def next_reply(self, request: ChatRequest, context: Context) -> str:
        """Returns the next text: first the user's replies, then a call of each tool, then a right or wrong answer."""
        if (given := next(self._replies, None)) is not None:
            return given
        opening = "" if context.is_thinking else "<think>\n"
        thinking = f"{opening}A scripted thought.\n</think>\n\n" if self.template.has_thinking else ""
        functions = [tool["function"] for tool in request.tools if tool["function"]["name"] not in self._called]
        most = min(MAX_TOOLS_CALLED, self.session.job.rollout.max_turns - 1)
        if functions and request.tool_choice != "none" and len(self._called) < most:
            self._called.add(name := functions[0]["name"])
            schema = functions[0].get("parameters") or {}
            return thinking + self.template.written_call(ToolCall(name, _example(schema, schema)), request.tools)
        is_right = self.sample.index % 2 == 0 and self.sample.label is not None
        answer = right_answer(self.sample) if is_right else WRONG_ANSWER
        return f"{thinking}\\boxed{{{answer}}}\n#### {answer}\nAnswer: {answer}"


class ShownConversation(ScriptedConversation):
    """A conversation to print. Its tokens are those of the scripted text, so it needs no engine."""

    async def draw(self, request: ChatRequest, context: Context, params: SamplingParams) -> tuple[Completion, str]:
        codec, text = self.session.codec, self.next_reply(request, context)
        stops = codec.stop_tokens_after(context.tokens)
        stop = next((token for token in reversed(context.all_tokens) if token in stops), stops[0])
        tokens = [*codec.chat.encode(text), stop]
        return Completion(tokens, [-1.0] * len(tokens), is_truncated=False), text


def _example(schema: dict[str, Any], root: dict[str, Any], depth: int = 0) -> Any:
    """The simplest value of a JSON schema."""
    if depth > 8:
        return None
    if reference := schema.get("$ref"):
        return _example(root.get("$defs", {}).get(reference.rpartition("/")[2], {}), root, depth + 1)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return _example(choices[0], root, depth + 1)
    if values := schema.get("enum") or schema.get("examples"):
        return values[0]
    kind = schema.get("type", "string" if depth else "object")
    if (kind := kind[0] if isinstance(kind, list) else kind) != "object":
        return _EXAMPLES.get(kind, "1")
    properties = schema.get("properties", {})
    return {name: _example(properties.get(name, {}), root, depth + 1) for name in schema.get("required", ())}


def picture(episode: Episode, tokenizer: Any, unapplied: dict[str, Any]) -> str:
    """Shows each branch as the model sees it."""
    first = episode[0]
    lines = ["One episode, with scripted replies. The tokens in the loss are between « and »."]
    for number, sample in enumerate(episode[:_MAX_BRANCHES_SHOWN], 1):
        cause = f", since {sample.branch_cause}" if sample.branch_cause else ""
        counts = f"{len(sample.tokens):,} tokens, of which {sum(sample.loss_mask or ()):,} are trained"
        lines += ["", f"Branch {number}{cause}: {counts}"]
        lines += (f"  | {line}".rstrip() for line in "".join(_marked(sample, tokenizer)).splitlines())
    if more := episode[_MAX_BRANCHES_SHOWN:]:
        lines += ["", *(f"Branch {at}, since {s.branch_cause}" for at, s in enumerate(more, _MAX_BRANCHES_SHOWN + 1))]
    totals = ", ".join(f"{name} {first.counts[name]}" for name in ("turns", "branches", "tool_calls", "tool_errors"))
    lines += ["", f"Reward {first.reward:g}, {first.status.value}; {totals}"]
    if first.reward_error:
        lines.append(f"It scored on_error: {first.reward_error}")
    if unapplied:
        listed = ", ".join(f"{name}={value!r:.40}" for name, value in unapplied.items())
        lines.append(f"Not applied, since the spec decides how tokens are sampled: {listed}")
    return "\n".join(lines)


def _marked(sample: Sample, tokenizer: Any) -> Iterator[str]:
    mask = [0] * sample.prompt_length + (sample.loss_mask or [])
    for is_trained, run in groupby(zip(mask, sample.tokens, strict=True), lambda pair: pair[0]):
        text = shortened(tokenizer.decode([token for _, token in run]), _MAX_CHARACTERS)
        yield f"«{text}»" if is_trained else text
