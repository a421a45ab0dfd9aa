"""Imports train.py's flags for the batches, the trainer and its optimizer."""

import operator

from vime.importers.options import (
    Options,
    computed,
    import_fused_kernels,
    import_recompute,
)

_KERNEL_FLAGS = (
    *("--use-fused-rmsnorm", "--use-fused-swiglu", "--use-fused-rotary-pos-emb", "--moe-permute-fusion"),
    *("--use-fused-moe-token-permute-and-unpermute", "--no-rope-fusion", "--no-bias-swiglu-fusion"),
)


def import_batches(options: Options) -> None:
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


def import_trainer(options: Options) -> None:
    draft, tensor = options.draft, options.peek("--tensor-model-parallel-size", 1)
    if options.value("--train-backend", "train.backend", "megatron") != "megatron":
        options.refuse("--train-backend", "only Megatron's flags are read")
    if not options.switch("--sequence-parallel", "train.parallel.sequence") and tensor != 1:
        draft.set("train.parallel.sequence", False, options.if_default())
    is_sparse = "--num-experts" in options or options.peek("--expert-model-parallel-size", 1) != 1
    options.copy("--expert-tensor-parallel-size", "train.parallel.expert_tensor", tensor if is_sparse else 1)
    import_recompute(options, "--recompute-granularity")
    if not draft.is_upstream:
        import_fused_kernels(options, {flag: not flag.startswith("--no-") for flag in _KERNEL_FLAGS if flag in options})
    draft.set("train.offload.optimizer", options.switch("--optimizer-cpu-offload", "train.offload.optimizer"))
    key = "train.optimizer.betas"
    betas = [options.value("--adam-beta1", key, 0.9), options.value("--adam-beta2", key, 0.999)]
    draft.set(key, betas, options.if_default("--adam-beta1", "--adam-beta2"))
    options.copy("--max-tokens-per-gpu", "train.max_tokens_per_device")
    if "--attention-dropout" not in options or "--hidden-dropout" not in options:
        draft.notes.append("The script leaves Megatron's dropout of 0.1 on. vime trains without dropout.")
