"""Samples that begin alike share those tokens, and each still sees exactly its own."""

import random

import numpy as np
import pytest
import torch

from tests.runtime.megatron.jobs import megatron_job
from tests.support.models import make_model
from tests.support.parity import PlainTrainer, assert_step_matches, make_groups, parity_job
from tests.support.ranks import ForkedRanks
from vime.runtime.batching.prefix_tree import PrefixTree
from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.trainers.pack import Pack


def batch_of(groups):
    return [TrainSequence(np.array(prompt), np.array(r)) for prompt, responses in groups for r in responses]


def test_a_system_prompt_a_prompt_and_a_common_opening_each_stand_once():
    tree = PrefixTree(batch_of([([1, 2, 3], [[7, 8, 9], [7, 8, 9], [7, 5, 9]]), ([1, 2, 4], [[7, 9]])]))
    assert tree.tokens.tolist() == [1, 2, 3, 7, 5, 8, 4, 7]
    assert tree.positions.tolist() == [0, 1, 2, 3, 4, 4, 2, 3]
    pack = Pack.of(tree, np.arange(tree.length), tree.segments, torch.device("cpu"))
    assert (len(pack.owned), len(pack.targets)) == (11, 7)


def test_a_dialogues_turns_are_one_segment_so_no_keys_are_copied():
    tree = PrefixTree(batch_of([([1], [[2]]), ([1, 2, 3], [[4, 5]]), ([1, 2, 3, 4, 5, 6], [[7]])]))
    assert [(segment.keys.tolist(), segment.num_queries) for segment in tree.segments] == [(list(range(6)), 6)]


@pytest.mark.parametrize("seed", range(20))
def test_each_target_is_predicted_from_exactly_the_tokens_before_it(seed):
    rng = random.Random(seed)

    def tokens():
        return rng.choices([0, 1, 256], k=rng.randint(1, 4))

    groups = [(tokens(), [tokens() for _ in range(4)]) for _ in range(4)]
    tree = PrefixTree(batch_of(groups))
    seen = {
        place: tree.tokens[segment.keys[segment.keys <= place]].tolist()
        for segment in tree.segments
        for place in segment.queries
    }
    expected = [prompt + r[:at] for prompt, responses in groups for r in responses for at in range(len(r))]
    assert [seen[place] for place in tree.predicting] == expected
    assert tree.positions[tree.predicting].tolist() == [len(before) - 1 for before in expected]
    assert len({tuple(tokens) for tokens in seen.values()}) == tree.length


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_samples_that_begin_alike_train_as_they_would_apart(tmp_path, backend):
    model, changes = make_model(tmp_path), {"train.max_tokens_per_device": 200}
    if backend == "fsdp":
        compiled = parity_job(model, 2, changes | {"train.parallel.context": 2})
    else:
        compiled = megatron_job(model, 4, changes, context=2, tensor=2)
    groups = make_groups(compiled.job)
    for [sample] in (episode for group in groups for episode in group):
        sample.tokens = [5, 6, 7, *(int(token > 56) for token in sample.tokens)]
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, PlainTrainer(compiled.job), groups)
