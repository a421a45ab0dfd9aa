"""The files for `runtime: upstream`: train.sh with train.py's flags, and a copy of the supervisor for its image."""

import json
import posixpath
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from vime.compile.templating import fill
from vime.spec.backends.engine_args import argument_name
from vime.spec.backends.upstream import MEMORY_MARGIN, MULTI_AGENT, flag_words, optional_flags, upstream_shape
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.planning.layout import updates_per_step

# By flag. True is a switch that is on; False and None leave the flag out; a list is several words.
Flags = dict[str, Any]

_MEGATRON_SEQUENCE = 4096  # train.py's placeholder for --seq-length


def upstream_files(compiled: JobFile) -> dict[str, str]:
    job = compiled.job
    program = posixpath.join(job.upstream.path, "train_async.py" if job.train.overlap else "train.py")
    train = fill("train.sh", compiled, program=program, groups=flag_groups(job))
    return {"train.sh": train, "supervise.py": fill("supervise.py", compiled), **_supervisor_files()}


def _supervisor_files() -> dict[str, str]:
    """Copies the supervisor's source as text, since the compiler does not import the runtime."""
    sources = {
        f"supervisor/{package}/{module.name}": module.read_text(encoding="utf-8")
        for package in ("supervisor", "system")
        for module in (files("vime") / "runtime" / package).iterdir()
        if module.name.endswith(".py")
    }
    return {"supervisor/__init__.py": "", **dict(sorted(sources.items()))}


def flag_groups(job: Job) -> dict[str, list[list[str]]]:
    """Returns train.py's flags with their values, grouped by topic."""
    groups = {
        "Devices": _devices(job),
        "The model's shape": _shape(job),
        "Weights and checkpoints": _weights(job),
        "Data and reward": _data(job),
        "Rollouts": _rollout(job),
        "Engines": _engines(job),
        "The trainer's layout": _layout(job),
        "Numerics": _numerics(job),
        "The optimizer": _optimizer(job),
        "The loss": _loss(job),
        "Evaluation": _eval(job),
        "Tracking": _tracking(job),
    }
    lines = {title: list(_lines(flags)) for title, flags in groups.items()}
    return {title: flags for title, flags in (lines | {"The spec's upstream.args": _extra(job)}).items() if flags}


def _lines(flags: Flags) -> Iterator[list[str]]:
    for flag, value in flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values]
            yield flag_words(flag, words)


def _extra(job: Job) -> list[list[str]]:
    lines: list[list[str]] = []
    for word in job.upstream.args:
        lines += [[]] if word.startswith("--") or not lines else []
        lines[-1].append(word)
    return lines


def _optional(job: Job, section: str) -> Flags:
    chosen = (flags for key, flags in optional_flags(job).items() if key.startswith(f"{section}."))
    return {flag: value for flags in chosen for flag, value in flags.items()}


def _devices(job: Job) -> Flags:
    per_node = job.cluster.node_sizes[0]
    return {
        "--train-backend": "megatron",
        "--num-gpus-per-node": per_node,
        "--actor-num-nodes": max(job.train.devices // per_node, 1),
        "--actor-num-gpus-per-node": min(job.train.devices, per_node),
        "--rollout-num-gpus": not job.is_colocated and job.rollout.devices,
        "--colocate": job.is_colocated,
        "--train-memory-margin-bytes": job.is_colocated and MEMORY_MARGIN,
    }


def _shape(job: Job) -> Flags:
    if not (shape := upstream_shape(job)):
        return {}
    flags: Flags = {
        "--num-layers": shape.num_hidden_layers,
        "--hidden-size": shape.hidden_size,
        "--ffn-hidden-size": shape.intermediate_size,
        "--num-attention-heads": shape.num_attention_heads,
        "--group-query-attention": True,
        "--num-query-groups": shape.num_key_value_heads,
        "--kv-channels": shape.head_dim,
        "--vocab-size": shape.vocab_size,
        "--untie-embeddings-and-output-weights": not shape.tie_word_embeddings,
        "--swiglu": True,
        "--normalization": "RMSNorm",
        "--position-embedding-type": "rope",
        "--disable-bias-linear": not shape.mlp_bias,
        "--add-qkv-bias": shape.family.has_qkv_bias or shape.attention_bias,
        "--qk-layernorm": shape.family.has_qk_norm,
    }
    if not shape.num_experts:
        return flags
    layers = (str(shape.count_sparse_layers(range(at, at + 1))) for at in range(shape.num_hidden_layers))
    return flags | {
        "--num-experts": shape.num_experts,
        "--moe-router-topk": shape.num_experts_per_tok,
        "--moe-ffn-hidden-size": shape.expert_size,
        "--moe-layer-freq": shape.has_dense_layers and f"[{','.join(layers)}]",
        "--moe-router-score-function": "softmax",
        "--moe-token-dispatcher-type": "alltoall",
        "--moe-grouped-gemm": True,
        "--moe-router-dtype": "fp32",
        "--moe-aux-loss-coeff": 0,
    }


def _weights(job: Job) -> Flags:
    return {
        "--hf-checkpoint": job.model.path,
        "--megatron-to-hf-mode": "bridge",
        "--load": job.model.weights,
        "--ref-load": job.algorithm.kl_loss_coef > 0 and job.model.reference,
        "--save": job.checkpoint and posixpath.join(job.output, "checkpoints"),
        "--save-interval": job.checkpoint and job.checkpoint.every,
    }


def _data(job: Job) -> Flags:
    data, reward = job.data, job.reward
    url, function = getattr(reward, "url", None), getattr(reward, "function", None)
    return {
        "--prompt-data": as_tuple(job.sources["data"].path)[0],
        "--input-key": data.prompt_key,
        "--label-key": data.label_key,
        "--apply-chat-template": data.chat_template is not False,
        "--apply-chat-template-kwargs": data.chat_template if isinstance(data.chat_template, dict) else None,
        "--rollout-shuffle": data.shuffle,
        "--rollout-max-prompt-len": data.max_prompt_tokens,
        "--seed": job.seed,
        "--rollout-seed": job.seed,
        "--rm-type": reward if isinstance(reward, str) else url and "remote_rm",
        "--reward-key": reward == "dapo" and "score",
        "--rm-url": url,
        "--custom-rm-path": function,
    }


def _rollout(job: Job) -> Flags:
    rollout = job.rollout
    return {
        "--num-rollout": job.train.steps,
        "--num-epoch": job.train.epochs,
        "--rollout-batch-size": rollout.prompts_per_step,
        "--n-samples-per-prompt": rollout.samples_per_prompt,
        "--global-batch-size": job.train.samples_per_update,
        "--rollout-max-response-len": rollout.max_response_tokens,
        "--rollout-max-context-len": rollout.max_context_tokens,
        "--rollout-temperature": rollout.temperature,
        "--rollout-top-p": rollout.top_p,
        "--custom-generate-function-path": MULTI_AGENT if rollout.generate == "multi_agent" else rollout.generate,
        **_optional(job, "rollout"),
    }


def _engines(job: Job) -> Flags:
    rollout = job.rollout
    flags: Flags = {
        "--rollout-num-gpus-per-engine": rollout.devices_per_engine,
        "--vllm-max-model-len": rollout.max_context_tokens,
        "--vllm-gpu-memory-utilization": rollout.memory_fraction,
        "--vllm-enable-expert-parallel": rollout.expert_parallel,
        "--vllm-enforce-eager": rollout.eager,
        "--vllm-enable-sleep-mode": job.is_colocated,
    }
    for written, value in rollout.engine_args.items():
        name = argument_name(written).replace("_", "-")
        if isinstance(value, bool):
            is_off = value == name.startswith("no-")
            flags[f"--{'no-' * is_off}vllm-{name.removeprefix('no-')}"] = True
        else:
            flags[f"--vllm-{name}"] = value
    return flags


def _layout(job: Job) -> Flags:
    train, parallel = job.train, job.train.parallel
    is_full, is_offloaded = train.recompute == "full", train.offload.optimizer
    # Samples are packed, so only Megatron's check that the context ranks divide it reads this length.
    padding = -_MEGATRON_SEQUENCE % (2 * parallel.context)
    return {
        "--tensor-model-parallel-size": parallel.tensor,
        "--sequence-parallel": parallel.sequence,
        "--pipeline-model-parallel-size": parallel.pipeline,
        "--decoder-first-pipeline-num-layers": parallel.first_stage_layers,
        "--decoder-last-pipeline-num-layers": parallel.last_stage_layers,
        "--context-parallel-size": parallel.context,
        "--seq-length": padding > 0 and _MEGATRON_SEQUENCE + padding,
        "--expert-model-parallel-size": parallel.expert,
        "--expert-tensor-parallel-size": parallel.expert_tensor,
        "--use-dynamic-batch-size": True,
        "--max-tokens-per-gpu": train.max_tokens_per_device,
        "--balance-data": True,
        "--recompute-granularity": train.recompute != "none" and train.recompute,
        "--recompute-method": is_full and "uniform",
        "--recompute-num-layers": is_full and 1,
        "--optimizer-cpu-offload": is_offloaded,
        "--overlap-cpu-optimizer-d2h-h2d": is_offloaded,
        "--use-precision-aware-optimizer": is_offloaded,
    }


def _numerics(job: Job) -> Flags:
    is_sparse = bool(job.model.shape and job.model.shape.num_experts)
    return {
        "--attention-dropout": 0.0,
        "--hidden-dropout": 0.0,
        "--accumulate-allreduce-grads-in-fp32": True,
        "--attention-softmax-in-fp32": True,
        "--attention-backend": "flash",
        "--use-flash-attn": True,
        # As in the published jobs that have experts or offload the optimizer.
        "--no-gradient-accumulation-fusion": is_sparse or job.train.offload.optimizer,
    }


def _optimizer(job: Job) -> Flags:
    optimizer = job.train.optimizer
    return {
        "--optimizer": "adam",
        "--lr": optimizer.lr,
        "--lr-decay-style": optimizer.schedule,
        "--lr-warmup-iters": optimizer.warmup_steps * updates_per_step(job) or None,
        "--weight-decay": optimizer.weight_decay,
        "--adam-beta1": optimizer.betas[0],
        "--adam-beta2": optimizer.betas[1],
        "--adam-eps": optimizer.eps,
        "--clip-grad": optimizer.clip_grad,
    }


def _loss(job: Job) -> Flags:
    algorithm = job.algorithm
    has_kl = algorithm.kl_loss_coef > 0
    return {
        "--advantage-estimator": "gspo" if algorithm.policy_loss == "gspo" else "grpo",
        "--eps-clip": algorithm.clip_low,
        "--eps-clip-high": algorithm.clip_high,
        "--entropy-coef": algorithm.entropy_coef,
        "--use-kl-loss": has_kl,
        "--kl-loss-coef": algorithm.kl_loss_coef,
        "--kl-loss-type": has_kl and algorithm.kl_type,
        "--calculate-per-token-loss": algorithm.loss_average == "token",
        **_optional(job, "algorithm"),
    }


def _eval(job: Job) -> Flags:
    if not (evaluation := job.eval):
        return {}
    first = next(iter(evaluation.sets.values()))
    return {
        "--eval-interval": evaluation.every,
        "--eval-prompt-data": [word for name, each in evaluation.sets.items() for word in (name, *as_tuple(each.path))],
        "--eval-input-key": first.prompt_key != job.data.prompt_key and first.prompt_key,
        "--eval-label-key": first.label_key != job.data.label_key and first.label_key,
        "--n-samples-per-eval-prompt": evaluation.samples_per_prompt,
        "--eval-temperature": evaluation.temperature,
        "--eval-top-p": evaluation.top_p,
        "--eval-max-response-len": evaluation.max_response_tokens,
        "--skip-eval-before-train": not evaluation.at_start,
        **_optional(job, "eval"),
    }


def _tracking(job: Job) -> Flags:
    flags: Flags = {"--use-tensorboard": job.tracking.tensorboard is not None}
    if not (wandb := job.tracking.wandb):
        return flags
    return flags | {
        "--use-wandb": True,
        "--wandb-mode": wandb.mode,
        "--wandb-team": wandb.entity,
        "--wandb-project": wandb.project,
        "--wandb-group": wandb.group or job.name,
        "--disable-wandb-random-suffix": True,
        "--wandb-dir": job.output,
    }
