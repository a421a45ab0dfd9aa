"""Whole jobs with dynamic sampling and a user's own algorithm functions."""

import pytest

pytestmark = pytest.mark.heavy

DAPO = {"algorithm.name": "dapo", "reward": {"function": "hooks.flat_for_small_sums"}}
OWN_PARTS = {
    "algorithm.advantage": {"function": "hooks.ranked_advantage"},
    "algorithm.policy_loss": {"function": "hooks.reinforce_loss"},
}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(OWN_PARTS, id="own parts"),
        pytest.param({"rollout.backend": "vllm", "placement": "colocated"}, id="vllm", marks=pytest.mark.slow),
        pytest.param({"train.overlap": 2, "train.backend": "megatron"}, id="overlap", marks=pytest.mark.slow),
    ],
)
def test_dynamic_sampling_fills_every_step(workspace, changes):
    job = workspace(DAPO | changes)
    job.start().assert_succeeds()
    assert [line["step"] for line in job.metrics] == [1, 2, 3]
    assert all(line["grad_norm"] > 0 and line["filtered_groups"] == line["flat_groups"] for line in job.metrics)
    assert max(line["filtered_groups"] for line in job.metrics) > 0
    assert "surplus prompts" in (job.output / "logs/job.log").read_text() or "train.overlap" in changes
    assert job.metrics[0]["logprob_gap"] < 1e-4
    assert job.processes() == []


@pytest.mark.slow
def test_a_policy_loss_of_the_wrong_shape_is_named(workspace):
    job = workspace(OWN_PARTS)
    (job.folder / "wrong-shape").touch()
    script = job.start()
    assert script.wait() == 1
    assert "the policy loss hooks.reinforce_loss gave the shape []" in script.last_lines
