"""Imports verl's loop over tools. The functions' names are in files that import does not read."""

import operator
import posixpath

from vime.importers.options import computed
from vime.importers.verl.overrides import ROLLOUT, Overrides
from vime.spec.loading.placeholders import placeholder
from vime.spec.models.rollout import MAX_CALLS

_TURNS = f"{ROLLOUT}.multi_turn"


def import_tools(options: Overrides) -> None:
    draft, classes, functions = options.draft, f"{_TURNS}.tool_config_path", f"{_TURNS}.function_tool_path"
    is_on = (
        options.peek(f"{_TURNS}.enable") is True or options.peek(f"{ROLLOUT}.agent.default_agent_loop") == "tool_agent"
    )
    if not (is_on and (classes in options or functions in options)):
        return
    tools = []
    if path := options.text(functions, "rollout.tools"):
        folder, file = posixpath.split(options.nearby.absolute(path))
        tools.append(placeholder(f"MODULE.NAME for each function of {file}, without verl's decorator"))
        draft.set("python_path", list(dict.fromkeys([*draft.settings.get("python_path", ()), folder])))
    if classes in options:
        tools.append(placeholder("a function for each tool of tool_config_path"))
        options.refuse(classes, "its tools are classes; write each as a function for rollout.tools (docs/agents.md)")
    draft.set("rollout.tools", tools)
    options.mark_mapped(f"{_TURNS}.enable", "rollout.tools")
    if options.peek(loop := f"{ROLLOUT}.agent.default_agent_loop") == "tool_agent":
        options.mark_mapped(loop, "rollout.tools")
    _import_limits(options)
    options.drop("vime reads calls as the chat template writes them", f"{_TURNS}.format")
    for name in ("max_parallel_calls", "max_tool_response_length", "num_repeat_rollouts"):
        if f"{_TURNS}.{name}" in options:
            options.refuse(f"{_TURNS}.{name}", "vime makes each call of a reply, and gives the model its whole result")
    draft.notes.append(
        "verl makes one call a turn, and by default cuts its result to 256 characters. vime does neither."
    )


def _import_limits(options: Overrides) -> None:
    replies, results = (
        options.value(f"{_TURNS}.max_{role}_turns", "rollout.max_turns") for role in ("assistant", "user")
    )
    turns = computed(
        "the model's most replies", lambda a, b: min(a, b + 1, MAX_CALLS), replies or MAX_CALLS, results or MAX_CALLS
    )
    options.draft.set("rollout.max_turns", turns, "" if replies or results else "verl has no limit")
    if not options.draft.has("rollout.max_context_tokens"):
        lengths = (options.peek(f"data.max_{part}_length", 512) for part in ("prompt", "response"))
        context = computed("the prompt's and the response's limits together", operator.add, *lengths)
        options.draft.set("rollout.max_context_tokens", context, "verl's response limit covers all turns")
