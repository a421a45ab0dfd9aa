"""Keys that lint and compile accept, but that this runtime does not have yet. It refuses them."""

from vime.runtime.errors import JobError
from vime.spec.models import Job
from vime.spec.models.inputs import CustomReward


def require_support(job: Job) -> None:
    rewards = [job.reward, *(entry.reward for entry in (job.eval.sets.values() if job.eval else ()))]
    unsupported = {
        "runtime: upstream": job.runtime == "upstream",
        f"cluster.hardware: {job.cluster.hardware}": job.hardware.is_ascend,
        "rollout.generate: multi_agent": job.rollout.generate == "multi_agent",
        "this reward": any(
            reward.url if isinstance(reward, CustomReward) else reward not in ("last_number", "exact")
            for reward in rewards
        ),
        "tracking": any(settings is not None for _, settings in job.tracking),
        "train.overlap": job.train.overlap,
    }
    if refused := [name for name, is_used in unsupported.items() if is_used]:
        raise JobError(f"this version's runtime does not have {', '.join(refused)}; take it out of the spec")
