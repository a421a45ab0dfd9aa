"""Rules on what upstream's train.py does not support. They apply only with `runtime: upstream`."""

import re
from collections.abc import Iterator
from ipaddress import IPv4Address
from itertools import islice

from vime.spec.backends.engine_args import argument_name
from vime.spec.backends.upstream import (
    REWARDS,
    derived_flags,
    flags_among,
    known_flags,
    optional_flags,
    upstream_shape,
    without_row_slice,
)
from vime.spec.families.limits import or_use
from vime.spec.findings import nearest
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.cluster import is_host_name
from vime.spec.models.inputs import EVAL_SAMPLING, is_folder
from vime.spec.planning.layout import num_replicas
from vime.spec.planning.paths import models_by_key
from vime.spec.rules.algorithm import unused_algorithm_setting
from vime.spec.rules.base import Problems, either, error, rule, warning
from vime.spec.rules.batches import update_size
from vime.spec.rules.placement import too_few_devices
from vime.spec.rules.trainer import trainer_devices

# train.py does not pass these to vLLM.
_WITHHELD_ENGINE_ARGS = {
    *("tokenizer_mode", "tokenizer_revision", "trust_remote_code", "node_rank", "master_addr", "master_port"),
    *("data_parallel_backend", "distributed_executor_backend", "enable_return_routed_experts"),
}

# With these flags, train.py would refuse the key or do something else.
_FLAGS_AGAINST_KEY = {
    "algorithm.advantage": ("--disable-rewards-normalization", "--custom-reward-post-process-path"),
    "algorithm.correction": ("--custom-tis-function-path", "--use-rollout-logprobs"),
}
# A key, what train.py lacks or does instead, and the fix.
_Missing = Iterator[tuple[str, str, str]]


def _or_bundled(job: Job) -> str:
    return or_use(job, "runtime", "bundled")


@rule("error", runtime="upstream")
def upstream_setting(job: Job) -> Problems:
    """Upstream's train.py does not support a setting.

    It trains with Megatron in bfloat16 on Ascend, from folders on the nodes, at most one step ahead. It reads
    one file with plain column names, and has the scorers `math`, `deepscaler` and `dapo`, a function or a URL.

    Fails: runtime=upstream; reward=gsm8k
    Passes: runtime=upstream; reward=math
    """
    if not job.hardware.is_ascend:
        yield error(
            ["cluster.hardware", "runtime"], "upstream's images are for Ascend", f"use a2 or a3{_or_bundled(job)}"
        )
        return
    for key, why, fix in _missing_features(job):
        yield error(key, f"upstream's train.py {why}", f"{fix}{_or_bundled(job)}")
    for written in job.rollout.engine_args:
        if argument_name(written).removeprefix("no_") in _WITHHELD_ENGINE_ARGS:
            yield error(f"rollout.engine_args.{written}", f"upstream's train.py decides {written}", "remove it")


def _missing_features(job: Job) -> _Missing:
    for missing in (_missing_in_trainer_and_model, _missing_in_data_and_outputs, _missing_in_rollout):
        yield from missing(job)
    if job.cluster.is_on_platform:
        yield f"cluster.{job.cluster.scheduler}", "is not started by a platform", "use cluster.nodes or cluster.slurm"


def _missing_in_trainer_and_model(job: Job) -> _Missing:
    if job.train.backend == "fsdp":
        yield "train.backend", "has no fsdp trainer", "use megatron"
    if job.train.backend_args:
        yield "train.backend_args", "has no backend_args", "give Megatron's flags in upstream.args"
    if not job.train.fused_kernels:
        yield "train.fused_kernels", "chooses its own kernels", "remove it, and give its flags in upstream.args"
    if job.train.lora:
        yield "train.lora", "trains all the weights", "remove it"
    if job.train.overlap > 1:
        yield "train.overlap", "generates at most one step ahead", "set train.overlap: true"
    if job.train.offload.parameters:
        yield "train.offload.parameters", "keeps the parameters on the device", "remove it"
    if job.model.dtype != "bfloat16":
        yield "model.dtype", "trains in bfloat16", "remove model.dtype"
    if job.model.config_overrides:
        yield "model.config_overrides", "reads config.json as it is", "edit that file in a copy of the model"
    if job.model.trust_remote_code:
        yield "model.trust_remote_code", "always runs the model's own code", "remove it"
    if job.model.chat_template:
        yield "model.chat_template", "uses the model's own template", "save it as the model's chat_template.jinja"
    for key, path in models_by_key(job).items():
        if not is_folder(path):
            yield key, "loads folders, not hub ids", "download it"
    if not job.trains:
        yield "train.steps", "is not started to only evaluate", "train for a step or more"


def _missing_in_data_and_outputs(job: Job) -> _Missing:
    if job.data.prompt_suffix:
        yield "data.prompt_suffix", "adds nothing to a prompt", "put the text in the data"
    if job.data.sources:
        yield "data.sources", "reads one file", "join them, and give data.path"
    if job.save_rollouts:
        yield "save_rollouts", "writes no rollouts/ folder", "remove it"
    if job.checkpoint and job.checkpoint.best:
        yield "checkpoint.best", "does not compare checkpoints", "remove it"
    for name in ("sum", "by", "processes", "timeout", "on_error"):
        if getattr(job.reward, name, None) is not None:
            yield f"reward.{name}", "calls one scorer, function or URL as it is", "do that in a reward function"
    if isinstance(job.reward, str) and job.reward not in REWARDS:
        yield "reward", f"has no scorer {job.reward}", f"use {either(REWARDS)}"
    if job.tracking.swanlab:
        yield "tracking.swanlab", "does not log to SwanLab", "use wandb or tensorboard"


def _missing_in_rollout(job: Job) -> _Missing:
    for name in ("tools", "agent"):
        if getattr(job.rollout, name):
            yield f"rollout.{name}", "has no loop for tools or agents", "write one in a generate function"
    if job.rollout.generate_args:
        yield "rollout.generate_args", "has no generate_args", "give --custom-config-path in upstream.args"
    if len(job.rollout.stop) > 1 and any(re.fullmatch("-[^ ]+", text) for text in job.rollout.stop):
        yield (
            "rollout.stop",
            "would take a stop text that starts with - for a flag",
            "leave that text out, or give it alone",
        )


@rule("error", after=[unused_algorithm_setting, upstream_setting], runtime="upstream")
def upstream_algorithm(job: Job) -> Problems:
    """Upstream's train.py does not have this part of the algorithm.

    It has the losses `ppo` and `gspo`, the advantages `normalized` and `centered`, and a correction that truncates
    each token's weight. It accepts a flag for dual clipping, but does not use it. Its own dynamic sampling keeps the
    groups that finish first, and has no limit on rounds.

    Fails: runtime=upstream; algorithm.name=rloo
    Passes: runtime=upstream; algorithm.advantage=centered
    """
    for name, why, value in _missing_algorithm_parts(job):
        key = f"algorithm.{name}"
        hint = f"set {key}: {value}{_or_bundled(job)}"
        if name == "policy_loss" and job.algorithm.name == job.algorithm.policy_loss:  # or the preset's clips stay
            hint = f"set algorithm.name: grpo{_or_bundled(job)}"
        if name == "dynamic_sampling":
            hint += "; --dynamic-sampling-filter-path in upstream.args turns on train.py's own kind"
        yield error(key, f"upstream's train.py {why}", hint)


def _missing_algorithm_parts(job: Job) -> _Missing:
    """Yields each unsupported key of `algorithm`, with what train.py lacks and a value that it has."""
    algorithm = job.algorithm
    if algorithm.advantage not in ("normalized", "centered"):
        yield "advantage", "has only the advantages normalized and centered", "centered"
    if algorithm.policy_loss not in ("ppo", "gspo"):
        yield "policy_loss", "has only the losses ppo and gspo", "ppo"
    if algorithm.dual_clip:
        yield "dual_clip", "has no dual clipping: it accepts --eps-clip-c, but does not use it", "false"
    if algorithm.loss_average == "constant":
        yield "loss_average", "averages only by sample or by token", "token"
    if algorithm.correction and algorithm.correction.level != "token":
        yield "correction.level", "has a flag only for each token's own weight", "token"
    if algorithm.correction and algorithm.correction.mode != "truncate":
        yield "correction.mode", "has a flag only for truncating a weight", "truncate"
    if algorithm.dynamic_sampling:
        yield "dynamic_sampling", "does not filter groups in row order, nor limit the rounds", "false"
    if algorithm.overlong:
        yield "overlong", "has no length penalty, and no mask for truncated responses", "false"


@rule("error", after=[upstream_setting], runtime="upstream")
def upstream_data(job: Job) -> Problems:
    """Upstream's train.py cannot read the data as the spec describes it.

    It reads one file for each set, and no nested columns. All evaluation sets have the same columns and the job's
    reward.

    Fails: runtime=upstream; data.label_key=reward_model.ground_truth
    Passes: runtime=upstream; data.label_key=answer
    """
    sets = job.eval.sets if job.eval else {}
    for key, entry in job.all_rows.items():
        paths = as_tuple(entry.path)
        if len(paths) > 1:
            yield error([f"{key}.path", key], "upstream's train.py reads one file", f"join them{_or_bundled(job)}")
        elif not without_row_slice(paths[0]).endswith((".jsonl", ".parquet")):
            message = "upstream's train.py reads a file that ends in .jsonl or .parquet, in lower case"
            yield error([f"{key}.path", key], message, f"name one such file{_or_bundled(job)}")
        for name in ("prompt_key", "label_key"):
            column = getattr(entry, name)
            if "." in column and (key == "data" or column != getattr(job.data, name)):
                message = f"upstream's train.py cannot read the nested column {column}"
                yield error(f"{key}.{name}", message, f"make it a column of its own{_or_bundled(job)}")
    for name, each in sets.items():
        first = next(iter(sets.values()))
        shared = {"prompt_suffix": "", **{key: getattr(job.eval, key) for key in EVAL_SAMPLING}}
        for key in (key for key, value in shared.items() if getattr(each, key) != value):
            message = f"upstream's train.py has no {key} for one evaluation set"
            yield error(f"eval.data.{name}.{key}", message, f"remove it{_or_bundled(job)}")
        if each.reward != job.reward:
            message = "upstream's train.py scores every set with the job's reward"
            yield error(f"eval.data.{name}.reward", message, f"remove it{_or_bundled(job)}")
        elif (each.prompt_key, each.label_key) != (first.prompt_key, first.label_key):
            message = "upstream's train.py reads the same columns of every evaluation set"
            yield error(f"eval.data.{name}", message, f"give all sets the same keys{_or_bundled(job)}")


@rule("error", after=[upstream_setting], runtime="upstream")
def upstream_model(job: Job) -> Problems:
    """The model's shape is not known, and train.py has to be told it.

    Name a preset or the model's config.json in `model.architecture`. For a family other than Llama, Qwen2
    and Qwen3, give Megatron's flags for the model in `upstream.args`.

    Fails: runtime=upstream; model.path=/models/ours; lint.ignore=[unknown-architecture]
    Passes: runtime=upstream; model.path=/models/ours; model.architecture=qwen3-4b
    """
    if not upstream_shape(job) and "--num-layers" not in dict(flags_among(job.upstream.args)).values():
        hint = "give the model's flags (--num-layers and so on) in upstream.args"
        hint = hint if job.model.architecture else f"set model.architecture, or {hint}"
        yield error(["model.architecture", "model.path"], "train.py has to be told the model's shape", hint)


@rule("error", "warning", runtime="upstream")
def upstream_flag(job: Job) -> Problems:
    """`upstream.args` repeats a flag that vime derives, or has one that train.py does not know.

    The layout and the rules rely on vime's value, so change the key that it comes from. train.py silently
    ignores an unknown flag. That is only a warning, since MindSpeed and newer images add flags. The flags for
    top-k, stop texts, centered advantages and the correction are refused only if their key is set too.

    Fails: runtime=upstream; upstream.args=[--lr, 2e-6]
    Passes: runtime=upstream; upstream.args=[--use-tis, --tis-clip, 2]
    """
    words, derived = job.upstream.args, derived_flags(upstream_shape(job) is not None)
    set_keys = {
        flag: key for key, flags in optional_flags(job).items() for flag in (*flags, *_FLAGS_AGAINST_KEY.get(key, ()))
    }
    if words and not words[0].startswith("--"):
        yield error("upstream.args.0", f"{words[0][:60]!r} is not a flag", "start the list with a flag")
    for index, flag in islice(flags_among(words), 500):
        key = f"upstream.args.{index}"
        if len(flag.split()) > 1:
            yield error(key, f"{flag.split()[0]} and its value are one word", "list each word as an item")
        elif flag in derived:
            hint = f"remove it, and set {derived[flag]}" if derived[flag] else "remove it"
            yield error(key, f"vime derives {flag}", hint)
        elif flag in set_keys:
            yield error(
                key, f"{flag} and {set_keys[flag]} set the same thing", f"remove the flag, or remove {set_keys[flag]}"
            )
        elif flag in known_flags():
            continue
        elif flag.startswith(("--vllm-", "--no-vllm-")):
            yield error(key, f"vime derives {flag} from rollout.engine_args", "move it there, without `vllm-`")
        else:
            close = nearest(flag, known_flags(), 0.85) if index < 40 else None
            yield warning(key, f"train.py would ignore {flag}", f"did you mean {close}?" if close else "remove it")


@rule("error", "warning", after=[upstream_setting, too_few_devices], runtime="upstream")
def upstream_nodes(job: Job) -> Problems:
    """Upstream's train.py cannot place the job as the spec lays it out.

    It needs the same number of devices on each node. Its trainer must fit in one node, or use whole nodes. It gives
    the trainer the nodes with the lowest addresses, whatever their order in the spec.

    Fails: runtime=upstream; cluster.slurm.nodes=2; train.devices=12
    Passes: runtime=upstream; cluster.slurm.nodes=2; train.devices=8
    """
    sizes, devices = job.cluster.node_sizes, job.train.devices
    if len(set(sizes)) > 1:
        message = f"upstream's train.py needs equal nodes, and these give {either(sorted(set(sizes)))} devices"
        yield error("cluster.nodes", message, f"give each as many{_or_bundled(job)}")
    elif devices > sizes[0] and devices % sizes[0]:
        message = f"upstream's trainer cannot have {devices} devices on nodes of {sizes[0]}"
        yield error("train.devices", message, f"use a multiple of {sizes[0]}{_or_bundled(job)}")
    addresses = [IPv4Address(node.address) for node in job.cluster.nodes or () if not is_host_name(node.address)]
    if addresses != sorted(addresses) and not job.is_colocated:
        message = "upstream's train.py hands out devices in the order of the addresses, and not as `vime plan` shows"
        yield warning("cluster.nodes", message, "list the nodes by ascending address")


@rule("error", after=[upstream_nodes, trainer_devices, update_size], runtime="upstream")
def upstream_batch(job: Job) -> Problems:
    """An update's samples cannot be shared equally among the trainer's replicas.

    Upstream's trainer asserts that they can. vime's own trainers have no such limit.

    Fails: runtime=upstream; train.parallel.tensor=2; train.samples_per_update=1
    Passes: runtime=upstream; train.parallel.tensor=2; train.samples_per_update=2
    """
    size, replicas = job.train.samples_per_update, num_replicas(job)
    if size % replicas:
        message = f"an update of {size} samples cannot be shared among {replicas} data-parallel replicas"
        keys = ["train.samples_per_update", "rollout.prompts_per_step"]
        yield error(keys, message, f"make it a multiple of {replicas}{_or_bundled(job)}")
