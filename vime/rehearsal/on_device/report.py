"""The report file of an on-device rehearsal. It must be written even where torch cannot be imported."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent

from vime import __version__
from vime.rehearsal.cpu import installed_version
from vime.rehearsal.miniature import TextByTopic
from vime.rehearsal.on_device.fast_paths import FAST_PATHS, Line, as_yaml, failed_checks
from vime.rehearsal.on_device.outcomes import Outcome
from vime.runtime.devices.ascend.versions import SUPPORTED
from vime.runtime.doctor.npu_smi import UNKNOWN_FORMAT, read_chips, read_driver_version, run_npu_smi
from vime.runtime.doctor.software import cann_version
from vime.spec.models import Job

_PACKAGES = (*(name for group in SUPPORTED.values() for name in group), "transformers", "ray")
_LOG_LINES, _LINE_LENGTH = 30, 300
_SECRET_NAME = re.compile("(token|key|secret|password|passwd|credential)(?![a-z])", re.IGNORECASE)
_SHORTEST_GUESSED_SECRET = 6  # a variable that is not listed in `secrets` may be a mere switch
# A URL's login, an HTTP header's token, and the tokens that a run makes for itself.
_SECRET_TEXT = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=Bearer )\S+|\b[0-9a-f]{32,}\b")
_HIDDEN = "<hidden>"
_PRIVATE = "The cause may quote your data, so it was printed on the terminal only."


@dataclass
class Report:
    job: Job  # the real one
    ran: TextByTopic = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    unknown: TextByTopic = field(default_factory=dict)
    advice: list[Line] | None = None  # once every check has ended
    failure: str | None = None
    logs: dict[str, list[str]] = field(default_factory=dict)

    def add_logs(self, check: str, folder: Path) -> None:
        said = set((self.outcomes[check].failure or "").splitlines())
        for path in sorted(folder.glob("runs/*/logs/*.log")):
            # Before the lines are cut, which could leave half of a secret.
            lines = self._without_secrets(path.read_text(errors="replace")).splitlines()
            ending = [line for line in lines if line.strip() and line not in said][-_LOG_LINES:]
            self.logs[f"{path.name}, in the check {check}"] = [line[:_LINE_LENGTH] for line in ending]
            said.update(ending)  # the head's log repeats the job's

    def reasons_not_to_run(self) -> list[str]:
        """Lists why the job should not run. A failed fast path counts only if the job uses it."""
        basics = [name for name, outcome in self.outcomes.items() if outcome.failure and not outcome.fast_paths]
        used = [path for path in FAST_PATHS if path.is_on(self.job) and failed_checks(path, self.outcomes)]
        return [f"the check {name} failed" for name in basics] + [
            f"the job uses {path.name}, which failed here, so set {path.key}: {str(not path.value).lower()}"
            for path in used
        ]

    def results(self) -> str:
        """The summary for the terminal, which has already shown the cause of each failure."""
        return "\n\n".join(filter(None, [*self._findings(), self._advice()]))

    def render(self) -> str:
        verdict = f"FAILED\n\n{self.failure}" if self.failure else "passed"
        causes = {name: _PRIVATE if each.is_private else each.failure for name, each in self._failed().items()}
        blocks = [
            f"vime rehearse --on-device, {self.job.name} on {self.job.cluster.hardware}: {verdict}",
            _section("Versions", _versions(self.job)),
            _section("npu-smi", _devices(self.job)),
            *self._findings(with_every_figure=True),
            *(f"Why the check {name} failed\n{indent(str(cause), '  ')}" for name, cause in causes.items()),
            *("\n  ".join([f"The end of {name}", *lines]) for name, lines in self.logs.items() if lines),
            self._advice(),
        ]
        return self._without_secrets("\n\n".join(filter(None, blocks))) + "\n"

    def _failed(self) -> dict[str, Outcome]:
        return {name: outcome for name, outcome in self.outcomes.items() if outcome.failure}

    def _findings(self, with_every_figure: bool = False) -> list[str]:
        sections = {"The miniature": self.ran, "Checks": {name: str(each) for name, each in self.outcomes.items()}}
        for name, outcome in self.outcomes.items():
            checks = outcome.checks if with_every_figure or outcome.failure else []
            sections[f"The check {name}"] = {check.name: str(check) for check in checks} | outcome.notes
        sections["Not known from this"] = self.unknown
        return [_section(title, rows) for title, rows in sections.items() if rows]

    def _advice(self) -> str:
        if self.advice is None:
            return ""
        lines = as_yaml(self.advice) or ["# None: no fast path failed, and none can be advised as faster."]
        return "\n  ".join(["Spec lines for this node", *lines])

    def _without_secrets(self, text: str) -> str:
        for value in sorted(filter(None, self._secrets()), key=len, reverse=True):
            text = text.replace(value, _HIDDEN)
        return _SECRET_TEXT.sub(_HIDDEN, text)

    def _secrets(self) -> Iterator[str]:
        yield from (os.environ.get(name, "") for name in self.job.secrets)
        for name, value in (*os.environ.items(), *self.job.env.items(), *self.job.rollout.engine_args.items()):
            if _SECRET_NAME.search(name) and len(str(value)) >= _SHORTEST_GUESSED_SECRET:
                yield str(value)


def _section(title: str, rows: TextByTopic) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join([title, *(f"  {topic:<{width}}{text}" for topic, text in rows.items())])


def _versions(job: Job) -> TextByTopic:
    rows = {"vime": __version__, "Python": f"{platform.python_version()} on {platform.platform()}"}
    rows["CANN"] = cann_version(Path(job.cluster.cann_path)) or f"not found under {job.cluster.cann_path}"
    return rows | {name: installed_version(name) or "not installed" for name in _PACKAGES}


def _devices(job: Job) -> TextByTopic:
    text, failure = run_npu_smi(job)
    chips = {
        f"device {index}": f"{chip.name}, {chip.health}, {chip.used_mib:,} of {chip.total_mib:,} MiB in use"
        for index, chip in enumerate(read_chips(text))
    }
    unread = {"devices": failure or UNKNOWN_FORMAT}
    return {"driver": read_driver_version(text) or "not known"} | (chips or unread)
