"""Imports a command of train.py as a whole: every section but `algorithm`."""

import operator
import posixpath
from typing import Any

from vime.importers.draft import Draft
from vime.importers.environment import add_secret, describe_cluster, devices_on_a_node
from vime.importers.launch import TrainingCommand, is_credential_name
from vime.importers.model_flags import import_architecture, import_slime_overrides
from vime.importers.options import (
    Options,
    computed,
    import_fused_kernels,
    import_recompute,
    import_top_k,
    json_or_typed,
)
from vime.importers.slime.algorithm import import_algorithm
from vime.importers.slime.cases import CASES
from vime.importers.slime.evaluation import import_eval
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS, argument_name
from vime.spec.backends.upstream import (
    MEMORY_MARGIN,
    MULTI_AGENT,
    REWARDS,
    SOURCE_FOLDER,
    derived_flags,
    flag_words,
    known_flags,
)
from vime.spec.families.presets import preset_name
from vime.spec.loading.placeholders import placeholder
from vime.spec.models.defaults import MAX_PROMPT_TOKENS

# Flags that map directly to a key, with train.py's default if it has one.
_COPIED: list[tuple[str, str, Any]] = [
    ("--input-key", "data.prompt_key", "input"),
    ("--label-key", "data.label_key", None),
    ("--rollout-temperature", "rollout.temperature", 1),
    ("--rollout-top-p", "rollout.top_p", 1),
    ("--rollout-num-gpus-per-engine", "rollout.devices_per_engine", 1),
    ("--tensor-model-parallel-size", "train.parallel.tensor", 1),
    ("--pipeline-model-parallel-size", "train.parallel.pipeline", 1),
    ("--context-parallel-size", "train.parallel.context", 1),
    ("--expert-model-parallel-size", "train.parallel.expert", 1),
    ("--decoder-first-pipeline-num-layers", "train.parallel.first_stage_layers", None),
    ("--decoder-last-pipeline-num-layers", "train.parallel.last_stage_layers", None),
    ("--lr", "train.optimizer.lr", 1e-6),
    ("--lr-decay-style", "train.optimizer.schedule", "linear"),
    ("--weight-decay", "train.optimizer.weight_decay", 0.01),
    ("--adam-eps", "train.optimizer.eps", 1e-8),
    ("--clip-grad", "train.optimizer.clip_grad", 1),
    ("--entropy-coef", "algorithm.entropy_coef", 0),
]
_SGLANG_ARGUMENTS = {
    "--sglang-max-running-requests": "max_num_seqs",
    "--sglang-chunked-prefill-size": "max_num_batched_tokens",
}
_KERNEL_FLAGS = (
    *("--use-fused-rmsnorm", "--use-fused-swiglu", "--use-fused-rotary-pos-emb", "--moe-permute-fusion"),
    *("--use-fused-moe-token-permute-and-unpermute", "--no-rope-fusion", "--no-bias-swiglu-fusion"),
)
# train.py reads these itself, although they start with --vllm-.
_TRAIN_PY_ONLY = ("router_", "server_concurrency", "weight_sync_", "enable_deterministic_inference")


def import_slime(draft: Draft, launch: TrainingCommand, hardware: str | None) -> None:
    is_slime = any(word.startswith("--sglang-") for word in launch.arguments)
    options = Options(draft, _flags(draft, launch.arguments), "slime" if is_slime else "train.py")
    for flag, key, default in _COPIED:
        options.copy(flag, key, default)
    draft.set("train.overlap", launch.entry.endswith("_async.py"))
    for part in (_model, _output, _data, _reward, _generation, _batches, _lengths, _engine, _trainer):
        part(options)
    import_eval(options, launch.nearby)
    import_algorithm(options)
    _tensorboard(options, launch)
    _wandb(options)
    _devices(options, launch, hardware)
    if draft.settings.get("runtime") == "upstream":
        _pass_on(options, launch)
    options.settle(CASES)


def _flags(draft: Draft, words: list[str]) -> dict[str, list[str]]:
    """Groups the words by flag. If a flag is repeated, the last one wins."""
    flags: dict[str, list[str]] = {}
    loose: list[str] = []
    values = loose
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags[flag] = values = [value] if equals else []
        else:
            values.append(word)
    if loose:
        draft.account("the word after train.py", "unsupported", "it may be flags; give its variable with --env")
    return flags


def _path(options: Options, flag: str, key: str) -> str | None:
    path = options.text(flag, key)
    return path and (path.rstrip("/") or "/")


def _model(options: Options) -> None:
    draft = options.draft
    path = _path(options, "--hf-checkpoint", "model.path") or placeholder("the model's Hugging Face folder")
    draft.set("model.path", path)
    import_architecture(options, path)
    import_slime_overrides(options)
    if draft.settings.get("runtime") != "upstream":
        for flag in ("--trust-remote-code", "--sglang-trust-remote-code", "--vllm-trust-remote-code"):
            draft.set("model.trust_remote_code", options.switch(flag, "model.trust_remote_code"))
        if preset_name(path).startswith("moonlight"):
            draft.set("model.trust_remote_code", True, "its tokenizer needs it, and train.py always allows it")
    load, reference = _path(options, "--load", "model.weights"), _path(options, "--ref-load", "model.weights")
    if load and load == _path(options, "--save", "output_root"):
        load = None
        draft.account("--load", "derived", "a job resumes from its own output, and not from the script's")
    weights = load or reference or path
    if weights != path:
        doubt = "train.py falls back on --ref-load if this holds no checkpoint" if load and reference else ""
        draft.set("model.weights", weights, doubt)
    if "--use-kl-loss" in options and options.peek("--kl-loss-coef", 0) != 0:
        draft.set("model.reference", reference if reference != weights else None)
        options.words("--ref-load", "model.reference")
    elif load:
        options.drop("no reference is loaded without a KL term", "--ref-load")


def _output(options: Options) -> None:
    draft, save = options.draft, _path(options, "--save", "output_root")
    folder, name = posixpath.split(save or "")
    if name == "checkpoints" and posixpath.basename(folder) == draft.settings["name"]:
        draft.set("output_root", posixpath.dirname(folder))
    else:
        draft.set_output_root(folder)
    if save and "--save-interval" in options:
        options.copy("--save-interval", "checkpoint.every")
        draft.set("checkpoint.keep", "all", options.if_default())
    else:
        draft.set("checkpoint", False, "the script saves nothing")
        options.drop("it needs --save", "--save-interval")


def _data(options: Options) -> None:
    draft = options.draft
    draft.set("data.path", options.text("--prompt-data", "data.path") or placeholder("the prompts' file"))
    draft.set("data.shuffle", options.switch("--rollout-shuffle", "data.shuffle"), options.if_default())
    if not options.switch("--apply-chat-template", "data.chat_template"):
        draft.set("data.chat_template", False, options.if_default())
        options.drop("it needs --apply-chat-template", "--apply-chat-template-kwargs")
    elif text := options.text("--apply-chat-template-kwargs", "data.chat_template"):
        draft.set("data.chat_template", json_or_typed(text) or True)
    seed = options.copy("--seed", "seed") if "--seed" in options else options.copy("--rollout-seed", "seed")
    if options.value("--rollout-seed", "seed", seed) != seed:
        options.drop("vime has one seed, and takes --seed", "--rollout-seed")


def _reward(options: Options) -> None:
    draft, kind = options.draft, options.text("--rm-type", "reward")
    if function := options.text("--custom-rm-path", "reward.function"):
        draft.set("reward.function", function)
        options.drop("--custom-rm-path takes its place", "--rm-type --rm-url")
        _reward_key(options)
    elif kind == "remote_rm":
        draft.set("reward.url", options.text("--rm-url", "reward.url") or placeholder("the service's URL"))
        _reward_key(options)
    elif kind in REWARDS:
        draft.set("reward", kind)
        if kind == "dapo" and options.peek("--reward-key") in ("score", "acc"):
            options.words("--reward-key", "reward")
            options.drop("an evaluation reports the share of right answers", "--eval-reward-key")
    else:
        draft.set("reward", placeholder("a scorer's name, or {function: my.module.score}"))
        if kind:
            options.refuse("--rm-type", "vime has no such scorer")


def _reward_key(options: Options) -> None:
    """vime takes a map's `reward`, or else its `score`. Upstream's train.py takes the flag itself."""
    if options.draft.settings.get("runtime") != "upstream" and options.peek("--reward-key") in ("reward", "score"):
        options.words("--reward-key", "reward")


def _generation(options: Options) -> None:
    draft = options.draft
    generate = options.text("--custom-generate-function-path", "rollout.generate")
    draft.set("rollout.generate", "multi_agent" if generate == MULTI_AGENT else generate)
    if draft.settings.get("runtime") == "upstream":  # which takes the flags themselves
        return
    import_top_k(options, "--rollout-top-k", "rollout.top_k")
    if options.framework == "slime" and options.peek("--rollout-top-p", 1) != 1:
        options.refuse("--rollout-top-p", "slime trains on probabilities within the nucleus, and vime on the whole")
    draft.set("rollout.stop", options.words("--rollout-stop", "rollout.stop"))
    if generate == MULTI_AGENT:
        draft.notes.append("multi_agent is vime's version of upstream's example. It normalises rewards by prompt.")


def _batches(options: Options) -> None:
    draft, key = options.draft, "train.samples_per_update"
    prompts = options.require("--rollout-batch-size", "rollout.prompts_per_step")
    draft.set("rollout.prompts_per_step", prompts)
    group = options.copy("--n-samples-per-prompt", "rollout.samples_per_prompt", 1)
    samples = computed("the samples in a step", operator.mul, prompts, group)
    size = options.value("--global-batch-size", key, samples)
    if (num_updates := options.value("--num-steps-per-rollout", key)) is not None:
        share = computed("the samples in an update", operator.floordiv, samples, num_updates)
        size = samples if num_updates == 1 else share
    draft.set(key, size if size != samples else None)
    if "--num-rollout" in options or "--num-epoch" not in options:
        draft.set("train.steps", options.require("--num-rollout", "train.steps"))
        options.drop("--num-rollout takes its place", "--num-epoch")
    else:
        options.copy("--num-epoch", "train.epochs")
    if options.peek("--lr-decay-style") == "constant":
        options.drop("the learning rate is constant", "--min-lr --lr-decay-iters")
    if warmup := options.value("--lr-warmup-iters", "train.optimizer.warmup_steps"):
        steps = computed("the warm-up in steps", lambda n, a, b: -(-n * a // b), warmup, size, samples)
        draft.set("train.optimizer.warmup_steps", steps, f"{warmup} updates" if steps != warmup else "")


def _lengths(options: Options) -> None:
    draft, key = options.draft, "rollout.max_context_tokens"
    response = options.require("--rollout-max-response-len", "rollout.max_response_tokens")
    draft.set("rollout.max_response_tokens", response)
    flags = ("--rollout-max-context-len", "--vllm-max-model-len", "--sglang-context-length")
    limits = [options.value(flag, key) for flag in flags if flag in options]
    context = min(limits, key=lambda limit: limit if type(limit) is int else 0, default=None)
    is_bounded = options.copy("--rollout-max-prompt-len", "data.max_prompt_tokens") is not None
    draft.set(key, context, "" if is_bounded else "prompts that leave no room for the response are dropped")
    if not is_bounded and context is None:
        draft.set("data.max_prompt_tokens", MAX_PROMPT_TOKENS, "assumed: the script keeps prompts of any length")


def _engine(options: Options) -> None:
    draft, is_slime = options.draft, options.framework == "slime"
    options.copy(
        "--sglang-mem-fraction-static" if is_slime else "--vllm-gpu-memory-utilization", "rollout.memory_fraction"
    )
    is_eager = options.switch("--sglang-disable-cuda-graph" if is_slime else "--vllm-enforce-eager", "rollout.eager")
    if not is_slime:
        draft.set("rollout.eager", is_eager, "as in the script; graph replay has failed after weight updates")
    sizes = [options.value(f"--sglang-{name}-size", "rollout.expert_parallel", 1) for name in ("ep", "expert-parallel")]
    switches = [
        options.switch(f"--{name}", "rollout.expert_parallel")
        for name in ("vllm-enable-expert-parallel", "sglang-enable-ep-moe")
    ]
    draft.set("rollout.expert_parallel", any(switches) or sizes != [1, 1])
    if draft.settings.get("runtime") != "upstream":
        _engine_data_parallel(options)
    _engine_args(options)


def _engine_data_parallel(options: Options) -> None:
    """Without its switch for attention, SGLang's data parallelism only makes more engines."""
    key = "rollout.data_parallel"
    options.copy("--vllm-data-parallel-size", key)
    if "--num-experts" in options and options.switch("--sglang-enable-dp-attention", key):
        for flag in ("--sglang-dp-size", "--sglang-data-parallel-size"):
            options.copy(flag, key)


def _engine_args(options: Options) -> None:
    key = "rollout.engine_args"
    arguments = {name: options.value(flag, key) for flag, name in _SGLANG_ARGUMENTS.items() if flag in options}
    if options.switch("--sglang-disable-radix-cache", key):
        arguments["enable_prefix_caching"] = False
    for flag in options.unread():
        written = flag.replace("--vllm-no-", "--no-vllm-", 1)
        name = argument_name(written.partition("-vllm-")[2])
        is_own = name in DERIVED_ENGINE_ARGS or name.startswith(_TRAIN_PY_ONLY) or is_credential_name(name)
        if written.startswith(("--vllm-", "--no-vllm-")) and name and not is_own:
            values = [json_or_typed(word) for word in options.words(flag, key)] or [written.startswith("--vllm-")]
            arguments[name] = values if len(values) > 1 else values[0]
    options.draft.set(key, arguments)


def _trainer(options: Options) -> None:
    draft, tensor = options.draft, options.peek("--tensor-model-parallel-size", 1)
    if options.value("--train-backend", "train.backend", "megatron") != "megatron":
        options.refuse("--train-backend", "only Megatron's flags are read")
    if not options.switch("--sequence-parallel", "train.parallel.sequence") and tensor != 1:
        draft.set("train.parallel.sequence", False, options.if_default())
    is_sparse = "--num-experts" in options or options.peek("--expert-model-parallel-size", 1) != 1
    options.copy("--expert-tensor-parallel-size", "train.parallel.expert_tensor", tensor if is_sparse else 1)
    import_recompute(options, "--recompute-granularity")
    if draft.settings.get("runtime") != "upstream":  # which takes the flags themselves
        import_fused_kernels(options, {flag: not flag.startswith("--no-") for flag in _KERNEL_FLAGS if flag in options})
    draft.set("train.offload.optimizer", options.switch("--optimizer-cpu-offload", "train.offload.optimizer"))
    key = "train.optimizer.betas"
    betas = [options.value("--adam-beta1", key, 0.9), options.value("--adam-beta2", key, 0.999)]
    draft.set(key, betas, options.if_default("--adam-beta1", "--adam-beta2"))
    options.copy("--max-tokens-per-gpu", "train.max_tokens_per_device")
    if "--attention-dropout" not in options or "--hidden-dropout" not in options:
        draft.notes.append("The script leaves Megatron's dropout of 0.1 on. vime trains without dropout.")


def _tensorboard(options: Options, launch: TrainingCommand) -> None:
    draft, key = options.draft, "tracking.tensorboard"
    folder = launch.env.get("TENSORBOARD_DIR")
    default = posixpath.join(draft.settings.get("output_root", ""), draft.settings["name"], "tensorboard")
    if options.switch("--use-tensorboard", key):
        draft.set(key, {"path": folder} if folder and folder != default else {})
    if folder:
        draft.account("TENSORBOARD_DIR", "mapped", key)


def _wandb(options: Options) -> None:
    draft = options.draft
    if not options.switch("--use-wandb", "tracking.wandb") or options.peek("--wandb-mode") == "disabled":
        options.drop("Weights & Biases is off", "--*wandb*")
        return
    names = {"project": "project", "team": "entity", "group": "group", "mode": "mode"}
    draft.set(
        "tracking.wandb",
        {key: text for flag, key in names.items() if (text := options.text(f"--wandb-{flag}", "tracking.wandb"))},
    )
    draft.set("env.WANDB_BASE_URL", options.text("--wandb-host", "env"))
    options.words("--wandb-key", "secrets")
    if options.peek("--wandb-mode") != "offline":
        add_secret(draft, "WANDB_API_KEY")


def _devices(options: Options, launch: TrainingCommand, hardware: str | None) -> None:
    draft = options.draft
    num_nodes = options.value("--actor-num-nodes", "train.devices", 1)
    each = options.value("--actor-num-gpus-per-node", "train.devices", 8)
    training = each if num_nodes == 1 else computed("the devices that train", operator.mul, num_nodes, each)
    per_node = options.value("--num-gpus-per-node", "cluster") or devices_on_a_node(launch) or 8
    if options.switch("--colocate", "placement"):
        draft.set("placement", "colocated")
        options.drop("colocated engines use the trainer's devices", "--rollout-num-gpus")
        if type(each) is not int and num_nodes == 1:
            describe_cluster(draft, launch, 8, 8, hardware)
            draft.set("cluster.devices_per_node", each)
        else:
            describe_cluster(draft, launch, training, each, hardware)
        return
    generating = options.require("--rollout-num-gpus", "rollout.devices")
    draft.set("train.devices", training)
    draft.set("rollout.devices", generating)
    if type(each) is int and type(per_node) is int:
        per_node = max(each, per_node)
    describe_cluster(draft, launch, computed("the devices", operator.add, training, generating), per_node, hardware)


def _pass_on(options: Options, launch: TrainingCommand) -> None:
    """Puts the flags that have no spec key in upstream.args, since train.py itself will run."""
    draft, words = options.draft, []
    has_shape = any(entry == ("mapped", "model.architecture") for entry in draft.entries.values())
    compiled = {"--train-memory-margin-bytes": [str(MEMORY_MARGIN)]}
    if "--num-experts" in options or "--optimizer-cpu-offload" in options:
        compiled["--no-gradient-accumulation-fusion"] = []
    for flag in options.unread():
        is_derived = flag in derived_flags(has_shape) or compiled.get(flag) == options.values[flag]
        if not is_derived and flag in known_flags() and not is_credential_name(flag):
            words += flag_words(flag, options.words(flag, "upstream.args"))
    draft.set("upstream.args", words)
    if (folder := posixpath.dirname(launch.entry)).startswith("/") and folder != SOURCE_FOLDER:
        draft.notes.append(
            f"train.py is the image's, in {SOURCE_FOLDER}. upstream.path names another, such as {folder}."
        )
