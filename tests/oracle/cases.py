"""Seeded batches, algorithm settings, and what vime computes from them without a model.

test_formulas.py compares these results with plain formulas, and test_verl.py with verl's functions.
"""

import functools
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from tests.support.specs import make_job
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.algorithm.updates import Algorithm
from vime.runtime.batching.prefix_tree import PrefixTree
from vime.runtime.sample import Sample
from vime.runtime.trainers.pack import Pack

TOLERANCE = 1e-6
NUM_GROUPS, GROUP_SIZE, MAX_RESPONSE_TOKENS = 8, 4, 40
NUM_SAMPLES = NUM_GROUPS * GROUP_SIZE

PRESETS = ["grpo", "dapo", "gspo", "dr_grpo", "rloo", "cispo", "sapo"]
ADVANTAGES = ["normalized", "centered", "leave_one_out"]
POLICY_LOSSES = ["ppo", "gspo", "cispo", "sapo"]
AVERAGES = ["sample", "token", "constant"]
CORRECTIONS = {
    "truncate": {"mode": "truncate"},
    "truncate at both ends": {"mode": "truncate", "low": 0.5, "high": 3},
    "mask": {"mode": "mask", "low": 0.5, "high": 5},
    "mask without a floor": {"mode": "mask"},
}
OVERLONG = {
    "penalty": {"buffer_tokens": 16, "penalty": 1},
    "penalty and mask": {"mask": True},
    "mask": {"penalty": 0, "mask": True},
}
CLIPS = {"clip_low": 0.15, "clip_high": 0.3}
REGULARIZED = {"kl_loss_coef": 0.3, "entropy_coef": 0.05}

# The `algorithm` sections to try, by name.
CASES = {
    **{name: {"name": name} for name in PRESETS},
    **{
        f"{advantage} advantage, {loss}, {average} average": (
            CLIPS | {"advantage": advantage, "policy_loss": loss, "loss_average": average}
        )
        for advantage, loss, average in product(ADVANTAGES, POLICY_LOSSES, AVERAGES)
    },
    **{
        f"{loss}, dual clip {limit}": CLIPS | {"policy_loss": loss, "dual_clip": limit}
        for loss, limit in product(["ppo", "gspo"], [1.2, 3, 10])
    },
    "sapo, other temperatures": {"name": "sapo", "sapo": {"tau_pos": 0.5, "tau_neg": 3}},
    **{
        f"{loss}, {level} correction, {name}": (
            CLIPS | {"policy_loss": loss, "correction": CORRECTIONS[name] | {"level": level}}
        )
        for loss, level, name in product(POLICY_LOSSES, ["token", "sequence"], CORRECTIONS)
    },
    **{
        f"{estimator}, {average} average": REGULARIZED | {"kl_type": estimator, "loss_average": average}
        for estimator, average in product(["k1", "k2", "k3", "low_var_kl"], AVERAGES)
    },
    **{
        f"overlong {name}, {average} average": {"overlong": OVERLONG[name], "loss_average": average}
        for name, average in product(OVERLONG, AVERAGES)
    },
    **{
        f"{name} with every term": REGULARIZED | {"name": name, "correction": True, "overlong": {"mask": True}}
        for name in PRESETS
    },
}


@functools.cache
def job_of(case):
    sizes = {"prompts_per_step": NUM_GROUPS, "samples_per_prompt": GROUP_SIZE}
    return make_job({"algorithm": CASES[case], "rollout": sizes | {"max_response_tokens": MAX_RESPONSE_TOKENS}})


@dataclass
class Batch:
    """One update. A row is a response, and the per-token arrays are padded to the longest one."""

    rewards: np.ndarray
    lengths: np.ndarray
    is_truncated: np.ndarray
    loss_mask: np.ndarray
    log_probs: np.ndarray
    old_log_probs: np.ndarray
    rollout_log_probs: np.ndarray
    reference_log_probs: np.ndarray
    entropy: np.ndarray

    def samples(self):
        return [
            Sample(
                index=row,
                tokens=[row] * (1 + length),
                response_length=length,
                reward=self.rewards[row].item(),
                loss_mask=self.loss_mask[row, :length].astype(int).tolist(),
                rollout_log_probs=self.rollout_log_probs[row, :length].tolist(),
                status=Sample.Status.TRUNCATED if self.is_truncated[row] else Sample.Status.COMPLETED,
            )
            for row, length in enumerate(self.lengths.tolist())
        ]


def make_batch(seed, largest_spread, limit=MAX_RESPONSE_TOKENS):
    """Uneven lengths, masked tokens, a wholly masked response, flat groups, and ratios from near 1 to far from it."""
    rng = np.random.default_rng(seed)
    # The response limit is not the padded width in every batch, so an average cannot take one for the other.
    width = limit - seed % 2
    shape = NUM_SAMPLES, width

    def exact(values):
        """Rounds so that float32 adds these without error, which leaves the tolerance to the formulas."""
        return np.round(values * 4096) / 4096

    def log_ratios(largest):
        spread = rng.permutation(np.geomspace(0.01, largest, NUM_SAMPLES))[:, None]
        return exact(spread * (rng.uniform(-1, 1, shape) + rng.uniform(-1, 1, (NUM_SAMPLES, 1))))

    rewards = exact(rng.uniform(-1, 2, (NUM_GROUPS, GROUP_SIZE)))
    rewards[0], rewards[1], rewards[2], rewards[3] = 0, 1, 0.75, [1, 0, 0, 0]
    lengths = rng.permutation([1, 2, width, width, width, *rng.integers(1, width, NUM_SAMPLES - 5)])
    loss_mask = (rng.random(shape) > 0.2) & (np.arange(width) < lengths[:, None])
    loss_mask[:, 0], loss_mask[-1] = True, False
    old = -exact(rng.uniform(0.1, 4, shape))
    new = old + log_ratios(largest_spread)
    others = old + log_ratios(largest_spread), new + log_ratios(min(largest_spread, 8))
    entropy = exact(rng.uniform(0, 3, shape))
    return Batch(rewards.ravel(), lengths, lengths == width, loss_mask, new, old, *others, entropy)


# In the last, logarithms pass the limits that keep exp finite. Its few huge terms would hide the rest in a sum.
BATCHES = {"near": make_batch(0, 0.8), "far": make_batch(19, 4), "extreme": make_batch(4, 40)}


def gradients(loss, log_probs, entropy):
    """The results to compare, from a loss and the two padded arrays that the model would give."""
    by_log_probs, by_entropy = torch.autograd.grad(loss, [log_probs, entropy], materialize_grads=True)
    return {"loss": loss.item(), "log_probs_gradient": by_log_probs.numpy(), "entropy_gradient": by_entropy.numpy()}


def by_vime(job, batch):
    """The results and the metrics' weighted sums, from the driver's plan and the trainers' loss, in float32."""
    sequences = [sequence_of(sample) for sample in batch.samples()]
    for row, sequence in enumerate(sequences):
        for name in ("old_log_probs", "reference_log_probs"):
            sequence.columns[name] = getattr(batch, name)[row, : len(sequence.response)]
    algorithm = Algorithm.of(job)
    groups = [[[each] for each in sequences[start : start + GROUP_SIZE]] for start in range(0, NUM_SAMPLES, GROUP_SIZE)]
    [update] = algorithm.plan(groups)

    leaves = [torch.tensor(values, dtype=torch.float32).requires_grad_() for values in (batch.log_probs, batch.entropy)]
    packed = (torch.cat([leaf[each.sample.index, : len(each.response)] for each in update]) for leaf in leaves)
    tree = PrefixTree(update)
    pack = Pack.of(tree, np.arange(tree.length), tree.segments, torch.device("cpu"))
    loss, metrics = pack.weighted_loss(algorithm.loss, update, *packed, None)

    advantages = np.zeros(batch.loss_mask.shape)
    for each in update:
        advantages[each.sample.index, : len(each.response)] = each.column("advantages") * (each.column("weights") > 0)
    return {"advantages": advantages, **gradients(loss, *leaves)}, metrics


def assert_equal(ours, expected, batch_name):
    """A token's gradient is small, so it gets a tenth of the absolute tolerance."""
    assert ours.keys() == expected.keys()
    assert np.abs(expected["log_probs_gradient"]).max() > 0
    for name, values in expected.items():
        absolute = TOLERANCE / 10 if name.endswith("gradient") else TOLERANCE
        message = f"{name}, in the batch {batch_name!r}"
        np.testing.assert_allclose(ours[name], values, TOLERANCE, absolute, equal_nan=False, err_msg=message)
