"""The entry point of `vime rehearse --on-device`. It always writes a report, so torch is imported late."""

import time
import traceback
from collections.abc import Collection
from pathlib import Path

from vime.rehearsal.launch import Say
from vime.rehearsal.on_device.fast_paths import FAST_PATHS
from vime.rehearsal.on_device.report import Report
from vime.runtime.devices.ascend.versions import FIX, version_problems
from vime.runtime.doctor.software import missing_runtime
from vime.runtime.system.errors import JobError
from vime.spec.models import Job

PARTS = (*(path.name for path in FAST_PATHS), "inputs", "update")


def rehearse_on_device(
    job: Job,
    folder: Path,
    output: Path,
    parts: Collection[str],
    calls_urls: bool,
    say: Say,
    replies: Path | None = None,
) -> str:
    """Runs the checks, and writes the report into `output`. Returns the results as text, or raises JobError."""
    report, path = Report(job), output / f"vime-{job.name}-{time.strftime('%Y%m%d-%H%M%S')}.txt"
    if left_out := [part for part in PARTS if part not in parts]:
        report.unknown["left out"] = f"{', '.join(left_out)}, by --only"
    try:
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise JobError(f"cannot write {path} ({error.strerror}); start from another folder, or change -o") from None
    with file:
        try:
            _require_packages(job)
            from vime.rehearsal.on_device.acceptance import Acceptance

            Acceptance(report, folder, calls_urls, say, replies).perform(parts)
        except (JobError, OSError) as error:
            report.failure = str(error)
            raise
        except KeyboardInterrupt:
            report.failure = "It was interrupted."
            raise
        except Exception as fault:  # such as torch-npu's, when CANN is not loaded
            report.failure = traceback.format_exc().rstrip()
            raise JobError(f"{type(fault).__name__}: {fault}") from None
        finally:
            file.write(report.render())
            if report.failure and report.outcomes:
                say(f"\n{report.results()}\n")
            say(f"wrote the report {path.name}")
    return report.results()


def _require_packages(job: Job) -> None:
    if job.hardware.is_ascend and (problems := version_problems(job)):
        fix = FIX
        if job.container:
            fix = f"run the compiled job's rehearse.sh, which starts this inside the job's image, {job.container.image}"
        raise JobError(f"{'; '.join(problems)}: {fix}")
    if missing := missing_runtime():
        raise JobError(f"this Python lacks {', '.join(missing)}; install vime[runtime]")
