"""`rollout.tools`: how functions are described, called, and answered for."""

import json

import pytest

from tests.support.chat import ADD, FUNCTIONS, call, converse, make_chat_tokenizer, trained_tokens
from vime.runtime.driver.inputs import Inputs
from vime.runtime.rollout.agents.tool_calls import ToolCall, bare_json, tagged_json, tagged_xml
from vime.runtime.rollout.agents.tools import Tool
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError

TOOLS = {
    "rollout.tools": [
        f"toolbox.{name}" for name in ("add", "divide", "look_up", "move", "leave", "find", "points", "huge")
    ]
}


@pytest.fixture(autouse=True)
def _import_path(monkeypatch):
    monkeypatch.syspath_prepend(FUNCTIONS)


def results(sample):
    return [message["content"] for message in sample.conversation if message["role"] == "tool"]


def test_a_function_is_described_by_its_signature_and_its_docstring():
    properties = {"a": {"description": "The first.", "type": "integer"}, "b": {"default": 0, "type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "Adds two numbers.", "parameters": parameters}
    assert Tool("toolbox.add").description == {"type": "function", "function": function}
    described = Tool("toolbox.look_up").description["function"]["parameters"]["properties"]
    assert described == {"schema": {"enum": ["label", "prompt"], "type": "string"}}


@pytest.mark.parametrize(
    ("name", "error"),
    [("undocumented", "no docstring"), ("takes_a_thread", "a type that JSON has"), ("takes_anything", r"\*anything")],
)
def test_a_function_that_cannot_be_described_is_refused(name, error):
    with pytest.raises(JobError, match=f"toolbox.{name} .*{error}"):
        Tool(f"toolbox.{name}")


def test_results_go_back_to_the_model_and_stay_out_of_the_loss(job_with):
    both = call("add", a="40", b=2) + call("divide", a=1, b=4)
    job = job_with(TOOLS | {"reward": {"function": "toolbox.count_calls"}})
    [[sample]], engines = converse(job, [both, call("look_up", schema="label"), call("move", to={"x": 3}), "four"])
    assert results(sample) == ["42", '{"quotient": 0.25}', "2", "at 3 ?"]
    assert "<tool_response>\n42\n</tool_response>\n<tool_response>\n{" in engines.tokenizer.decode(sample.tokens)
    assert trained_tokens(sample) == sum(engines.sampled, [])
    assert (sample.reward, sample.reward_parts, sample.metadata) == (4, {"calls": 3}, {"looked_up": "label"})
    assert (sample.counts["tool_calls"], sample.counts["tool_errors"], sample.status) == (4, 0, Sample.Status.COMPLETED)


@pytest.mark.parametrize(
    ("template", "reply", "told"),
    [
        ("qwen2_5", call("divide", a=1, b=0), "ZeroDivisionError: float division by zero"),
        ("qwen2_5", call("find"), "StopIteration"),
        ("qwen2_5", call("huge"), "ValueError: Exceeds the limit"),
        ("qwen2_5", call("leave"), "SystemExit: 3"),
        ("qwen2_5", call("subtract"), "there is no tool 'subtract', only add, divide"),
        ("qwen2_5", call("add", b="x", c=1), "wrong arguments for add: a: Field required; b: Input should be a valid"),
        ("qwen2_5", call("look_up", schema="label", sample=1), "wrong arguments for look_up: sample: Extra inputs"),
        ("qwen2_5", "<tool_call>{'name': 'add'}</tool_call>", "the tool call is malformed: it is not valid JSON"),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "the tool call is malformed: it has no name"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}', "the tool call is malformed: it is not valid JSON"),
        ("qwen3_coder", "<tool_call><function=add><parameter=a>1</function></tool_call>", "the tool call is malformed"),
    ],
)
def test_a_failed_call_is_told_to_the_model_and_counted(job_with, template, reply, told):
    [[sample]], engines = converse(job_with(TOOLS, template), [reply, "2"])
    [result] = results(sample)
    assert result.startswith(f"Error: {told}") and told in engines.tokenizer.decode(engines.prompts[1])
    assert (sample.counts["tool_calls"], sample.counts["tool_errors"], sample.reward) == (1, 1, 1)


def test_a_tool_may_return_objects_and_set_the_reward(job_with):
    [[sample]], _ = converse(job_with(TOOLS), [call("points"), "2"])
    assert (results(sample), sample.reward) == (['[{"x": 1}, [2]]'], 0.5)


def test_llama_may_make_several_calls_although_its_template_refuses_them(job_with):
    reply = '<|python_tag|>{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}'
    [[sample]], _ = converse(job_with(TOOLS, "llama3_1"), [reply, reply, "2"])
    assert results(sample) == ["1", "2", "1", "2"]


def test_a_call_within_the_thinking_is_not_made(job_with):
    [[sample]], _ = converse(job_with(TOOLS, "qwen3"), [f"<think>\n{call('add', a=1)}\n</think>\n\n2"])
    assert (sample.counts["turns"], sample.counts["tool_calls"]) == (1, 0)


@pytest.mark.parametrize(
    ("changes", "reply", "turns"),
    [
        ({"rollout.max_turns": 3}, call("add", a=1), 3),
        ({"rollout.max_response_tokens": 60}, call("add", a=1) + "~" * 60, 1),
        ({}, call("look_up", schema="prompt"), 1),
    ],
    ids=["turns", "response", "context"],
)
def test_a_limit_truncates_the_episode(job_with, changes, reply, turns):
    job = job_with(TOOLS | {"data.prompt_key": "question"} | changes, question="1+1=", prompt="~" * 5000)
    [[sample]], _ = converse(job, [reply])
    assert (sample.counts["turns"], sample.status, len(results(sample))) == (turns, Sample.Status.TRUNCATED, turns - 1)


def test_plain_tools_of_different_episodes_run_at_once(job_with):
    episodes, _ = converse(job_with({"rollout.tools": ["toolbox.meet"]}), [*[call("meet")] * 8, "2"], count=8)
    assert [results(sample) for [sample] in episodes] == [["met"]] * 8


@pytest.mark.parametrize(
    ("column", "shown"),
    [
        *((each, ["add", "divide"]) for each in (["divide", "add"], '["add", "divide"]', "add, divide")),
        *((each, ["add"]) for each in ("add", "['add']", [ADD], [{"name": "add"}])),
        *((each, ["add", "divide", "move"]) for each in (None, "")),
        ([], []),
    ],
)
def test_a_rows_column_chooses_among_the_tools(job_with, column, shown):
    [[sample]], engines = converse(job_with(TOOLS, tools=column), [call("move", to={"x": 1}), "2"])
    prompt = engines.tokenizer.decode(engines.prompts[0])
    assert [name for name in ("add", "divide", "move") if f'"name": "{name}"' in prompt] == shown
    assert ("at 1 ?" in results(sample)) == ("move" in shown)


def test_a_row_that_names_an_unknown_tool_is_refused_when_the_data_is_loaded(job_with):
    with pytest.raises(JobError, match=r"row 1 has the tool 'search', and rollout\.tools has only add"):
        Inputs.load(job_with(TOOLS, tools=["search"]))


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        (tagged_json, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [ToolCall("f", {"a": 1})]),
        (tagged_json, '<tool_call>{"name": "f", "arguments": {"a": "\n"}}</tool_call>', [ToolCall("f", {"a": "\n"})]),
        (bare_json, '{"name": "Ann", "age": 3}', []),
        (bare_json, 'Use {"name": "f", "parameters": {}}', []),
    ],
)
def test_what_counts_as_a_call(parser, text, calls):
    assert parser(text, [ADD]) == ("" if calls else text, calls)


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": "\\ud83d"}', "[1]", "[" * 5000], ids=range(4))
def test_arguments_that_a_client_could_not_send_back_are_malformed(arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    content, [found] = tagged_json(text, [ADD])
    assert content == text and "malformed" in found.problem


@pytest.mark.slow
def test_well_formed_calls_are_read_as_vllm_reads_them():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    kinds = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
    schema = {"type": "object", "properties": {name: {"type": kind} for name, kind in kinds.items()}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    arguments = {"text": '7\n"好" {', "count": 7, "flag": False, "items": [1, {"a": None}]}
    written = {key: value if key == "text" else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    xml = [f"<tool_call>\n<function=f>\n{each}</function>\n</tool_call>" for each in (parameters, "")]
    cases = {
        "hermes": (tagged_json, f"Well.\n{call('f', **arguments)}\n{call('f')}"),
        "llama3_json": (bare_json, "; ".join(json.dumps({"name": "f", "parameters": a}) for a in (arguments, {}))),
        "qwen3_coder": (tagged_xml, "\n".join(xml)),
    }
    tokenizer, request = make_chat_tokenizer("llama3_1"), ChatCompletionRequest(messages=[], model="m", tools=tools)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    for name, (parser, text) in cases.items():
        theirs = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools).extract_tool_calls(text, request)
        expected = [ToolCall(each.function.name, json.loads(each.function.arguments)) for each in theirs.tool_calls]
        content, calls = parser(text, tools)
        assert calls == expected == [ToolCall("f", arguments), ToolCall("f", {})]
        assert content.strip() == (theirs.content or "").strip()
