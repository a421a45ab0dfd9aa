"""The flags of slime and upstream vime that have no spec key. The first matching case applies."""

from vime.importers.model import FROM_THE_CONFIG, OTHER_FAMILY, UNREAD_SHAPE
from vime.importers.options import derived, dropped, unsupported

CASES = [
    unsupported("with upstream's train.py, vime runs only GRPO and GSPO", "--advantage-estimator", unless="grpo"),
    unsupported("vime has no critic", "--critic-* --num-critic-only-steps --value-clip"),
    unsupported("train.py has no LoRA, so this is a fork's flag; set train.lora", "--lora-*"),
    unsupported("vime trains all the weights, or adapters", "--*-params-name-list --freeze-indexer"),
    unsupported("vime's loss is a policy loss", "--loss-type", unless="policy_loss"),
    unsupported("vime's optimizer is AdamW", "--optimizer", unless="adam"),
    unsupported("vime's schedules end at 0", "--min-lr --lr-warmup-init", unless="0"),
    unsupported("vime trains without dropout", "--attention-dropout --hidden-dropout", unless="0"),
    unsupported("vime has no auxiliary loss", "--moe-aux-loss-coeff --moe-z-loss-coeff", unless="0"),
    # Each of these needs --moe-aux-loss-coeff, which is 0 by default.
    unsupported("vime has no auxiliary loss", "--moe-router-load-balancing-type", "none aux_loss seq_aux_loss"),
    unsupported("rollout.stop takes texts, and not token ids", "--rollout-stop-token-ids"),
    unsupported("vime sends the weights after every step", "--update-weights-interval", unless="1"),
    unsupported("vime compares rewards within their group, and not across the batch", "--normalize-advantages"),
    unsupported("raw rewards as advantages need algorithm.advantage.function", "--disable-rewards-normalization"),
    unsupported(
        "vime clips the ratio to the trainer's probabilities; algorithm.correction is the nearest",
        "--use-rollout-logprobs",
    ),
    unsupported("algorithm.correction truncates or masks, and takes no function", "--custom-tis-function-path"),
    unsupported("vime has no distillation", "--use-opd --opd-*"),
    unsupported("vime has no routing replay", "--use-routing-replay --use-rollout-routing-replay"),
    unsupported("vime takes a map's `reward`, or else its `score`", "--reward-key --eval-reward-key"),
    unsupported("vime scores each sample by itself", "--group-rm"),
    unsupported("vime does not train draft heads", "--enable-mtp-training --mtp-*"),
    unsupported("vime does not prefer the groups that finish first", "--over-sampling-batch-size --partial-rollout"),
    unsupported(
        "vime has no such hook, or calls it with other arguments: see docs/hooks.md",
        "--custom-* --*-function-path --*-filter-path",
    ),
    unsupported("vime trains on text alone, without images", "--multimodal-keys"),
    unsupported(
        "vime trains and generates in bfloat16",
        "--fp16 --fp8-* --sglang-quantization --sglang-kv-cache-dtype --sglang-dtype --sglang-torchao-config",
    ),
    unsupported("this file is not read", "--sglang-config --vllm-config --megatron-config-path"),
    unsupported(
        "it changes what the engine answers",
        "--sglang-*-parser --sglang-*lora* --sglang-json-model-* --sglang-preferred-sampling-params",
    ),
    unsupported("below 1, it changes which tokens are sampled", "--sglang-speculative-accept-threshold-*", unless="1"),
    unsupported("vime's engines are vLLM's", "--rollout-backend", unless="vllm"),
    OTHER_FAMILY,
    UNREAD_SHAPE,
    FROM_THE_CONFIG,
    derived(
        "vime decides how the trainer computes",
        "--accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend --use-flash-attn --bf16 "
        "--balance-data --use-dynamic-batch-size --use-distributed-optimizer --transformer-impl --qkv-format "
        "--recompute-method --recompute-num-layers --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer "
        "--moe-token-dispatcher-type --moe-grouped-gemm --moe-router-dtype --moe-token-drop-policy --*-fusion "
        "--no-persist-layer-norm --megatron-to-hf-mode --distributed-backend",
    ),
    derived(
        "from placement",
        "--vllm-enable-sleep-mode --vllm-weight-sync-* --no-vllm-weight-sync-* --update-weight-* --offload* "
        "--no-offload-* --train-memory-margin-bytes",
    ),
    derived("from output_root", "--wandb-dir --save-hf --tb-*-name"),
    dropped("vime packs samples up to train.max_tokens_per_device", "--*micro-batch-size --log-probs-* --data-pad-*"),
    dropped("a resume restores the optimizer too", "--no-load-optim --no-load-rng --no-save-optim --finetune"),
    dropped("train.py does not know it either", "--use-transformer-engine --max-num-steps"),
    dropped("it tunes SGLang, and vLLM has no setting that means the same", "--sglang-*"),
    dropped(
        "it only changes speed or memory",
        "--moe-enable-deepep --overlap-* --async-save --recompute-loss-function --prefill-num-servers --router-* "
        "--vllm-router-* --vllm-server-concurrency --distributed-timeout-minutes --use-fault-tolerance "
        "--rollout-health-check-* --num-layers-per-virtual-pipeline-stage --use-distributed-post "
        "--allgather-cp --deterministic-mode --balance-by-flops --release-train --rollout-data-transport "
        "--qwen-gdn-backend",
    ),
    dropped(
        "it only changes logging or checks",
        "--log-* --*wandb* --save-debug-* --dump-details --ci-* --check-weight-update-equal --no-check-for-nan-* "
        "--use-rollout-entropy --memory-snapshot-* --memory-recorder --record-memory-history --profile-target",
    ),
]
