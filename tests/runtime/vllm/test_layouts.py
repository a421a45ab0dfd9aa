"""Weights reach engines that are split in each way, under each placement."""

import math

import pytest

from tests.support.vllm import PROMPT, SAMPLING, TOLERANCE, serving, weights_of

pytestmark = pytest.mark.heavy

TWO_WIDE = {"rollout.devices_per_engine": 2}
EXPERTS = TWO_WIDE | {"rollout.expert_parallel": True}


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "changes", "tolerance"),
    [
        pytest.param("qwen3_moe", TWO_WIDE, TOLERANCE, id="moe-tensor"),
        slow("qwen3_moe", EXPERTS, TOLERANCE, id="moe-expert"),
        slow("qwen2", {}, TOLERANCE, id="qwen2-two-engines"),
        slow("llama", TWO_WIDE | {"env.OMP_NUM_THREADS": "2"}, TOLERANCE, id="llama-tensor-threads"),
        slow("qwen3_moe", EXPERTS | {"model.dtype": "bfloat16"}, 0.3, id="bf16"),
    ],
)
def test_decoupled(tmp_path, model_type, changes, tolerance):
    with serving(tmp_path, model_type, {"cluster.devices_per_node": 4} | changes) as servers:
        assert servers.gap_to(servers.first_model) < tolerance
        for _ in range(2):
            assert servers.gap_to(servers.update_to_a_new_model()) < tolerance
        assert servers.gap_to(servers.first_model) > 0.5


@pytest.mark.parametrize(
    ("model_type", "changes", "tied"),
    [
        pytest.param("qwen3_moe", EXPERTS, False, id="moe-expert"),
        slow("qwen3", {}, False, id="two-engines"),
        slow("qwen3", TWO_WIDE, True, id="tied-tensor"),
    ],
)
def test_colocated(tmp_path, model_type, changes, tied):
    with serving(
        tmp_path, model_type, {"placement": "colocated"} | changes, tie_word_embeddings=tied
    ) as servers:

        def take_turn(model):
            servers.run(lambda pool: pool.sleep())
            servers.run(lambda pool: pool.wake("weights"))
            if model:
                servers.update(weights_of(model))
            servers.run(lambda pool: pool.wake("kv_cache"))
            assert not any(e.call("/is_sleeping", method="GET")["is_sleeping"] for e in servers.endpoints)

        for _ in range(2):
            take_turn(model := servers.new_model())
            assert servers.gap_to(model) < TOLERANCE

        take_turn(None)  # without an update, the weights are gone and every token is as likely as another
        reply = servers.run(lambda pool: pool.generate(PROMPT, SAMPLING))
        assert reply.log_probs == pytest.approx([-math.log(64)] * len(reply.tokens))
