"""Lists what a rehearsal has exercised: the job's features, and what its hooks did."""

from collections import Counter
from typing import Any

from vime.rehearsal.hook import STAND_IN_REWARD, Record, Settings
from vime.rehearsal.miniature import TextByTopic
from vime.rehearsal.shrink import DEGREES
from vime.spec.models import Job
from vime.spec.models.rewards import nested_rewards
from vime.spec.planning.layout import num_replicas


def features(job: Job) -> TextByTopic:
    train, rollout = job.train, job.rollout
    trainer = {
        train.backend: True,
        "data parallelism": num_replicas(job) > 1,
        **{f"{name} parallelism": getattr(train.parallel, name) > 1 for name in DEGREES},
        "sequence parallelism": train.parallel.sequence,
        f"{train.recompute} recomputation": train.recompute != "none",
        "LoRA": train.lora,
        "a reference model": job.algorithm.kl_loss_coef,
        **{f"{name} offload": is_on for name, is_on in train.offload},
        "overlap": train.overlap,
    }
    engines = {
        rollout.backend: True,
        job.placement: True,
        "tensor parallelism": rollout.tensor_parallel > 1,
        "data parallelism": rollout.data_parallel > 1,
        "expert parallelism": rollout.expert_parallel,
    }
    return {
        "launch": "lint, compile, launch.sh and Ray; an evaluation; a final model that transformers loads",
        "algorithm": ", ".join(feature for feature, is_on in _algorithm_features(job).items() if is_on),
        "trainer": ", ".join(feature for feature, is_on in trainer.items() if is_on),
        "engines": ", ".join(feature for feature, is_on in engines.items() if is_on),
    }


def _algorithm_features(job: Job) -> dict[str, Any]:
    algorithm = job.algorithm
    parts = {"advantage": algorithm.advantage, "loss": algorithm.policy_loss, "average": algorithm.loss_average}
    return {f"the {getattr(part, 'function', part)} {kind}": True for kind, part in parts.items()} | {
        "dual clipping": algorithm.dual_clip,
        "importance correction": algorithm.correction,
        "dynamic sampling": algorithm.dynamic_sampling,
        "overlong shaping": algorithm.overlong,
    }


def what_hooks_did(job: Job, settings: Settings, records: list[Record]) -> TextByTopic:
    calls = [record for record in records if record.is_evaluation != job.trains]
    rewards = [reward for call in calls for reward in call.rewards]
    used = (each for rows in (job.sources or job.all_rows).values() for _, each in nested_rewards("", rows.reward))
    names = dict.fromkeys(each if isinstance(each, str) else each.function or (each.url and "the URL") for each in used)
    rows = {}
    if rewards and (listed := ", ".join(name for name in names if name and name != STAND_IN_REWARD)):
        rows["reward"] = f"{listed}: {len(rewards)} samples, rewarded from {min(rewards):g} to {max(rewards):g}"
    if errors := [error for call in calls for error in call.reward_errors]:
        rows["on_error"] = f"{len(errors)} samples failed. First, {errors[0]}"
    if job.rollout.has_conversations:
        totals = sum((Counter(call.counts) for call in calls), Counter[str]())
        rows["agent" if job.rollout.agent else "tools"] = (
            f"{len(calls)} episodes had {totals['turns']} turns in {totals['branches']} branches, and "
            f"{totals['tool_calls']} tool calls, of which {totals['tool_errors']} failed"
        )
    if settings.generate:
        roles = Counter(role for call in calls for role in call.roles)
        by_role = "".join(f", {count} as {role}" for role, count in roles.items())
        rows["generation"] = f"{settings.generate}: {len(calls)} calls made {len(rewards)} samples{by_role}"
    return rows
