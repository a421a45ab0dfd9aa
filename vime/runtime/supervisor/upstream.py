"""`runtime: upstream`: the entry point of this package's copy, which prepares the output and runs train.py."""

import argparse
import hashlib
import json
import os
import select
import shutil
import sys
from pathlib import Path
from typing import Any

from ..system import records, storage
from ..system.environment import JOB_FILE, RUNTIME_ENV_FILE, SCRATCH_VARIABLE, STOP_FILE, TRAIN_FILE, head_address
from ..system.errors import CrashError, JobError
from ..system.heartbeat import report_progress
from ..system.logs import JOB_LOG
from ..system.processes import TAIL_BYTES, describe_exit, quote_last_lines, spawn
from ..system.results import differences, move_aside
from ..system.verdict import Verdict, leave_verdict, reporting_errors
from . import command
from .config import NodeConfig
from .head import Programs
from .runner import NodeRunner

_ENTRY = "supervise.py"
_MARKER = "latest_checkpointed_iteration.txt"
_LEARNT_FILE = "learnt.json"
_LEARNING_KEYS = (
    *("runtime", "seed", "upstream.args", "data", "reward", "algorithm"),
    *("model.path", "model.weights", "model.reference"),
    *("rollout.prompts_per_step", "rollout.samples_per_prompt", "rollout.max_response_tokens"),
    *("rollout.max_context_tokens", "rollout.temperature", "rollout.top_p", "rollout.generate"),
    *("rollout.top_k", "rollout.stop"),
    *("train.samples_per_update", "train.optimizer", "train.overlap"),
)
# The values for a learnt.json that is older than these keys. This package cannot import the spec's defaults.
_DEFAULTS_OF_LATER_KEYS = {
    "rollout.top_k": 0,
    "rollout.stop": [],
    "algorithm.advantage": "normalized",
    "algorithm.policy_loss": "ppo",
    "algorithm.sapo": {"tau_pos": 1.0, "tau_neg": 1.05},
    **{f"algorithm.{name}": False for name in ("dual_clip", "correction", "dynamic_sampling", "overlong")},
}


def main() -> int:
    if sys.argv[1:2] not in (["prepare"], ["drive"]):
        parser = argparse.ArgumentParser(prog=_ENTRY)
        command.configure(parser)
        return command.run(parser.parse_args(), _programs)
    program, job_file, *words = sys.argv[1:]
    with reporting_errors(path := Path(job_file)):
        config = NodeConfig.read(path)
        leave_verdict(path, prepare(config, words) if program == "prepare" else _drive(config, path.parent))
    return 0


def _programs(runner: NodeRunner) -> Programs:
    """Copies this package to the scratch folder and runs it there, so that compiling again does not disturb it."""
    package = Path(__file__).parents[1]
    shutil.copytree(package, runner.scratch / package.name)
    shutil.copy(package.with_name(_ENTRY), runner.scratch)
    for folder, _, _ in os.walk(runner.scratch / package.name):
        os.chmod(folder, 0o700)  # the copy of a read-only folder could not be deleted
    python = (sys.executable, str(runner.scratch / _ENTRY))
    return Programs(
        prepare=(*python, "prepare"), driver=(*python, "drive"), saved_step=lambda: Checkpoints(runner.config).step
    )


def _drive(config: NodeConfig, scratch: Path) -> Verdict:
    runtime_env = json.loads((scratch / RUNTIME_ENV_FILE).read_bytes())
    env = dict(os.environ) | {
        "RAY_ADDRESS": f"{head_address()}:{config.ports['ray']}",
        # train.py never calls ray.init itself. This is how `ray job submit` hands over a runtime env too.
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env, "metadata": {}}),
    }
    log, checkpoints = config.output / "logs" / JOB_LOG, Checkpoints(config)
    stop_file, tail = Path(os.environ[SCRATCH_VARIABLE], STOP_FILE), b""
    reader, writer = os.pipe()
    train = spawn(["bash", str(scratch / TRAIN_FILE), *start_flags(config)], env, writer)
    records.update_status(config.output, state="running")
    while train.poll() is None:
        tail = (tail + _relay(reader, 0.2))[-TAIL_BYTES:]
        checkpoints.follow()
        if stop_file.exists():
            train.kill()  # it has no way to save on request, and the supervisor ends its actors
    tail += _relay(reader, 0)
    step = checkpoints.follow()
    if train.returncode == 0:
        records.update_status(config.output, step=config.job["train"].get("steps", step))
        weights = f"; the weights are in {checkpoints.folder}" if step else ""
        return Verdict("succeeded", f"train.py has finished{weights}")
    if stop_file.exists():
        return Verdict("stopped", f"train.py cannot save on request; the next start goes on after step {step}")
    raise CrashError(f"train.py {describe_exit(train.returncode)}. The end of {log}:\n{quote_last_lines(tail)}")


def _relay(reader: int, patience: float) -> bytes:
    """Copies what is in the pipe to stdout. It never waits for the end, since a child of train.py may keep it open."""
    if not select.select([reader], [], [], patience)[0]:
        return b""
    printed = os.read(reader, 1 << 20)
    sys.stdout.buffer.write(printed)  # to the supervisor, which copies it to the log and the terminal
    sys.stdout.buffer.flush()
    report_progress("train.py, which has stopped printing")
    return printed


class Checkpoints:
    """train.py's checkpoints, in Megatron's layout. Iterations count from 0, so iteration N is step N + 1."""

    def __init__(self, config: NodeConfig) -> None:
        self.config, self.folder = config, config.output / records.CHECKPOINTS
        self.step = self._saved_step()

    def _saved_step(self) -> int:
        def read() -> int:
            iteration = int((self.folder / _MARKER).read_text())
            return iteration + 1 if (self.folder / f"iter_{iteration:07}").is_dir() else 0

        try:
            return storage.retry_storage(self.folder, read)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return 0

    def follow(self) -> int:
        """After a save, brings status.json up to date and applies checkpoint.keep. Returns the saved step."""
        if (step := self._saved_step()) > self.step:
            self.step = step
            records.update_status(self.config.output, step=step)
            keep = (self.config.job["checkpoint"] or {}).get("keep", "all")
            saved = storage.retry_storage(self.folder, lambda: sorted(self.folder.glob(f"iter_{'[0-9]' * 7}")))
            whole = [path for path in saved if int(path.name[5:]) < step]
            for old in whole[:-keep] if keep != "all" else ():
                shutil.rmtree(old, ignore_errors=True)
        return self.step


def prepare(config: NodeConfig, flags: list[str]) -> Verdict | None:
    """Decides whether this start begins, resumes or is refused. Returns a verdict if the job has already finished."""
    output, train, is_restart = config.output, config.job["train"], "--restart" in flags
    if any(flag.startswith("--from-step") for flag in flags):
        raise JobError("upstream's train.py resumes only from its newest checkpoint; leave out --from-step")
    learnt = _learnt(config)
    _model_config(config)
    if not Path(checkout := config.job["upstream"]["path"], "train.py").is_file():
        raise JobError(f"{checkout} has no train.py; set upstream.path to upstream's checkout")
    if "--fresh" in flags and not is_restart:
        move_aside(output)
    step, earlier = Checkpoints(config).step, storage.read_json(output / _LEARNT_FILE)
    earlier = earlier and _DEFAULTS_OF_LATER_KEYS | earlier
    status = records.read_status(output)
    is_unchanged = earlier == learnt and _keeps_values(storage.read_json(output / JOB_FILE).get("job"), config.job)
    if status.get("state") == "succeeded" and is_unchanged:
        return Verdict("succeeded", f"it had already finished; the results are in {output}")
    if not step and (status.get("step") or status.get("state") == "succeeded" or _has_others_results(output)):
        raise JobError(f"{output} has results, but no checkpoint that train.py can resume; --fresh moves them aside")
    if step and earlier and (changes := differences(earlier, learnt)):
        if "--accept-changes" not in flags:
            listed = "".join(f"\n  {change}" for change in changes)
            raise JobError(f"what is learnt has changed since step {step}:{listed}\nuse --fresh, or --accept-changes")
        print("\n".join(f"accepted: {change}" for change in changes))
    if step >= train.get("steps", step + 1):
        return Verdict(
            "succeeded", f"it had already finished, at step {step}; the weights are in {output / 'checkpoints'}"
        )
    if step:
        print(f"resuming from step {step}")
    storage.write_whole(output / _LEARNT_FILE, json.dumps(learnt, indent=2, ensure_ascii=False) + "\n")
    storage.write_whole(output / JOB_FILE, config.files[JOB_FILE].decode())
    records.update_status(output, state="starting", step=step, steps=train.get("steps"), reason=None)
    return None


def _keeps_values(stored: Any, now: Any) -> bool:
    """Whether every stored value is still the same. A later version of vime writes more keys for the same job."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return all(name in now and _keeps_values(value, now[name]) for name, value in stored.items())
    return bool(stored == now)


def _model_config(config: NodeConfig) -> dict[str, Any]:
    folder = config.job["model"]["path"]
    if not (model := storage.read_json(Path(folder, "config.json"))):
        raise JobError(f"{folder} has no readable config.json; check model.path")
    return dict(model.get("text_config", model))


def start_flags(config: NodeConfig) -> list[str]:
    """The flags of train.py that depend on the model's files and on earlier checkpoints."""
    model, checkpoints = _model_config(config), Checkpoints(config)
    # train.py asserts that these two are the model's.
    base = (model.get("rope_parameters") or {}).get("rope_theta", model.get("rope_theta"))
    flags = ["--rotary-base", str(int(base))] if base else []
    flags += ["--norm-epsilon", str(model["rms_norm_eps"])] if "rms_norm_eps" in model else []
    if checkpoints.step:
        # Megatron would otherwise refuse a schedule whose length has changed.
        return [*flags, "--load", str(checkpoints.folder), "--override-opt_param-scheduler"]
    if Path(config.job["model"]["weights"], _MARKER).exists():  # Megatron would take these for a run to resume
        return [*flags, "--finetune", "--no-load-optim", "--no-load-rng", "--start-rollout-id", "0"]
    return flags


def _has_others_results(output: Path) -> bool:
    """Finds the bundled runtime's results, or checkpoints without a marker. An unfinished first save is neither."""
    saved = [path for path in output.glob("checkpoints/*") if path.name.startswith(("iter_", "step-"))]
    return (output / "metrics.jsonl").exists() or len(saved) > 1


def _learnt(config: NodeConfig) -> dict[str, Any]:
    learnt: dict[str, Any] = {}
    for key in _LEARNING_KEYS:
        section, _, name = key.partition(".")
        value = config.job[section].get(name) if name else config.job[section]
        learnt |= {f"{key}.{inner}": each for inner, each in value.items()} if isinstance(value, dict) else {key: value}
    path = learnt["data.path"] if isinstance(learnt["data.path"], str) else learnt["data.path"][0]
    file, at, rows = path.rpartition("@[") if path.endswith("]") else (path, "", "")
    try:
        with open(file, "rb") as content:
            learnt["data.path"] = f"content {hashlib.file_digest(content, 'sha256').hexdigest()[:16]}{at}{rows}"
    except OSError as error:
        raise JobError(f"cannot read {file}: {error.strerror}; check data.path") from None
    learnt.pop("reward.url", None)  # the scorer may move without changing the rewards
    return learnt
