"""The trainer gets the tokens that were sampled, and the model sees what its template would show it."""

import asyncio
import json
import random
from collections import Counter

import pytest

from tests.support.chat import ADD, ask, call, converse, make_chat_tokenizer, trained_tokens, user
from vime.runtime.rollout.agents.request import ApiError
from vime.runtime.sample import Sample

THINK = "<think>\nhm {0}\n</think>\n\n"
XML_CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n{0}\n</parameter>\n<parameter=b>\n1\n</parameter>\n"
    "</function>\n</tool_call>"
)
CALLS = {
    "qwen3": lambda n: THINK.format(n) + call("add", a=n, b=1),
    "qwen3_instruct_2507": lambda n: call("add", a=n, b=1),
    "qwen2_5": lambda n: f"Step {n}.\n" + call("add", a=n, b=1),
    "llama3_1": lambda n: json.dumps({"name": "add", "parameters": {"a": n, "b": 1}}),
    "llama3_2": lambda n: json.dumps({"name": "add", "parameters": {"a": n, "b": 1}}),
    "qwen3_coder": XML_CALL.format,
    "qwen3_5_nothink": XML_CALL.format,
}


def result_of(reply):
    [made] = reply["tool_calls"]
    return {"role": "tool", "tool_call_id": made["id"], "content": str(sum(made["function"]["arguments"].values()))}


def rendered(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments)


@pytest.mark.parametrize(("template", "drops_thinking"), [*((each, False) for each in CALLS), ("qwen3", True)])
def test_a_tool_loop_of_ten_turns_is_one_sequence_that_matches_the_template(job_with, template, drops_thinking):
    history, date = [{"role": "system", "content": "Be exact."}, user("count")], {"date_string": "1 May 2025"}

    async def talk(conversation):
        sent = list(history)
        for _ in range(9):
            [reply] = await ask(conversation, sent, tools=[ADD])
            history.extend([reply, result_of(reply)])
            sent += [reply | {"reasoning_content": None} if drops_thinking else reply, result_of(reply)]
        await ask(conversation, sent, tools=[ADD])

    job = job_with({"data.chat_template": date}, template)
    [[sample]], engines = converse(job, [*map(CALLS[template], range(9)), "It is 2"], talk)
    tokenizer = engines.tokenizer
    assert [message["content"] for message in history[3::2]] == [str(n + 1) for n in range(9)]
    for turn, prompt in enumerate(engines.prompts):
        assert tokenizer.decode(prompt) == rendered(tokenizer, history[: 2 + 2 * turn], tools=[ADD], **date)
        assert sample.tokens[: len(prompt)] == prompt
    assert trained_tokens(sample) == sum(engines.sampled, [])
    assert sample.rollout_log_probs == [-mask for mask in sample.loss_mask]
    assert (sample.reward, sample.response, sample.status) == (1, "It is 2", Sample.Status.COMPLETED)
    assert sample.counts.items() >= {"turns": 10, "branches": 1, "tool_calls": 9, "tool_errors": 0}.items()
    assert sample.conversation == [*history, {"role": "assistant", "content": "It is 2"}]


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_6"])
def test_a_tool_call_is_read_after_thinking_that_the_template_opened(job_with, template):
    async def talk(conversation):
        [reply] = await ask(conversation, [user("count")], tools=[ADD])
        await ask(conversation, [user("count"), reply, result_of(reply)], tools=[ADD])

    replies = [f"hm\n</think>\n\n{text}" for text in (XML_CALL.format(1), "It is 2")]
    [[sample]], engines = converse(job_with(template=template), replies, talk)
    _, asked, result, answer = sample.conversation
    assert (asked["reasoning_content"], result["content"], answer["content"]) == ("hm", "2", "It is 2")
    assert trained_tokens(sample) == sum(engines.sampled, [])
    assert sample.counts.items() >= {"turns": 2, "branches": 1, "tool_calls": 1, "tool_errors": 0}.items()


@pytest.mark.parametrize("thinks", [True, False])
def test_qwen3_keeps_the_thinking_that_its_template_would_drop(job_with, thinks):
    async def talk(conversation):
        [reply] = await ask(conversation, [user("a")])
        assert reply == {"role": "assistant", "content": "b", **({"reasoning_content": "hm 1"} if thinks else {})}
        await ask(conversation, [user("a"), {"role": "assistant", "content": "b"}, user("c")])

    job = job_with({"data.chat_template": {"enable_thinking": thinks}}, "qwen3")
    [[_]], engines = converse(job, [THINK.format(1) * thinks + "b"], talk)
    empty = "" if thinks else "<think>\n\n</think>\n\n"
    assert engines.tokenizer.decode(engines.prompts[1]) == (
        f"<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{empty or THINK.format(1)}b<|im_end|>\n"
        f"<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{empty}"
    )


def test_a_reply_that_was_cut_off_gets_an_end_of_turn_that_is_not_trained(job_with):
    async def talk(conversation):
        [first] = await ask(conversation, history := [user("a")], max_tokens=3)
        [second] = await ask(conversation, history := [*history, first, user("b")], stop="STOP")
        assert (first["content"], second["content"]) == ("~~~", "~~")
        await ask(conversation, [*history, second, user("c")])

    [[sample]], engines = converse(job_with(), ["~~~~~", "~~STOP~~", "~"], talk)
    decode = engines.tokenizer.decode
    assert decode(trained_tokens(sample)) == "~~~~~STOP~<|im_end|>"
    assert "~~~<|im_end|>\n<|im_start|>user\nb" in decode(sample.tokens)
    assert "~~STOP<|im_end|>\n<|im_start|>user\nc" in decode(sample.tokens)


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_1"])
def test_text_that_would_tokenize_differently_the_second_time(job_with, template):
    """Random tokens, broken UTF-8 among them, in random trees of calls with random edits."""
    tokenizer, num_differing = make_chat_tokenizer(template), 0
    for seed in range(12):
        rng = random.Random(seed)
        replies = [[*rng.choices(range(8, 448), k=rng.randint(4, 20)), tokenizer.eos_token_id] for _ in range(12)]
        num_differing += sum(tokenizer.encode(tokenizer.decode(reply)) != reply for reply in replies)
        continued = {}

        async def talk(conversation, rng=rng, continued=continued):
            histories = [[]]
            for number in range(12):
                messages = list(histories[at := rng.choice([number, number, rng.randint(0, number)])])
                if messages and rng.random() < 0.2:
                    edited = rng.randrange(len(messages))
                    messages[edited] = messages[edited] | {"content": f"edit {number}"}
                elif at:
                    continued[number] = at - 1
                messages = json.loads(json.dumps([*messages, user(f"turn {number}")]))
                histories.append([*messages, *await ask(conversation, messages)])

        [episode], engines = converse(job_with(template=template), replies, talk)
        calls = [(*prompt, *reply) for prompt, reply in zip(engines.prompts, replies, strict=True)]
        for number, earlier in continued.items():
            assert calls[number][: len(calls[earlier])] == calls[earlier]
        # Each sampled token is trained on once, after exactly the tokens that the engine had seen.
        starts = map(len, engines.prompts)
        sampled = Counter(c[: at + 1] for c, start in zip(calls, starts, strict=True) for at in range(start, len(c)))
        trained = Counter(
            tuple(s.tokens[: at + 1]) for s in episode for at, mask in enumerate(s.loss_mask, s.prompt_length) if mask
        )
        assert trained == sampled
    assert num_differing > 100


def dialogue(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("texts", "parameters", "cause", "num_shared"),
    [
        (["a", " user\n", "b", "system", "c"], {}, None, 2),
        (["a", "user", "b", "2", "c"], {}, "the reply to call 2 was edited or left out, at message 4", 1),
        (["a", "user", "B", "system", "c"], {}, "message 3 (user) differs from that of call 2", 1),
        (["a", "user", "b"], {}, "it has the same messages as call 2", 1),
        (["a", "user"], {}, "it ends before message 3 of call 2", 1),
        (["summary"], {}, "message 1 (user) differs from that of call 1", 0),
        (["a", "user", "b"], {"tools": [ADD]}, "its tools differ from those of call 1", 0),
    ],
)
def test_an_edited_history_branches_and_names_the_cause(job_with, texts, parameters, cause, num_shared):
    async def talk(conversation):
        await ask(conversation, dialogue("a"))
        await ask(conversation, dialogue("a", "user", "b"))
        await ask(conversation, dialogue(*texts), **parameters)

    tokenizer = make_chat_tokenizer("qwen2_5")
    by_letter = [[*sum(map(tokenizer.encode, word), []), tokenizer.eos_token_id] for word in ("user", "system")]
    [episode], engines = converse(job_with(), [*by_letter, "it is 2"], talk)
    assert [sample.branch_cause for sample in episode] == [None, *filter(None, [cause])]
    assert {(sample.reward, sample.response) for sample in episode} == {(1, "it is 2")}
    assert sum(map(trained_tokens, episode), []) == sum(engines.sampled, [])
    for prompt, reply in list(zip(engines.prompts, by_letter, strict=False))[:num_shared]:
        assert engines.prompts[2][: len(prompt) + len(reply)] == prompt + reply
    if cause:
        assert tokenizer.decode(engines.prompts[2]) == rendered(tokenizer, dialogue(*texts), **parameters)


def test_concurrent_calls_with_equal_replies_are_each_continued(job_with):
    async def talk(conversation):
        async def thread():
            [reply] = await ask(conversation, [user("a")])
            await ask(conversation, [user("a"), reply, user("b")])

        await asyncio.gather(thread(), thread(), ask(conversation, [user("c")], n=2))

    [episode], engines = converse(job_with(), ["same"], talk)
    assert sorted(len(sample.conversation) for sample in episode) == [2, 2, 4, 4]
    assert len({request["seed"] for request in engines.requests}) == 6


def test_a_call_is_limited_by_the_response_and_the_episode_by_the_context(job_with):
    async def talk(conversation):
        messages = [user("a")]
        with pytest.raises(ApiError, match="maximum context length is 600 tokens"):
            while True:
                messages += [*await ask(conversation, messages, max_tokens=10**6), user("b")]

    job = job_with({"rollout.max_context_tokens": 600, "rollout.max_response_tokens": 200})
    [[sample]], engines = converse(job, ["~" * 300], talk)
    assert [len(each) for each in engines.sampled[:2]] == [200, 200]
    assert (len(sample.tokens), sample.status) == (600, Sample.Status.TRUNCATED)


def test_a_developer_message_is_not_dropped_by_a_template_that_lacks_the_role(job_with):
    async def talk(conversation):
        parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
        await ask(conversation, [{"role": "developer", "content": parts}, user("a")])

    _, engines = converse(job_with(), ["b"], talk)
    assert engines.tokenizer.decode(engines.prompts[0]).startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize("template", ["smollm2", "llama3", "glm4moe"])
def test_tools_are_refused_if_the_template_hides_them_or_has_another_format(job_with, template):
    async def talk(conversation):
        with pytest.raises(ApiError, match=r"model\.chat_template"):
            await ask(conversation, [user("a")], tools=[ADD])

    _, engines = converse(job_with(template=template), ["b"], talk)
    assert engines.prompts == []


@pytest.mark.parametrize("sent_back", ["<code>1</code>", "<think>hm 1</think> <code>1"])
def test_restoring_the_stop_text_or_the_thinking_is_no_edit(job_with, sent_back):
    async def talk(conversation):
        await ask(conversation, dialogue("a"), stop="</code>")
        await ask(conversation, dialogue("a", sent_back, "b"))

    [episode], _ = converse(job_with(template="qwen3"), [THINK.format(1) + "<code>1</code> and more"], talk)
    assert len(episode) == 1


@pytest.mark.parametrize(("template", "num_branches"), [("deepseek_r1_distill", 2), ("qwen2_5", 1)])
def test_a_later_system_message_is_shown_even_if_the_template_moves_it_up(job_with, template, num_branches):
    async def talk(conversation):
        [reply] = await ask(conversation, [user("a")])
        await ask(conversation, [user("a"), reply, {"role": "system", "content": "Be brief."}, user("c")])

    [episode], engines = converse(job_with(template=template), ["</think>b"], talk)
    assert len(episode) == num_branches and "Be brief." in engines.tokenizer.decode(engines.prompts[1])


def test_a_branch_may_repeat_several_calls_that_llamas_template_would_refuse(job_with):
    async def talk(conversation):
        [reply] = await ask(conversation, [user("a")], tools=[ADD])
        await ask(conversation, [user("A"), reply, user("b")], tools=[ADD])

    _, engines = converse(job_with(template="llama3_1"), ["; ".join(map(CALLS["llama3_1"], (1, 2)))], talk)
    assert all(CALLS["llama3_1"](n) in engines.tokenizer.decode(engines.prompts[1]) for n in (1, 2))


def test_an_agents_own_limit_does_not_truncate_the_episode(job_with):
    async def talk(conversation):
        await ask(conversation, [user("a")], max_tokens=1)

    [[sample]], _ = converse(job_with(), ["~~~"], talk)
    assert (sample.response, sample.status) == ("~", Sample.Status.COMPLETED)
