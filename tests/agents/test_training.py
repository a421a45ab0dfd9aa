"""From conversations to an update: an episode counts once, however many branches it has."""

import asyncio
import random

import pytest

from tests.support.chat import ADD, ask, converse, user
from tests.support.parity import PARITY_JOB, PlainTrainer, assert_step_matches, scored
from tests.support.ranks import ForkedRanks
from vime.runtime.algorithm.updates import Algorithm
from vime.runtime.batching.sequence import sequences_of
from vime.runtime.output.checkpoints.lookahead import load_lookahead, save_lookahead
from vime.runtime.rewards.base import Score
from vime.runtime.rollout.metrics import rollout_metrics
from vime.spec.job_file import JobFile

AGENT = {"rollout.agent": {"function": "plain_agent.run", "on_error": 0}}


def group_with(job, num_branches, rewards, reply="~~~"):
    async def talk(conversation):
        at = conversation.sample.index
        [first] = await ask(conversation, [user("a")])
        await asyncio.gather(*(ask(conversation, [user("a"), first, user(str(n))]) for n in range(num_branches[at])))
        return Score(rewards[at], {"part": rewards[at]}, "it failed" if rewards[at] else None)

    return scored([converse(job, [reply], talk, len(rewards))[0]])


def test_advantages_weights_and_metrics_count_an_episode_once(job_with, tmp_path):
    job = job_with(AGENT | {"algorithm.advantage": "centered", "train.samples_per_update": 4})
    save_lookahead(tmp_path, group_with(job, [5, 1, 1, 1], [1, 0, 0, 0]))
    [group] = groups = load_lookahead(tmp_path, 0)  # as after a resume
    [update] = Algorithm.of(job).plan(groups)
    assert [each.columns["advantages"] for each in sequences_of(groups)] == [0.75] * 5 + [-0.25] * 3
    assert [len(episode) for episode in group] == [5, 1, 1, 1]
    weights = [float(each.column("weights").sum()) for each in update]
    assert [sum(weights[:5]), *weights[5:]] == pytest.approx([0.25] * 4)
    expected = {"reward": 0.25, "reward/part": 0.25, "reward_failures": 1, "turns": 3, "branches": 2}
    assert rollout_metrics(job, groups, 0).items() >= (expected | {"response_tokens": 12}).items()


@pytest.mark.parametrize(("length", "penalty"), [(4, 0), (7, 0.6)])
def test_the_length_penalty_is_for_the_longest_reply(job_with, length, penalty):
    job = job_with(
        AGENT | {"rollout.max_response_tokens": 10, "algorithm.overlong": {"buffer_tokens": 5, "penalty": 1}}
    )
    metrics = rollout_metrics(job, group_with(job, [3], [0], "~" * length), 0)
    assert metrics["length_penalty"] == pytest.approx(penalty)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["fsdp", pytest.param("megatron", marks=pytest.mark.slow)])
def test_an_agents_update_equals_the_plain_one(job_with, backend):
    rng, ranks = random.Random(0), {"cluster.devices_per_node": 3, "train.devices": 2, "train.backend": backend}
    job = job_with(PARITY_JOB | AGENT | ranks | {"train.max_tokens_per_device": 600}, "qwen3")

    async def noise(prompt):
        return [*rng.choices(range(8, 448), k=rng.randint(1, 9)), 2]

    async def talk(conversation):
        messages, tools = [user(f"question {conversation.sample.group_index}")], [ADD] * rng.randrange(2)
        for _ in range(rng.randint(2, 5)):
            reply = (await ask(conversation, messages, tools=tools, n=rng.choice([1, 1, 2])))[0]
            edit = {"content": "edited"} if rng.random() < 0.3 else {}
            messages += [reply | edit, {"role": rng.choice(["tool", "user"]), "content": str(rng.randrange(99))}]
        return Score(rng.random())

    episodes, _ = converse(job, [noise], talk, count=12)
    assert len({len(episode) for episode in episodes}) > 2
    for sample in (sample for episode in episodes for sample in episode):
        sample.rollout_log_probs = None  # the plain trainer fills in those of a correct engine
    with ForkedRanks(JobFile.of(job)) as trainer:
        assert_step_matches(trainer, PlainTrainer(job), [episodes[at : at + 3] for at in range(0, 12, 3)])
