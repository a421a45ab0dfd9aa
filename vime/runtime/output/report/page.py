"""Builds the report's sections, and renders the page."""

import json
import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from vime import __version__
from vime.runtime.output.checkpoints.settings import flattened
from vime.runtime.output.metrics import PHASES, Metrics, is_number
from vime.runtime.output.report import charts
from vime.runtime.output.report.charts import Axis, Chart, figure
from vime.runtime.output.report.reading import Reading
from vime.runtime.output.report.results import Results
from vime.runtime.output.report.samples import require_steps
from vime.runtime.output.status import listed_restarts
from vime.spec.loading.published import HIDDEN, published_settings

CURVES = {
    "reward": ("Reward", "A step's mean, before any filter or length penalty."),
    "loss": ("Loss", "Near 0 with ppo or gspo, as advantages sum to 0."),
    "response_tokens": ("Response length", "Mean tokens."),
    "turns": ("Turns", "Replies of the model in an episode."),
    "branches": ("Branches", "Sequences in an episode: 1 while no history is edited."),
    "tool_calls": ("Tool calls", "In an episode."),
    "tool_errors": ("Tool errors", "Calls in an episode that were malformed or raised."),
    "logprob_gap": ("Log-probability gap", "Engine against trainer: small while sync works."),
    "reward_failures": ("Reward failures", "Samples that scored on_error."),
    "flat_groups": ("Flat groups", "The share of prompts whose samples all scored alike."),
    "filtered_groups": ("Filtered groups", "The share of drawn groups that dynamic sampling dropped."),
    "length_penalty": ("Length penalty", "The mean amount subtracted from a reward."),
    "truncated": ("Truncated", "The share of responses that reached their limit."),
    "entropy": ("Entropy", "Of the policy, in nats a token."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "lr": ("Learning rate", "Of each step."),
    "kl": ("KL", "From the reference model."),
    "clip_fraction": ("Clipped", "The share of tokens whose ratio was clipped."),
    "clip_fraction_low": ("Clipped below", "The share of tokens clipped at 1 - clip_low."),
    "clip_fraction_high": ("Clipped above", "The share of tokens clipped at 1 + clip_high."),
    "dual_clip_fraction": ("Dual clipped", "The share of tokens whose ratio was capped at dual_clip."),
    "correction_weight": ("Correction weight", "The mean: near 1 while engine and trainer agree."),
    "correction_clip_fraction": ("Correction limited", "The share of weights that were truncated or masked."),
    "staleness": ("Staleness", "Updates since a step's oldest token was generated."),
    "tokens_per_second": ("Tokens a second", "Generated tokens over a step's whole time."),
}
_NAMED_CURVES = {
    r"eval/([^/]+)": (r"Evaluation: \1", "The mean reward on held-out prompts."),
    r"eval/([^/]+)/(pass@\d+)": (r"Evaluation: \1, \2", "The chance that one of so many samples is right."),
    r"reward/(.+)": (r"Reward part: \1", "Its mean before any weight, over the samples that have it."),
    r"eval/([^/]+)/reward/(.+)": (r"Evaluation: \1, part \2", "Its mean on held-out prompts."),
    r"source/([^/]+)/reward": (r"Source: \1", "The mean reward on its prompts."),
    r"source/([^/]+)/share": (r"Share of source: \1", "Of a step's prompts."),
}
_MAX_CURVES_OF_A_KIND = 32
_LEFT_OUT_WHEN_ZERO = ("kl", "clip_fraction", "staleness", "tool_calls", "tool_errors")
# These are drawn whenever the total is, since a side that is never clipped is worth seeing.
_SIDES_OF_CLIPPING = ("clip_fraction_low", "clip_fraction_high")
_ALGORITHM_SWITCHES = ("dual_clip", "correction", "dynamic_sampling", "overlong")
# Always listed. Other settings are listed where runs differ.
_MAIN_SETTINGS = (
    *("model.path", "data.path", "data.sources", "reward", "cluster.hardware", "placement"),
    *("train.backend", "train.devices"),
    *("rollout.backend", "rollout.devices", "rollout.prompts_per_step", "rollout.samples_per_prompt"),
    *("rollout.tools", "rollout.agent.function"),
    *("rollout.max_response_tokens", "train.samples_per_update", "train.optimizer.lr"),
    *("algorithm.name", "algorithm.advantage", "algorithm.policy_loss", "algorithm.loss_average"),
    "algorithm.kl_loss_coef",
)
# A page gets shared, so it leaves out `env`, addresses and whatever else is about the site.
_COMPARED_SECTIONS = ("seed", "model", "data", "reward", "rollout", "train", "algorithm")
_CHANGED_SETTING = re.compile(r"after step (?P<step>\d+), (?P<key>.+?): (?P<old>.*) -> (?P<new>.*)", re.DOTALL)


def read_runs(folders: Sequence[Path]) -> list[Results]:
    return [Results.read(folder, name) for name, folder in _named(folders).items()]


def render(runs: list[Results], asked_steps: Sequence[int] = (), eval_prompt: int | None = None) -> str:
    readings = [Reading.of(run, asked_steps, eval_prompt) for run in runs]
    require_steps([reading.steps for reading in readings], asked_steps)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": lambda v: figure(v) if is_number(v) else "–", "as_text": _as_text}
    return templates.get_template("report.html.j2").render(
        runs=runs,
        readings=readings,
        summaries=[_summary(run) for run in runs],
        notes=[_notes(run) for run in runs],
        curves=_curves(runs),
        times=_times(runs),
        settings=_settings(runs),
        frame=charts,
        version=__version__,
    )


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Names each run by the shortest end of its path that is unique."""
    paths = {Path(os.path.abspath(folder)): folder for folder in folders}
    if len({path.name for path in paths}) == len(paths):
        return {path.name: folder for path, folder in paths.items()}
    shared = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(shared)): folder for path, folder in paths.items()}


def _summary(run: Results) -> dict[str, tuple[str, str]]:
    """Headline figures, each with a line that says what it is."""
    total = run.status.get("steps")
    tiles = {"Steps": (f"{run.lines[-1]['step']:,}", f"of {total:,}" if is_number(total) else "")}
    if (job := _current_settings(run)).get("algorithm.name"):
        tiles["Algorithm"] = (_as_text(job["algorithm.name"]), _algorithm_note(job))
    if rewards := [value for _, value in run.points("reward")]:
        count = min(max(len(rewards) // 5, 1), 20)
        span = f"; means of {count} steps" if count > 1 else ""
        tiles["Reward"] = (figure(fmean(rewards[-count:])), f"from {figure(fmean(rewards[:count]))}{span}")
    for name in (f"eval/{name}" for name in run.eval_sets):
        if scores := run.points(name):
            rows = "".join(f"; {count:,} rows" for _, count in run.points(f"{name}/rows")[-1:])
            tiles[name] = (figure(scores[-1][1]), f"from {figure(scores[0][1])} at step {scores[0][0]:,}{rows}")
    if gaps := run.points("logprob_gap"):
        step, gap = max(gaps, key=lambda point: point[1])
        tiles["Largest gap"] = (figure(gap), f"at step {step:,}")
    if seconds := [value for _, value in run.points("step_seconds")]:
        tiles["A step"] = (_duration(fmean(seconds)), f"{_duration(sum(seconds))} in all")
    if peak := max((value for _, value in run.points("peak_memory_bytes")), default=0):
        tiles["Peak memory"] = (f"{figure(peak / 2**30)} GiB", "on a trainer's device")
    return tiles


def _algorithm_note(job: dict[str, Any]) -> str:
    loss = [f"{job['algorithm.policy_loss']} loss"] if "algorithm.policy_loss" in job else []
    return ", ".join([*loss, *(name.replace("_", " ") for name in _ALGORITHM_SWITCHES if job.get(f"algorithm.{name}"))])


def _duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{figure(seconds / size)} {unit}"


def _named_curves(runs: list[Results]) -> dict[str, tuple[str, str]]:
    """The curves of evaluation sets, reward parts and sources. Of a set's pass@k, only the largest k is drawn."""
    names = sorted({name for run in runs for name in run.metrics})
    passes = [found for name in names if (found := re.fullmatch(r"(eval/[^/]+)/pass@(\d+)", name)) and found[2] != "1"]
    largest = {found[1]: found[0] for found in sorted(passes, key=lambda found: int(found[2]))}.values()
    curves: dict[str, tuple[str, str]] = {}
    for pattern, (title, note) in _NAMED_CURVES.items():
        matches = filter(
            None, (re.fullmatch(pattern, name) for name in names if "pass@" not in name or name in largest)
        )
        curves |= {found[0]: (found.expand(title)[:120], note) for found in islice(matches, _MAX_CURVES_OF_A_KIND)}
    return curves


def _curves(runs: list[Results]) -> list[Chart]:
    x = Axis.of_steps(0, max(1, *(line["step"] for run in runs for line in run.lines)))
    drawn = []
    for metric, (title, note) in ({"reward": CURVES["reward"]} | _named_curves(runs) | CURVES).items():
        points = {run.name: run.points(metric) for run in runs}
        judged = "clip_fraction" if metric in _SIDES_OF_CLIPPING else metric
        is_idle = judged in _LEFT_OUT_WHEN_ZERO and not any(value for run in runs for _, value in run.points(judged))
        if any(points.values()) and not is_idle:
            drawn.append(charts.line_chart(title, note, points, x, is_log=metric == "logprob_gap"))
    return drawn


def _phases(line: Metrics) -> dict[str, float]:
    seconds = {name: line.get(f"{name}_seconds") for name in (*PHASES, "step")}
    known: dict[str, Any] = {name: value if is_number(value) else 0 for name, value in seconds.items()}
    whole = known.pop("step")
    rest = whole - sum(known.values())
    return known | {"other": rest if rest > whole / 100 else 0}


def _times(runs: list[Results]) -> list[tuple[Chart, dict[str, tuple[float, float]]]]:
    """Each run's bars, on one scale, and each phase's mean seconds and percentage."""
    steps = {run.name: [(line["step"], _phases(line)) for line in run.steps] for run in runs}
    heights = [sum(parts.values()) for lines in steps.values() for *_, parts in charts.mean_parts(lines)]
    times = []
    for name, lines in steps.items():
        for *_, means in charts.mean_parts(lines, limit=1):
            shares = {phase: (size, 100 * size / sum(means.values())) for phase, size in means.items()}
            times.append((charts.bar_chart(name, "Seconds a step.", lines, max(heights)), shares))
    return times


def _notes(run: Results) -> list[str]:
    """What changed at a resume, why the job was restarted, and what could not be read."""
    restarts = [f"Restart {restart}" for restart in listed_restarts(run.status)]
    return [f"Changed {_published_change(change)}" for change in run.changes] + restarts + run.problems


def _published_change(change: str) -> str:
    """Formats a changed setting, hiding any value that could be a credential."""
    if not (found := _CHANGED_SETTING.fullmatch(change)):
        return change
    shown = []
    for text in (found["old"], found["new"]):
        try:
            value = json.loads(text)
        except ValueError:
            value = HIDDEN
        for name in reversed(found["key"].split(".")):
            value = {name: value}
        [(key, value)] = flattened(published_settings(value)).items()
        shown.append(json.dumps(value, ensure_ascii=False))
    return f"after step {found['step']}, {key}: {shown[0]} -> {shown[1]}"


def _settings(runs: list[Results]) -> dict[str, list[str]]:
    jobs = [_shown_settings(run) for run in runs]
    changed = [{found["key"] for found in _changed_settings(run)} for run in runs]
    compared = sorted({key for job in jobs for key in job if key.split(".")[0] in _COMPARED_SECTIONS})
    rows = {key: [_as_text(job.get(key)) for job in jobs] for key in (*_MAIN_SETTINGS, *compared)}
    listed = set(_MAIN_SETTINGS).union(*changed)
    return {
        key: values
        for key, values in rows.items()
        if any(job.get(key) is not None for job in jobs) and (key in listed or len(set(values)) > 1)
    }


def _current_settings(run: Results) -> dict[str, Any]:
    """The settings by dotted key. A key that holds a map gets a value too, to compare with a run where it is a word."""
    job = flattened(published_settings(run.job))
    kinds = {"reward.url": "a URL", "reward.sum.": "a sum", "reward.by": f"by {job.get('reward.by')}"}
    kind = next((text for start, text in kinds.items() if any(key.startswith(start) for key in job)), None)
    job.setdefault("reward", job.get("reward.function", kind))
    sources = dict.fromkeys(key.split(".")[2] for key in job if key.startswith("data.sources."))
    job.setdefault("data.sources", ", ".join(sources) or None)
    for key in ("algorithm.advantage", "algorithm.policy_loss"):
        if function := job.pop(f"{key}.function", None):
            job[key] = function
    for key in (f"algorithm.{name}" for name in _ALGORITHM_SWITCHES):
        if any(other.startswith(f"{key}.") for other in job):
            job[key] = True
    return job


def _shown_settings(run: Results) -> dict[str, Any]:
    """The settings by dotted key. One that changed at a resume lists each of its values, with the step."""
    history: dict[str, str] = {}
    for found in _changed_settings(run):
        earlier = history.get(found["key"], found["old"])
        history[found["key"]] = f"{earlier}, then {found['new']} after step {found['step']}"
    return _current_settings(run) | history


def _changed_settings(run: Results) -> list[re.Match[str]]:
    return list(filter(None, (_CHANGED_SETTING.fullmatch(_published_change(change)) for change in run.changes)))


def _as_text(value: Any) -> str:
    return "–" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
