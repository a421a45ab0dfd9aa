"""Policy losses as a user would write them."""

import torch


def gspo(log_probs, old_log_probs, advantages, loss_mask):
    """As in the paper, each token's loss has a gradient for all of the response's tokens."""
    ratio = (((log_probs - old_log_probs) * loss_mask).sum() / loss_mask.sum()).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages)


def corrected_ppo_with_entropy(log_probs, old_log_probs, rollout_log_probs, advantages, entropy):
    ratio, weight = (log_probs - old_log_probs).exp(), (old_log_probs - rollout_log_probs).exp().clamp(max=2)
    return -weight * torch.min(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages) - 0.02 * entropy


def averaged(log_probs, advantages):
    return -(log_probs * advantages).mean()


def not_a_number(log_probs, advantages):
    return log_probs.log() * advantages
