"""Prepares the output for a start, or refuses it. The supervisor runs this first, with the output locked."""

import sys
from collections.abc import Callable
from pathlib import Path

from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.resume import Start, Verify, decide
from vime.runtime.output.checkpoints.rewind import rewind, set_later_rollouts_aside
from vime.runtime.output.checkpoints.store import discard_partials
from vime.runtime.output.metrics import drop_metrics_after
from vime.runtime.output.paths import Output
from vime.runtime.output.tracking import require_trackers
from vime.runtime.system.environment import START_FILE
from vime.runtime.system.errors import JobError
from vime.runtime.system.records import OWNER, STATUS, read_status, update_status
from vime.runtime.system.results import contents, move_aside, unused_path
from vime.runtime.system.storage import read_json, retry_storage, write_whole
from vime.runtime.system.verdict import Verdict, leave_verdict, reporting_errors
from vime.spec.job_file import JobFile, JobFileError
from vime.spec.models import Job

# Keys of status.json.
_WENT_BACK_IN = "went_back_in_slurm_job"
_UNVERIFIED = "flags_of_unverified_resume"


def _number_of(name: str, flags: list[str]) -> int | None:
    return next((int(flag.partition("=")[2]) for flag in flags if flag.startswith(f"{name}=")), None)


def check_start(job: Job, flags: list[str], verify: Verify = lambda manifest, folder: None) -> Start | Verdict:
    """Returns where the job starts from, or its verdict if it has finished. Raises a refusal, and changes no result."""
    if job.runtime == "upstream":
        raise JobError("this job is for upstream's train.py; start it with its own launch.sh or docker.sh")
    require_trackers(job)
    root, model = Output.of(job).root, Output.of(job).model
    wishes = {
        "is_fresh": "--fresh" in flags,
        "accepts_changes": "--accept-changes" in flags,
        "is_restart": "--restart" in flags,
    }
    from_step, slurm_job = _number_of("--from-step", flags), _number_of("--slurm-job", flags)
    if slurm_job and slurm_job == read_json(root / STATUS).get(_WENT_BACK_IN):  # it has been requeued since
        from_step = None
    if from_step is not None and (wishes["is_fresh"] or not job.trains):
        other = "--fresh starts from step 1" if job.trains else "with train.steps: 0 this job loads none"
        raise JobError(f"--from-step resumes from a checkpoint, and {other}; leave one out")
    start = retry_storage(root, lambda: decide(job, **wishes, verify=verify, from_step=from_step))
    if start.is_finished:
        if read_json(root / STATUS).get("state") in ("starting", "running"):  # killed at the very end
            update_status(root, state="succeeded", reason=f"the model is in {model}")
        return Verdict("succeeded", f"it had already finished, at step {start.manifest.step}; the model is in {model}")
    return start


def prepare(job_file: Path, flags: list[str]) -> Verdict | None:
    """Gets the output ready for this start. Returns a verdict if the job has already finished.

    A resume on several nodes changes no result yet: the driver has the nodes verify the checkpoint, and then calls
    `finish_preparing`.
    """
    try:
        compiled = JobFile.read(job_file)
    except JobFileError as error:
        raise JobError(str(error)) from None
    job, root, has_one_node = compiled.job, Output.of(compiled.job).root, len(compiled.layout.nodes) == 1
    if "--restart" in flags and (earlier := read_status(root).get(_UNVERIFIED)) is not None:
        flags = earlier  # that start crashed before it took effect, so its --from-step still holds
    start = check_start(job, flags, Manifest.verify) if has_one_node else check_start(job, flags)
    if isinstance(start, Verdict):
        return start
    if has_one_node or not start.manifest.step:
        _take_effect(job, job_file, flags, start, print)
    else:
        job_file.with_name(START_FILE).unlink(missing_ok=True)
        update_status(root, state="starting", reason=None, **{_UNVERIFIED: flags})
    return None


def finish_preparing(job_file: Path, verify: Verify, say: Callable[[str], None]) -> None:
    job = JobFile.read(job_file).job
    start = check_start(job, flags := read_status(Output.of(job).root)[_UNVERIFIED], verify)
    assert isinstance(start, Start), "the output has been locked since `prepare` found the job unfinished"
    _take_effect(job, job_file, flags, start, say)


def _take_effect(job: Job, job_file: Path, flags: list[str], start: Start, say: Callable[[str], None]) -> None:
    """Makes the output match `start`: moves aside what is damaged or later, and writes the status."""
    output, step = Output.of(job), start.manifest.step
    discard_partials(output)
    for folder, why in start.damaged.items():
        aside = folder.rename(unused_path(folder.with_name(f"damaged-{folder.name}")))
        say(f"warning: the checkpoint {folder.name} is damaged ({why}); it is now {aside}")
    if start.goes_back and (later := rewind(output, step)):
        say(f"going back to step {step}; the later results are now in {later}")
    if step:
        drop_metrics_after(output.metrics, step)
        set_later_rollouts_aside(output, step)
        say(f"resuming from step {step}")
    elif output.metrics.exists() or output.model.exists() or contents(output.checkpoints):
        move_aside(output.root, staying={output.logs.name, OWNER, STATUS} if "--restart" in flags else ())
    if start.goes_back and (slurm_job := _number_of("--slurm-job", flags)):
        update_status(output.root, **{_WENT_BACK_IN: slurm_job})
    write_whole(output.job_file, job_file.read_text(encoding="utf-8"))
    if _UNVERIFIED in read_status(output.root):
        update_status(output.root, **{_UNVERIFIED: None})
    changes = start.manifest.accepted_changes
    update_status(output.root, state="starting", step=step, steps=job.train.steps, reason=None, changes=changes)
    job_file.with_name(START_FILE).write_text(start.manifest.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    with reporting_errors(path := Path(sys.argv[1])):
        leave_verdict(path, prepare(path, sys.argv[2:]))
