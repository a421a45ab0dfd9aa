"""Computes the cases with verl's own functions. It runs in .venv-verl, which has no vime.

Usage: verl_side.py QUESTIONS ANSWERS. Both are JSON files, with a list of equal length.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import ray
import torch
from verl import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig
from verl.workers.reward_manager.dapo import DAPORewardManager


def shaped_rewards(batch, settings):
    """Each reward at its response's last token, less the overlong penalty. The manager grades by a row's label."""
    size, width = batch["loss_mask"].shape
    tokens = torch.zeros(size, 1 + width, dtype=torch.long)
    attention_mask = (torch.arange(1 + width) <= batch["lengths"][:, None]).long()
    data = DataProto.from_dict(
        {"prompts": tokens[:, :1], "responses": tokens[:, 1:], "attention_mask": attention_mask},
        {"reward_model": [{"ground_truth": each} for each in batch["rewards"].tolist()], "data_source": [""] * size},
    )
    manager = DAPORewardManager(
        tokenizer=SimpleNamespace(decode=lambda *_, **__: "", eos_token="<end>"),
        num_examine=0,
        compute_score=lambda ground_truth, **_: ground_truth,
        max_resp_len=settings["max_resp_len"],
        overlong_buffer_cfg=settings["overlong_buffer"] and SimpleNamespace(**settings["overlong_buffer"]),
    )
    return manager(data).double()


def answer(batch, settings):
    batch = {name: torch.from_numpy(np.array(values)) for name, values in batch.items()}
    mask, old = batch["loss_mask"].double(), batch["old_log_probs"]
    log_probs, entropy = batch["log_probs"].requires_grad_(), batch["entropy"].requires_grad_()
    config = ActorConfig(strategy="fsdp", use_dynamic_bsz=True, **settings["actor"])

    estimate = core_algos.get_adv_estimator_fn(settings["adv_estimator"])
    index = np.arange(len(mask)) // config.rollout_n
    advantages, _ = estimate(shaped_rewards(batch, settings), mask, index, norm_adv_by_std_in_grpo=settings["by_std"])
    weights = None
    if correction := settings["correction"]:
        weights, _ = compute_rollout_correction_weights(old - batch["rollout_log_probs"], mask, **correction)
    policy_loss = core_algos.get_policy_loss_fn(settings["loss_mode"])
    loss, _ = policy_loss(old, log_probs, advantages, mask, config.loss_agg_mode, config, weights)

    def average(values):
        return core_algos.agg_loss(values, mask, config.loss_agg_mode, **config.global_batch_info)

    kl = core_algos.kl_penalty(log_probs, batch["reference_log_probs"], config.kl_loss_type)
    loss = loss - config.entropy_coeff * average(entropy) + config.kl_loss_coef * average(kl)
    loss.backward()
    results = {"advantages": advantages, "loss": loss}
    results |= {"log_probs_gradient": log_probs.grad, "entropy_gradient": entropy.grad}
    return {name: values.tolist() for name, values in results.items()}


if __name__ == "__main__":
    questions, answers = map(Path, sys.argv[1:])
    answers.write_text(json.dumps([answer(**question) for question in json.loads(questions.read_text())]))
    assert not ray.is_initialized(), "verl started Ray"
