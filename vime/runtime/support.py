"""Keys that lint and compile accept, but that this runtime does not have yet. It refuses them."""

from vime.runtime.errors import JobError
from vime.runtime.tracking import require_trackers
from vime.spec.models import Job


def require_support(job: Job) -> None:
    unsupported = {
        "runtime: upstream": job.runtime == "upstream",
    }
    if refused := [name for name, is_used in unsupported.items() if is_used]:
        raise JobError(f"this version's runtime does not have {', '.join(refused)}; take it out of the spec")
    require_trackers(job)
