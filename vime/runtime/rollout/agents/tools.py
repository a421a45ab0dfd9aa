"""`rollout.tools`: describes Python functions to the model, and calls them in a loop."""

import asyncio
import inspect
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from vime.runtime.data.dataset import Prompt
from vime.runtime.data.rows import Row
from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.request import ApiError, ChatRequest, ContextFull
from vime.runtime.rollout.agents.tool_calls import ToolCall
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import Hook
from vime.runtime.system.nested import as_json
from vime.spec.models import Job

MAX_THREADS = 256
_GIVEN_BY_VIME = "sample"  # a tool's parameter that is hidden from the model

log = logging.getLogger(__name__)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, path: str) -> None:
        from transformers.utils.chat_template_utils import parse_google_format_docstring

        self.hook = Hook.load("tool", path)
        if not (docstring := inspect.getdoc(self.hook.function)):
            raise JobError(f"{self.hook.name} has no docstring; write one, which tells the model what it does")
        summary, described, _ = parse_google_format_docstring(docstring)
        try:
            fields = self._fields(described or {})
            self._arguments = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
            fix = "give each parameter a name, and a type that JSON has"
            raise JobError(f"{self.hook.name} cannot be described to the model: {cause}; {fix}") from None
        parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        function = {"name": path.rpartition(".")[2], "description": summary, "parameters": parameters}
        self.description = {"type": "function", "function": function}

    def _fields(self, described: dict[str, str]) -> dict[str, Any]:
        """The tool's parameters as pydantic fields, under aliases: pydantic reserves names such as `schema`."""
        hints, fields = get_type_hints(self.hook.function, include_extras=True), {}
        for name, parameter in self.hook.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ValueError(f"it has the parameter {parameter}")
            if name != _GIVEN_BY_VIME:
                settings: dict[str, Any] = {"description": described[name]} if name in described else {}
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"field_{name}"] = (hints.get(name, Any), Field(default, alias=name, **settings))
        return fields

    def checked(self, arguments: dict[str, Any], sample: Sample) -> dict[str, Any]:
        """Validates the model's arguments, and adds the sample if the tool takes it. Raises ValidationError."""
        valid = self._arguments.model_validate(arguments)
        values = {field.removeprefix("field_"): getattr(valid, field) for field in valid.model_fields_set}
        return values | ({_GIVEN_BY_VIME: sample} if _GIVEN_BY_VIME in self.hook.parameters else {})


class _CallFailed(Exception):
    """A tool call has failed. The text goes to the model as the tool's reply."""


class _Raised(Exception):
    """Carries a tool's StopIteration out of its thread."""


def _as_text(result: Any) -> str:
    return json.dumps(to_jsonable_python(result, fallback=as_json), ensure_ascii=False)


class ToolLoop:
    name = "the loop over rollout.tools"

    def __init__(self, job: Job) -> None:
        self.max_turns = job.rollout.max_turns
        self.tools = dict(zip(job.rollout.tool_names, map(Tool, job.rollout.tools), strict=True))
        self._threads = ThreadPoolExecutor(MAX_THREADS, "tool")
        self._num_raised = 0

    def tools_for(self, prompt: Prompt) -> dict[str, Tool]:
        return {name: self.tools[name] for name in Row(prompt.origin, prompt.row).chosen_tools(list(self.tools))}

    async def run(self, conversation: Conversation) -> None:
        """Calls the model and its tools in turn, until a reply has no call or a limit is reached."""
        prompt, messages = conversation.session.prompt, list(conversation.sample.messages)
        tools = self.tools_for(prompt)
        descriptions = [tool.description for tool in tools.values()]
        for turns_left in reversed(range(self.max_turns)):
            try:
                request = ChatRequest(messages=messages, tools=descriptions)
                [turn] = await conversation.answer(request, await conversation.context_of(request))
            except ContextFull:
                return
            except (ApiError, ValidationError) as error:
                raise JobError(f"{self.name} failed on {prompt.origin}: {error}") from None
            conversation.is_truncated |= bool(turn.reply.calls) and not turns_left
            if conversation.is_truncated or not turn.reply.calls:
                return
            messages.append(turn.reply.message)
            for call, call_id in zip(turn.reply.calls, turn.reply.call_ids, strict=True):
                try:
                    result = await self._result(call, tools, conversation)
                except _CallFailed as error:
                    result = f"Error: {error}"
                    conversation.counts["tool_errors"] += call.name in tools  # the others are counted already
                text = result.encode(errors="replace").decode()
                messages.append({"role": "tool", "tool_call_id": call_id, "name": call.name, "content": text})

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _result(self, call: ToolCall, tools: dict[str, Tool], conversation: Conversation) -> str:
        if call.problem or not (tool := tools.get(call.name)):
            raise _CallFailed(call.problem or f"there is no tool {call.name!r:.80}, only {', '.join(tools)}")
        try:
            arguments = tool.checked(call.arguments, conversation.sample)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise _CallFailed(f"wrong arguments for {call.name}: {'; '.join(problems)}") from None
        with conversation.session.inside(tool.hook.name, may_block=True):
            try:
                result = await self._call(tool.hook.function, arguments)
                return result if isinstance(result, str) else _as_text(result)
            except (Exception, SystemExit) as raised:
                cause = raised.__cause__ if isinstance(raised, _Raised) and raised.__cause__ else raised
                self._note_exception(tool, conversation.session.prompt.origin, cause)
                raise _CallFailed(f"{type(cause).__name__}: {cause}") from None

    async def _call(self, function: Any, arguments: dict[str, Any]) -> Any:
        """Calls a tool. A plain function runs in a thread, so that it holds up no other episode."""

        def call_plain() -> Any:
            try:
                return function(**arguments)
            except StopIteration as error:  # a future cannot hold it, and would never be done
                raise _Raised from error

        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        result = await asyncio.get_running_loop().run_in_executor(self._threads, call_plain)
        return await result if inspect.isawaitable(result) else result

    def _note_exception(self, tool: Tool, origin: str, error: BaseException) -> None:
        self._num_raised += 1
        if self._num_raised.bit_count() == 1:  # 1, 2, 4...
            log.debug(f"{tool.hook.name} raised", exc_info=error)
            log.warning(
                f"{tool.hook.name} raised {type(error).__name__}: {error!s:.200} on {origin}; "
                f"the model is told so (exceptions so far: {self._num_raised})"
            )
