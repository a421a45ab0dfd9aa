"""Sends each step's metrics to TensorBoard, Weights & Biases and SwanLab. metrics.jsonl is always written."""

import importlib.util
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from vime.runtime.output.metrics import Metrics, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.sample import Group
from vime.runtime.system.errors import JobError, JobStopped
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.storage import read_json, write_whole
from vime.spec.loading.published import published_settings
from vime.spec.models import Job

STATE_FILE = "tracking.json"  # the run's id, and the last step that each tracker was sent
PATIENCE_SECONDS = 60

_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb", "swanlab": "swanlab"}
_KEYS = {"wandb": "WANDB_API_KEY", "swanlab": "SWANLAB_API_KEY"}
_SHARED_SETTINGS = ("seed", "placement", "model", "data", "rollout", "train", "algorithm")

log = logging.getLogger(__name__)


def enabled_trackers(job: Job) -> dict[str, Any]:
    """The settings of each enabled tracker, by name."""
    return {name: settings for name, settings in job.tracking if settings is not None}


def is_tracker_installed(name: str) -> bool:
    return importlib.util.find_spec(_PACKAGES[name]) is not None


def require_trackers(job: Job) -> None:
    """Raises if a tracker lacks its package or its key. It imports nothing, so it is cheap to call early."""
    for name, settings in enabled_trackers(job).items():
        if not is_tracker_installed(name):
            raise JobError(f"tracking.{name} needs {_PACKAGES[name]}; install vime[tracking]")
        if name in _KEYS and settings.mode == "online" and not os.environ.get(_KEYS[name]):
            raise JobError(
                f"tracking.{name} needs {_KEYS[name]}; export it and list it in `secrets`, "
                f"or set tracking.{name}.mode: offline"
            )


@dataclass
class _Tracker:
    send: Callable[[dict[str, float], int], object]
    finish: Callable[[bool], object]  # is told whether the job failed


class Tracking:
    """The job's trackers. One that fails is disabled with a warning, and the next start sends it what it missed."""

    def __init__(self, job: Job, steps_done: int) -> None:
        self.job, self.output = job, Output.of(job)
        saved = read_json(self.output.root / STATE_FILE)
        self.state: dict[str, Any] = {"id": secrets.token_hex(8), "sent": {}} | saved
        self.trackers: dict[str, _Tracker] = {}
        earlier = read_metrics(self.output.metrics)
        for name, settings in enabled_trackers(job).items():
            sent = self.state["sent"].get(name, {})
            # To another project or folder, everything is new.
            last_step = sent.get("step", -1) if sent.get("to") == settings.model_dump() else -1
            if name == "tensorboard":  # the only one that can forget steps that will be made again
                last_step = min(last_step, steps_done or -1)
            self.state["sent"][name] = {"to": settings.model_dump(), "step": last_step}
            with self._disabling_on_error(name):
                self.trackers[name] = getattr(self, f"_start_{name}")(settings)
        self._send(earlier)
        self.resumed_line = earlier[-1] if earlier else {}

    def record(self, metrics: Metrics, groups: list[Group]) -> None:
        if metrics["step"] != self.resumed_line.get("step"):
            self._send([metrics])
            return
        # The step that the run resumed at has got a late evaluation. The trackers have the rest of its line.
        added = {name: value for name, value in _scalars(metrics).items() if name not in self.resumed_line}
        for name, tracker in self.trackers.copy().items():
            with self._disabling_on_error(name):
                tracker.send(added, metrics["step"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_failed = error is not None and not isinstance(error, JobStopped)
        for name, tracker in self.trackers.copy().items():
            with self._disabling_on_error(name):
                tracker.finish(has_failed)
        self.trackers.clear()

    def _send(self, lines: list[Metrics]) -> None:
        for name, tracker in self.trackers.copy().items():
            sent = self.state["sent"][name]
            with self._disabling_on_error(name):
                for line in lines:
                    if line["step"] > sent["step"]:
                        tracker.send(_scalars(line), line["step"])
                        sent["step"] = line["step"]
        if self.state["sent"]:
            write_whole(self.output.root / STATE_FILE, json.dumps(self.state, indent=2) + "\n")

    @contextmanager
    def _disabling_on_error(self, name: str) -> Iterator[None]:
        report_progress(f"tracking.{name}")
        try:
            yield
        except Exception as error:
            self.trackers.pop(name, None)
            cause = f"{type(error).__name__}: {error}"
            for key in filter(None, map(os.environ.get, _KEYS.values())):
                cause = cause.replace(key, "***")
            log.warning(f"tracking.{name} failed ({cause}); the job goes on, and metrics.jsonl is complete")
        report_progress("the driver")

    def _start_tensorboard(self, settings: Any) -> _Tracker:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        folder = settings.path or self.output.root / "tensorboard"
        os.makedirs(folder, exist_ok=True)
        # Not SummaryWriter: its thread hides a failed write, and then blocks the job once its queue is full.
        # Readers take the files in the order of their names, even those of one second.
        writer = EventsWriter(os.path.join(os.path.abspath(folder), "events"), f".{len(os.listdir(folder)):04}")

        def write(step: int, **content: Any) -> None:
            writer.write_event(Event(wall_time=time.time(), step=step, **content))
            writer.flush()

        def send(scalars: dict[str, float], step: int) -> None:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
            write(step, summary=Summary(value=values))

        # TensorBoard drops what earlier files hold from this step on.
        write(self.state["sent"]["tensorboard"]["step"] + 1, session_log=SessionLog(status=SessionLog.START))
        return _Tracker(send, lambda has_failed: writer.close())

    def _start_wandb(self, settings: Any) -> _Tracker:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        run = wandb.init(
            **settings.model_dump(),
            id=self.state["id"],
            name=self.job.name,
            resume="allow" if settings.mode == "online" else None,
            dir=self.output.root,
            config=self._config(),
            settings=wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                disable_code=True,
                x_disable_meta=True,
                x_disable_stats=True,
                init_timeout=PATIENCE_SECONDS,
                finish_timeout=PATIENCE_SECONDS,
            ),
        )
        if settings.mode == "online":
            log.info(f"Weights & Biases has this run at {run.url}")
        return _Tracker(
            lambda scalars, step: run.log(scalars, step=step, commit=True),
            lambda has_failed: run.finish(exit_code=int(has_failed)),
        )

    def _start_swanlab(self, settings: Any) -> _Tracker:
        import swanlab

        probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        run = swanlab.init(
            **settings.model_dump(),
            id=self.state["id"],
            name=self.job.name,
            resume="allow",
            on_online_error="raise",
            log_dir=str(self.output.root / "swanlab"),
            config=self._config(),
            settings=swanlab.Settings(interactive=False, probe=probes, terminal={"proxy_type": "none"}),
        )
        return _Tracker(
            run.log, lambda has_failed: run.finish("crashed", "the job failed") if has_failed else run.finish()
        )

    def _config(self) -> dict[str, Any]:
        settings = published_settings(self.job)
        return {name: settings[name] for name in _SHARED_SETTINGS}


def _scalars(metrics: Metrics) -> dict[str, float]:
    measured = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
    del measured["step"]
    return measured
