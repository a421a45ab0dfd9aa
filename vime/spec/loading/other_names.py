"""Hints for names from verl, slime and vLLM: the spec's key for each, or the feature that vime lacks.

Without these, a key for a missing feature would be taken for a misspelling of another, as min_p for top_p.
"""

from vime.spec.backends.backend_args import OTHER_KERNEL_SWITCHES
from vime.spec.backends.upstream import derived_flags

# A name counts in any section. One with a dot counts only at the end of that path.
_KEYS = {
    "output_root": "checkpoint.path checkpoint.dir output_dir default_local_dir save_dir",
    "name": "experiment_name",
    "placement": "colocate colocated hybrid_engine",
    "cluster.nodes": "nnodes num_nodes",
    "cluster.kubernetes": "k8s volcano",
    "cluster.platform": "modelarts",
    "cluster.devices_per_node": "n_gpus_per_node gpus_per_node npus_per_node num_gpus_per_node",
    "model.path": "model.name model_name model_path model_name_or_path",
    "model.config_overrides": "override_config hf_overrides rope_scaling rope_theta",
    "model.trust_remote_code": "trust_remote_code",
    "model.chat_template": "custom_chat_template",
    "data.path": "data.name train_files dataset",
    "data.sources": "data.weights datasets",
    "data.max_prompt_tokens": "max_prompt_length prompt_length",
    "data.chat_template": "enable_thinking chat_template_kwargs",
    "reward": "reward_fn reward_model",
    "reward.function": "reward.path reward.name custom_reward_function",
    "reward.processes": "reward.num_workers reward.workers",
    "reward.by": "reward_fn_key",
    "rollout.backend": "rollout.name rollout.engine",
    "rollout.devices_per_engine": "rollout.tensor_parallel_size rollout.tensor_model_parallel_size rollout.tp",
    "rollout.data_parallel": "rollout.data_parallel_size rollout.dp_size rollout.dp",
    "rollout.prompts_per_step": "train_batch_size rollout.batch_size data.batch_size",
    "rollout.samples_per_prompt": "rollout.n n_samples num_generations group_size",
    "rollout.max_response_tokens": "max_response_length response_length max_new_tokens rollout.max_tokens "
    "max_completion_length",
    "rollout.top_k": "rollout_top_k",
    "rollout.stop": "rollout_stop stop_strings stop_words stop_sequences",
    "rollout.max_context_tokens": "max_model_len",
    "rollout.memory_fraction": "gpu_memory_utilization mem_fraction_static",
    "rollout.eager": "enforce_eager",
    "rollout.expert_parallel": "enable_expert_parallel",
    "rollout.engine_args": "engine_kwargs max_num_seqs max_num_batched_tokens enable_chunked_prefill",
    "train.backend": "strategy",
    "train.steps": "total_training_steps max_steps val_only eval_only",
    "train.epochs": "total_epochs",
    "train.samples_per_update": "ppo_mini_batch_size mini_batch_size train.batch_size",
    "train.max_tokens_per_device": "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu",
    "train.recompute": "gradient_checkpointing enable_gradient_checkpointing",
    "train.overlap": "staleness max_staleness staleness_threshold async async_training async_level max_async_level "
    "max_head_offpolicyness max_off_policy_steps partial_rollout",
    "train.fused_kernels": " ".join(("use_fused_kernels", *OTHER_KERNEL_SWITCHES)),
    "train.lora.rank": "lora_rank lora.r lora.dim",
    "train.lora.alpha": "lora_alpha",
    "train.lora.targets": "target_modules",
    "train.parallel.tensor": "tensor_model_parallel_size tensor_parallel_size tp",
    "train.parallel.pipeline": "pipeline_model_parallel_size pp",
    "train.parallel.context": "context_parallel_size ulysses_sequence_parallel_size cp",
    "train.parallel.expert": "expert_model_parallel_size ep",
    "train.offload.optimizer": "optimizer_offload",
    "train.offload.parameters": "param_offload",
    "train.optimizer.lr": "learning_rate",
    "train.optimizer.schedule": "lr_scheduler lr_scheduler_type lr_decay_style warmup_style",
    "train.optimizer.warmup_steps": "lr_warmup_steps lr_warmup_iters lr_warmup_steps_ratio warmup_ratio",
    "train.optimizer.clip_grad": "grad_clip max_grad_norm",
    "algorithm.name": "adv_estimator advantage_estimator",
    "algorithm.advantage": "norm_adv_by_std_in_grpo disable_grpo_std_normalization grpo_std_normalization "
    "scale_rewards",
    "algorithm.advantage.function": "custom_advantage_function_path custom_reward_post_process_path",
    "algorithm.policy_loss": "loss_mode loss_type importance_sampling_level",
    "algorithm.policy_loss.function": "custom_loss_function_path",
    "algorithm.clip_low": "clip_ratio clip_ratio_low eps_clip algorithm.epsilon epsilon_low",
    "algorithm.clip_high": "clip_ratio_high eps_clip_high epsilon_high",
    "algorithm.dual_clip": "clip_ratio_c eps_clip_c algorithm.delta",
    "algorithm.sapo.tau_pos": "sapo_temperature_pos",
    "algorithm.sapo.tau_neg": "sapo_temperature_neg",
    "algorithm.correction": "rollout_correction use_tis custom_tis_function_path vllm_importance_sampling_correction "
    "vllm_importance_sampling_mode",
    "algorithm.correction.level": "rollout_is",
    "algorithm.correction.low": "tis_clip_low",
    "algorithm.correction.high": "tis_clip rollout_is_threshold tis_imp_ratio_cap vllm_importance_sampling_cap",
    "algorithm.dynamic_sampling": "filter_groups over_sampling_batch_size gen_batch_size",
    "algorithm.dynamic_sampling.max_rounds": "max_num_gen_batches",
    "algorithm.dynamic_sampling.function": "dynamic_sampling_filter_path dynamic_sampling.metric",
    "algorithm.overlong": "overlong_buffer overlong_buffer_cfg",
    "algorithm.overlong.buffer_tokens": "overlong.len overlong_buffer_len soft_punish_cache",
    "algorithm.overlong.penalty": "penalty_factor overlong_penalty_factor",
    "algorithm.overlong.mask": "mask_truncated_completions overlong_filtering",
    "algorithm.kl_loss_coef": "use_kl_loss kl_coef algorithm.beta",
    "algorithm.kl_type": "kl_loss_type",
    "algorithm.loss_average": "loss_agg_mode calculate_per_token_loss",
    "eval.data": "val_files eval.path eval.name",
    "eval.every": "test_freq eval_interval",
    "eval.top_k": "eval_top_k",
    "eval.at_start": "val_before_train",
    "eval.max_response_tokens": "eval.max_response_length eval.max_new_tokens eval.max_tokens",
    "eval.samples_per_prompt": "eval.n eval.n_samples",
    "rollout.tools": "multi_turn tool_config_path function_tool_path",
    "rollout.max_turns": "max_assistant_turns max_tool_calling_iterations",
    "checkpoint.every": "save_freq",
    "checkpoint.keep": "max_actor_ckpt_to_keep",
    "checkpoint.best": "save_best metric_for_best_model",
    "save_rollouts": "rollout_data_dir validation_data_dir save_debug_rollout_data log_val_generations",
    "tracking": "logger report_to",
}
# Each feature with its names, and what can be done instead.
_MISSING_FEATURES = {
    "min-p sampling": ("min_p", ""),
    "sampling penalties": ("repetition_penalty presence_penalty frequency_penalty", ""),
    "key for stop tokens": ("stop_token_ids rollout_stop_token_ids", "rollout.stop takes texts"),
    "key for the column of tools": ("tool_key", "a row's `tools` column chooses among rollout.tools"),
    "key for data parallelism": ("parallel.data parallel.dp", "it follows from train.devices"),
    "virtual pipeline": ("virtual_pipeline virtual_pipeline_model_parallel_size vpp", ""),
    "dropout in adapters": ("lora_dropout lora.dropout", ""),
    "optimizer but AdamW": ("optimizer.name optimizer.type", ""),
    "lowest learning rate": ("min_lr min_lr_ratio", ""),
    "second pass over a step's samples": ("ppo_epochs", ""),
    "critic": ("critic gamma lam", ""),
    "whitening of advantages over a batch": ("normalize_advantages", "algorithm.advantage compares within a group"),
    "KL penalty in the reward": ("use_kl_in_reward kl_ctrl kl_penalty", "algorithm.kl_loss_coef puts one in the loss"),
    "rejection sampling": ("rollout_rs rollout_rs_threshold", "`algorithm.correction.mode: mask` is the nearest"),
    "`enable` switch": (
        "dynamic_sampling.enable overlong.enable correction.enable",
        "a map or true turns the section on, and false turns it off",
    ),
    "arguments for a reward function": ("reward_kwargs reward.kwargs", "it can read rollout.generate_args from `args`"),
    "MLflow tracker": ("mlflow", "use tensorboard, wandb or swanlab"),
}
_OTHER_ESTIMATORS = ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "opo", "grpo_passk")
# By the key's last name: other spellings of a choice, and None for a choice that vime lacks.
_CHOICES: dict[str, dict[str, str | None]] = {
    "hardware": dict.fromkeys(("a5", "950", "310p", "910a", "gpu", "cuda")),
    "dtype": {"bf16": "bfloat16", "fp32": "float32", **dict.fromkeys(("float16", "fp16", "half", "fp8", "float8"))},
    "name": dict.fromkeys(("ppo", "gpg", "gmpo", *_OTHER_ESTIMATORS)),
    "advantage": {"grpo": "normalized", "group": "normalized", "dr_grpo": "centered", "none": "centered"}
    | {"rloo": "leave_one_out", **dict.fromkeys(("batch", *_OTHER_ESTIMATORS))},
    "policy_loss": dict.fromkeys(("vanilla", "grpo", "dapo", "dr_grpo", "bnpo", "policy_loss"), "ppo")
    | dict.fromkeys(("gpg", "clip_cov", "kl_cov", "geo_mean", "gmpo")),
    "level": {"seq": "sequence", "geometric": None},
    "mode": dict.fromkeys(("tis", "clip", "token_truncate", "sequence_truncate"), "truncate")
    | dict.fromkeys(("icepop", "token_mask", "sequence_mask"), "mask"),
    "backend": dict.fromkeys(("sglang", "deepspeed", "trtllm")),
    "loss_average": {"token-mean": "token", "dapo": "token", "seq-mean-token-mean": "sample", "grpo": "sample"}
    | {"seq-mean-token-sum-norm": "constant", "dr_grpo": "constant", "seq-mean-token-sum": None},
    "kl_type": {"kl": "k1", "mse": "k2", "abs": None, "full": None},
}


def key_for(path: str) -> str | None:
    """The spec's key for another framework's name."""
    found = [(len(name), key) for key, names in _KEYS.items() for name in names.split() if _ends_with(path, name)]
    return max(found)[1] if found else None


def key_for_flag(name: str) -> str | None:
    """The spec's key or section for one of slime's flags."""
    return derived_flags(False).get(f"--{name.replace('_', '-')}") or None


def missing_feature(path: str) -> str | None:
    """A hint for a key that asks for something that vime lacks."""
    for feature, (names, instead) in _MISSING_FEATURES.items():
        if any(_ends_with(path, name) for name in names.split()):
            return "; ".join(filter(None, [f"vime has no {feature}, so remove the key", instead]))
    return None


def choice_hint(key: str, value: str) -> str | None:
    choices = _CHOICES.get(key, {})
    if value not in choices:
        return None
    return f"did you mean {choices[value]}?" if choices[value] else f"vime has no {value}; choose one of these"


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")
