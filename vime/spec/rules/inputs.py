"""Rules on data, rewards, paths and the image."""

import posixpath
import re

from vime.spec.backends.upstream import without_row_slice
from vime.spec.families.base import Thinking
from vime.spec.families.limits import cut_off_thinking
from vime.spec.families.presets import thinking_of
from vime.spec.models import Job
from vime.spec.models.inputs import is_folder
from vime.spec.models.rewards import KINDS, Reward
from vime.spec.planning.paths import data_paths, models_by_key, node_paths, paths_by_key
from vime.spec.rules.base import Problems, either, error, rule, warning

# Any other name may be a folder's, such as v1.2.
_OTHER_ENDINGS = re.compile(r"\.(txt|xlsx?|pkl|pickle|pt|npy|npz|zip|tar|tgz|tar\.gz|zst|bz2|xz|7z|ya?ml|xml)$", re.I)


def _thinking(job: Job) -> Thinking | None:
    """Whether the model thinks. Unknown with a custom chat template, whose output only doctor sees."""
    return None if job.model.chat_template else thinking_of(job.model.path)


def _is_thinking_off(job: Job) -> bool:
    template = job.data.chat_template
    return isinstance(template, dict) and template.get("enable_thinking") is False and _thinking(job) != "always"


@rule("error")
def data_source(job: Job) -> Problems:
    """The data has both `path` and `sources`, or neither; or only some sources have a weight.

    Without weights, each row of every source is drawn once in an epoch. With them, a source's share of the
    prompts is its share of the weights.

    Fails: data={path: null, sources: {math: {path: /data/math.jsonl, weight: 3}, code: /data/code.jsonl}}
    Passes: data={path: null, sources: {math: /data/math.jsonl, code: /data/code.jsonl}}
    """
    data = job.data
    if data.path and data.sources:
        hint = "keep one; `path: null` drops a value that a base file gives"
        yield error("data.sources", "data.path and data.sources are both set", hint)
    elif job.trains and not data.path and not data.sources:
        yield error("data.path", "the job has no data", "set data.path, or data.sources for a mix")
    unweighted = [name for name, source in data.mixed.items() if source.weight is None]
    if 0 < len(unweighted) < len(data.mixed):
        message = f"the source {unweighted[0]} has no weight, and others have one"
        yield error(f"data.sources.{unweighted[0]}", message, "give each source a weight, or none")


@rule("error")
def reward_source(job: Job) -> Problems:
    """A reward's map does not have exactly one of `function`, `url`, `sum` and `by`.

    That key says how the samples are scored. To combine several rewards, name each under `sum`.

    Fails: reward={}
    Passes: reward={function: hooks.score}
    """
    for key, reward in job.custom_rewards.items():
        if len(kinds := [kind for kind in KINDS if getattr(reward, kind)]) != 1:
            message = f"{key} has both {kinds[0]} and {kinds[1]}" if kinds else f"{key} has no {either(KINDS)}"
            yield error(key, message, "give one: {function: my.module.score}, {url: ...}, {sum: ...} or {by: ...}")


@rule("error", after=[reward_source])
def reward_setting(job: Job) -> Problems:
    """A key of a reward does not go with the others.

    `processes` belongs to a function; `timeout` and `on_error` to a function or a URL; `weights` to a sum; and
    `cases` to `by`. A timeout works by killing a worker process, so a function with a timeout cannot run in the
    driver.

    Fails: reward={sum: {accuracy: math, format: {function: hooks.format}}, weights: {fromat: 0.1}}
    Passes: reward={sum: {accuracy: math, format: {function: hooks.format}}, weights: {format: 0.1}}
    """
    for key, reward in job.custom_rewards.items():
        kind = next(kind for kind in KINDS if getattr(reward, kind))
        for name, value in reward:
            if value is not None and name not in (kind, *KINDS[kind], "token"):  # `reward-token` explains that one
                owners = either(other for other in KINDS if name in KINDS[other])
                yield error(f"{key}.{name}", f"{name} does nothing beside {kind}", f"move it beside a {owners}")
        for name in sorted((reward.weights or {}).keys() - reward.sum.keys()) if reward.sum else ():
            yield error(f"{key}.weights.{name}", f"the sum has no part {name}", f"use {either(reward.sum or ())}")
        for name in sorted((reward.sum or {}).keys() & {"reward", "error"}):
            yield error(f"{key}.sum.{name}", f"`vime score` uses the name {name} itself", "rename this part")
        if reward.by and not reward.cases:
            yield error(f"{key}.by", f"{key} has no cases", "add `cases: {VALUE: REWARD}`")
        if reward.function and reward.timeout and reward.processes == 0:
            message = "a function in the driver cannot be ended at a timeout"
            yield error(f"{key}.timeout", message, "remove it, or set processes to 1 or more")


@rule("error")
def reward_needs_thinking(job: Job) -> Problems:
    """`deepscaler` scores a model that does not think.

    It grades only what follows `</think>`, so every reward would be 0. `math` reads the same boxed answer
    anywhere in the response.

    Fails: reward=deepscaler; data.chat_template={enable_thinking: false}
    Passes: reward=math; data.chat_template={enable_thinking: false}
    """
    is_asked = any("think" in rows.prompt_suffix for rows in job.all_rows.values())
    is_taught = is_asked or job.model.weights != job.model.path or job.rollout.generate or job.rollout.agent
    for key, reward in job.rewards.items():
        if reward == "deepscaler" and _is_thinking_off(job):
            message = "deepscaler needs </think> in the response, but enable_thinking is false"
            can_think = _thinking(job) != "never"
            yield error(key, message, "use math" + ", or turn thinking on in data.chat_template" * can_think)
        elif reward == "deepscaler" and _thinking(job) == "never" and not is_taught:
            message = "deepscaler needs </think> in the response, which this model does not write"
            yield error(key, message, "use math, or ask for <think> tags in data.prompt_suffix")


@rule("warning")
def short_thinking(job: Job) -> Problems:
    """A thinking model has too few tokens to reach its answer.

    A response that is cut off scores 0, so most groups have an advantage of 0, and the rest favour short answers.
    Lint recognises such a model by its name, and doctor by a prompt that ends in `<think>`.

    Fails: data.chat_template=true; rollout.max_response_tokens=256
    Passes: data.chat_template={enable_thinking: false}; rollout.max_response_tokens=256
    """
    thinking = _thinking(job)
    is_on = job.data.chat_template is not False and not _is_thinking_off(job)
    is_told_not_to = all("/no_think" in source.prompt_suffix for source in job.sources.values())
    thinks = job.trains and (thinking == "always" or (thinking == "optional" and not is_told_not_to))
    if is_on and thinks and (found := cut_off_thinking(job, is_optional=thinking == "optional")):
        yield warning("rollout.max_response_tokens", found.message, found.hint)


@rule("error")
def template_text(job: Job) -> Problems:
    """`model.chat_template` holds a template's text instead of its path.

    The template is a file on the nodes, as the data is.

    Fails: model.chat_template="{{ messages[0].content }}"
    Passes: model.chat_template=/ops/chatml.jinja
    """
    if re.search(r"\{[{%]|\n", job.model.chat_template or ""):
        message = "model.chat_template is a template's text"
        yield error("model.chat_template", message, "save it in a file on the nodes, and give that file's path")


@rule("error")
def relative_path(job: Job) -> Problems:
    """A path is relative, or depends on a shell.

    A container, Slurm and other nodes have working folders of their own. No shell reads these paths, so
    `~` is not the home folder. A model that does not start with `/` or a dot is taken for a hub id.

    Fails: data.path=data/train.jsonl
    Passes: data.path=/data/train.jsonl
    """
    where = "in a container" if job.container else "under Slurm" if job.cluster.slurm else None
    where = where or ("on a platform" if job.cluster.platform else None)
    where = where or ("on several nodes" if len(job.cluster.node_sizes) > 1 else None)
    for keys, path in node_paths(job):
        if path == "~" or path.startswith("~/"):
            yield error(keys, f"the ~ in {path} is not expanded", "write the whole path")
        elif where and not posixpath.isabs(path):
            message = f"{keys[0]} is the relative path {path!r}, which means nothing {where}"
            yield error(keys, message, "give the path on the nodes, starting with /")
    for key, path in models_by_key(job).items():
        if not is_folder(path) and not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", path):
            message = f"{path!r} is neither a folder nor a hub id"
            yield error(key, message, "start a folder with / or ./; a hub id looks like Qwen/Qwen3-4B")


@rule("error")
def data_format(job: Job) -> Problems:
    """A data file has a format that vime does not read.

    A name's ending decides how a file is read. A folder or a glob pattern is expanded when the job starts.

    Fails: data.path=/data/train.xlsx
    Passes: data.path=[/data/a.jsonl.gz, /data/b.csv, /data/shards/*.parquet, /data/saved]
    """
    for keys, path in data_paths(job):
        name = without_row_slice(path) if job.runtime == "upstream" else path
        if ending := _OTHER_ENDINGS.search(name):
            yield error(keys, f"vime does not read {ending[0]} files", "save the rows as .jsonl, .parquet or .csv")


@rule("error")
def path_syntax(job: Job) -> Problems:
    """A mount or a `python_path` entry would be split in the wrong place.

    Both are divided at colons. A mount is PATH, HOST:INSIDE or HOST:INSIDE:ro, with absolute paths; Docker
    would take a relative one for the name of a new, empty volume.

    Fails: container.mounts=["cache:/cache"]
    Passes: container.mounts=["/srv/cache:/cache:ro"]
    """
    for key, path in paths_by_key("python_path", job.python_path).items():
        if ":" in path:
            yield error(key, f"PYTHONPATH would split {path!r} at its colon", "list each folder as an item")
    targets: dict[str, str] = {}
    for key, mount in paths_by_key("container.mounts", job.container.mounts if job.container else ()).items():
        parts = re.sub(r":r[ow]$", "", mount).split(":")
        if len(parts) > 2 or not all(map(posixpath.isabs, parts)):
            yield error(key, f"{mount!r} is not a mount", "write /path, /host:/inside or /host:/inside:ro")
        elif (inside := posixpath.normpath(parts[-1])) == "/":
            yield error(key, "nothing can be mounted over the container's root", "mount the folders below it")
        elif targets.setdefault(inside, mount) != mount:
            yield error(key, f"{targets[inside]} and {mount} both mount {inside}", "keep one")


@rule("warning")
def image_tag(job: Job) -> Problems:
    """The image is not pinned, or is built for another generation of NPU.

    With a tag such as `latest`, nodes that pulled on different days run different code. An image's kernels work on A2
    or on A3, not on both.

    Fails: container.image=vime:latest
    Passes: container.image=vime:0.2.0-a2
    """
    if not job.container:
        return
    image, ours = job.container.image, job.hardware.image_suffix
    words = set(re.split(r"[-_.]", image.partition("@")[0].rpartition("/")[2].partition(":")[2].lower()))
    generations = words & {"a2", "a3", "cpu"}
    if "@" not in image and words & {"", "latest", "main", "nightly"}:
        yield warning(
            "container.image", f"the tag of {image} is not a fixed version", "pin a version, or an @sha256 digest"
        )
    elif generations and ours not in generations and job.hardware.is_ascend:
        message = f"{image} looks built for {min(generations)}, but the hardware is {job.cluster.hardware}"
        yield warning("container.image", message, f"use an image for {ours}")


@rule("warning")
def no_checkpoint(job: Job) -> Problems:
    """A job that may be interrupted saves no checkpoints.

    After a crash or a restart, it would begin again at the first step. A job on `cpu` is reported only if it sets
    `restarts`.

    Fails: checkpoint=false
    Passes: checkpoint={every: 50}
    """
    if job.trains and not job.checkpoint and (job.hardware.is_ascend or job.restarts):
        yield warning("checkpoint", "without checkpoints, a crash loses all the work", "remove `checkpoint: false`")


@rule("error")
def best_metric(job: Job) -> Problems:
    """`checkpoint.best` does not name a score that this job reports.

    It takes a reward or an evaluation's score, since the highest value wins. Lint cannot check the names of a reward
    function's own parts, which are not known before it runs.

    Fails: checkpoint.best=eval/aime
    Passes: checkpoint.best=eval/aime; eval.data.aime=/data/aime.jsonl
    """
    if not job.trains or not job.checkpoint or not (metric := job.checkpoint.best):
        return
    sets = job.eval.sets if job.eval else {}
    known = ["reward", *(f"source/{name}/reward" for name in job.data.mixed)]
    for name, entry in sets.items():
        known += [f"eval/{name}", *(f"eval/{name}/pass@{k}" for k in entry.pass_sizes)]
    scored = [("reward/", source.reward) for source in job.sources.values()]
    scored += [(f"eval/{name}/reward/", entry.reward) for name, entry in sets.items()]
    is_part = any(metric.startswith(start) and _may_report(each, metric.removeprefix(start)) for start, each in scored)
    if metric not in known and not is_part:
        hint = f"use {either(known[:12])}" + ", or add a set to eval.data" * (not sets)
        yield error("checkpoint.best", f"the job reports no score named {metric}", hint)


def _may_report(reward: Reward, part: str) -> bool:
    if isinstance(reward, str):
        return False
    if reward.sum:
        name, _, inner = part.partition("/")
        return name in reward.sum and (not inner or _may_report(reward.sum[name], inner))
    cases = [*(reward.cases or {}).values(), *filter(None, [reward.otherwise])]
    return any(_may_report(case, part) for case in cases) if reward.by else True
