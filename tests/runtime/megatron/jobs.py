"""Parity jobs for the megatron trainer, and what several of its tests do with them."""

import pytest

from tests.support.parity import make_groups, parity_job, train
from tests.support.ranks import ForkedRanks, RankError

ALL_OFFLOADS = {"optimizer": True, "parameters": True, "reference": True}


def megatron_job(model, num_ranks=1, changes=None, **parallel):
    keys = {"train.backend": "megatron", "train.parallel": parallel}
    return parity_job(model, num_ranks, keys | (changes or {}))


def assert_refused(compiled, message):
    with pytest.raises(RankError, match=f"JobError: {message}"), ForkedRanks(compiled):
        pass


def resumed_and_unbroken(compiled, folder, after_loading=None):
    """The weights after two steps, with and without a restart between them."""
    with ForkedRanks(compiled) as ranks:
        train(ranks, make_groups(compiled.job))
        ranks.call("save", folder)
        train(ranks, make_groups(compiled.job, seed=1))
        unbroken = ranks.weights()
    with ForkedRanks(compiled) as ranks:
        ranks.call("load", folder)
        if after_loading:
            ranks.call(after_loading)
        train(ranks, make_groups(compiled.job, seed=1))
        return ranks.weights(), unbroken
