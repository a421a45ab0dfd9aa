"""Jobs that lint and compile accept, but that this runtime cannot start here. It refuses them."""

from vime.runtime.errors import JobError
from vime.runtime.tracking import require_trackers
from vime.spec.models import Job


def require_support(job: Job) -> None:
    if job.runtime == "upstream":
        raise JobError("this job is for upstream's train.py; start it with its own launch.sh or docker.sh")
    require_trackers(job)
