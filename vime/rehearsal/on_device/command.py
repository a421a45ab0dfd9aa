"""Whatever happens, a report is written. So torch is imported only once that is certain."""

import time
import traceback
from pathlib import Path

from vime.rehearsal.launch import Say
from vime.rehearsal.on_device.report import Report
from vime.runtime.devices.ascend.versions import FIX, version_problems
from vime.runtime.doctor.software import missing_runtime
from vime.runtime.errors import JobError
from vime.spec.models import Job


def rehearse_on_device(job: Job, folder: Path, say: Say) -> str:
    """The results as text, or a JobError. The report goes to the working folder."""
    report, path = Report(job), Path(f"vime-{job.name}-{time.strftime('%Y%m%d-%H%M%S')}.txt")
    try:
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise JobError(f"cannot write {path} here ({error.strerror}); start from another folder") from None
    with file:
        try:
            _require_packages(job)
            from vime.rehearsal.on_device.perform import perform

            perform(report, folder, say)
        except (JobError, OSError) as error:
            report.fail(str(error), folder)
            raise
        except KeyboardInterrupt:  # as a user ends a hang
            report.fail("It was interrupted.", folder)
            raise
        except Exception as fault:  # such as torch-npu's, when CANN is not loaded
            report.fail(traceback.format_exc().rstrip(), folder)
            raise JobError(f"{type(fault).__name__}: {fault}") from None
        finally:
            file.write(report.render())
            if report.failure and report.checks:
                say(f"\n{report.results()}\n")
            say(f"wrote the report {path}")
    return report.results()


def _require_packages(job: Job) -> None:
    if job.hardware.is_ascend and (problems := version_problems(job)):
        fix = FIX
        if job.container:
            fix = f"run this command inside the job's image, {job.container.image}, as docs/rehearsal.md shows"
        raise JobError(f"{'; '.join(problems)}: {fix}")
    if missing := missing_runtime():
        raise JobError(f"this Python lacks {', '.join(missing)}; install vime[runtime]")
