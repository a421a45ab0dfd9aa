"""Runs the addition job with vime or with TRL, and keeps what each step measured."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks.figures import Figure
from vime.runtime.data.prompt_source import PromptSource
from vime.runtime.devices.cpu.memory import KEEP_FREED_MEMORY
from vime.runtime.models.tokenizer import load_tokenizer
from vime.runtime.output.metrics import Metrics, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.network import free_port_block
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load

ADDITION = "specs/addition.yaml"
PEER_PYTHON = ".venv-peer/bin/python"
TIMED_STEPS = slice(1, 6)  # steps 2 to 6: the first warms up, and later ones have many flat groups, which vime skips
MEMORY_SECONDS = 5  # reading PSS is slow, and the allocator keeps most of a peak
SIX_STEPS = ["train.steps=6", "checkpoint=false"]
ONE_CORE = ["checkpoint=false", "env.OMP_NUM_THREADS=1"]  # for jobs that run two at a time
TRL_PASS = 16  # samples in one of TRL's forward and backward passes

Visit = Callable[[psutil.Process], None]


@dataclass(frozen=True)
class Run:
    steps: list[Metrics]
    peak_bytes: int  # PSS, over all processes

    def median(self, name: str) -> float:
        return float(median(step[name] for step in self.steps[TIMED_STEPS]))

    def total(self, name: str) -> float:
        return float(sum(step.get(name, 0) for step in self.steps))

    @property
    def learning_seconds(self) -> list[float]:
        """Each step's, without its checkpoint."""
        return [step["step_seconds"] - step.get("save_seconds", 0) for step in self.steps]

    def learning_figure(self, work: str) -> Figure:
        fives = [fmean(step["reward"] for step in self.steps[at : at + 5]) for at in range(0, len(self.steps), 5)]
        measured = ", ".join(f"{reward:.2f}" for reward in fives)
        if gaps := [step["logprob_gap"] for step in self.steps if "logprob_gap" in step]:
            measured += f"; largest `logprob_gap` {max(gaps):.1e}"
        return Figure(f"{work}, five steps at a time", measured)

    def phases_figure(self, work: str) -> Figure:
        seconds = (f"{self.median(f'{phase}_seconds'):.2f} s" for phase in ("rollout", "train", "sync"))
        flat = fmean(step["flat_groups"] for step in self.steps[TIMED_STEPS])
        return Figure(f"{work}: generating, training, syncing", f"{', '.join(seconds)}; {flat:.0%} flat groups")


def speed_figure(work: str, slow: Run, fast: Run, target: float) -> Figure:
    seconds = [run.median("step_seconds") for run in (slow, fast)]
    tokens = [run.median("response_tokens") for run in (slow, fast)]
    basis = "{:.1f} s, {:.1f} s; responses of {:.0f} and {:.0f} tokens".format(*seconds, *tokens)
    return Figure.at_least(work, seconds[0] / seconds[1], target, basis)


def run_vime(
    folder: Path, changes: Sequence[str], visit: Visit | None = None, measures_memory: bool = True, spec: str = ADDITION
) -> Run:
    """`visit` is called, every few seconds, with each of the job's processes."""
    settings = [f"output_root={folder}", f"cluster.ports.base={free_port_block()}", *changes]
    command = [sys.executable, "-m", "vime", "run", spec, *(f"--set={setting}" for setting in settings)]
    peak_bytes, output = run_command(command, {}, folder, visit, measures_memory), Output(folder / Path(spec).stem)
    for weights in filter(Path.exists, [output.checkpoints, output.model]):
        shutil.rmtree(weights)
    return Run(read_metrics(output.metrics), peak_bytes)


def run_trl(folder: Path, changes: Sequence[str], micro_batch: int) -> Run:
    job = load(ADDITION, changes).job
    source = PromptSource.load(job, load_tokenizer(job.model.path))
    prompts = [source.draw() for _ in range((job.train.steps or 0) * job.rollout.prompts_per_step)]
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(JobFile.of(job).to_json())
    (folder / "rows.json").write_text(json.dumps([{"prompt": p.messages, "label": p.label} for p in prompts]))
    command = [PEER_PYTHON, "-P", str(Path(__file__).with_name("trl_trainer.py")), str(folder), str(micro_batch)]
    peak_bytes = run_command(command, KEEP_FREED_MEMORY | {"HF_HUB_DISABLE_TELEMETRY": "1"}, folder)
    return Run(read_metrics(folder / "metrics.jsonl"), peak_bytes)


def run_command(
    command: list[str], env: Mapping[str, str], folder: Path, visit: Visit | None = None, measures_memory: bool = True
) -> int:
    """Runs `command` to its end, and returns the most memory that it and its descendants held."""
    folder.mkdir(parents=True, exist_ok=True)
    log, peak_bytes, env = folder / "output.log", 0, {**os.environ, **env}
    with log.open("w") as output, psutil.Popen(command, env=env, stdout=output, stderr=output) as root:
        while measures_memory and root.poll() is None:
            num_bytes = 0
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error, OSError):  # it has just ended
                    num_bytes += process.memory_full_info().pss
                    if visit:
                        visit(process)
            peak_bytes = max(peak_bytes, num_bytes)
            time.sleep(MEMORY_SECONDS)
    if root.returncode:
        raise SystemExit(f"a benchmark's job failed; see {log}")
    return peak_bytes
