"""verl's overrides that have no spec key. The first matching case applies."""

from vime.importers.options import derived, dropped, unsupported

_OFF = "false null 0"

CASES = [
    unsupported("vime has no critic", "critic.enable trainer.critic_warmup", unless=_OFF),
    unsupported("vime has no KL penalty in the reward", "algorithm.use_kl_in_reward", unless=_OFF),
    unsupported("vime does not prefer the groups that finish first", "*.over_sample_rate", unless=_OFF),
    unsupported(
        "vime's correction weights tokens, and rejects none",
        "*.rollout_correction.rollout_rs *_veto_threshold",
        unless=_OFF,
    ),
    unsupported("vime does not normalize the correction's weights", "*.rollout_is_batch_normalize", unless=_OFF),
    unsupported("vime has no REINFORCE loss", "*.rollout_correction.loss_type", unless="ppo_clip"),
    unsupported("only algorithm.rollout_correction is read", "*.policy_loss.rollout_correction.*"),
    unsupported("only the synchronous mode of main_ppo is read", "trainer.v1.trainer_mode", unless="sync"),
    unsupported("vime trains all the weights", "*.model.lora_rank *.model.lora.rank *.lora_adapter_path", _OFF),
    unsupported("vime trains on each sample once", "*.actor.ppo_epochs", unless="1"),
    unsupported("vime's optimizer is AdamW", "*.actor.optim.optimizer", unless="adam adamw"),
    unsupported("vime's schedules end at 0", "*.actor.optim.min_lr* *.actor.optim.lr_warmup_init", unless=_OFF),
    unsupported("vime has no auxiliary loss", "*.moe_aux_loss_coeff *.moe_z_loss_coeff", unless=_OFF),
    unsupported("vime always samples", "*.rollout.do_sample", unless="true"),
    unsupported("a response ends at the model's own end token", "*.rollout.ignore_eos", unless=_OFF),
    unsupported(
        "write the loop as rollout.agent, or its tools as functions for rollout.tools (docs/agents.md)",
        "*.multi_turn.enable *.multi_turn.*_path *.agent.default_agent_loop *.agent.agent_loop_*",
        unless=f"single_turn_agent {_OFF}",
    ),
    unsupported("vime does not replay the router", "*.router_replay.mode *_routing_replay", unless=f"disabled {_OFF}"),
    unsupported("vime does not train draft heads", "*.mtp.enable*", unless=_OFF),
    unsupported("vime trains on text alone", "data.image_key data.video_key *.freeze_vision_tower"),
    unsupported("vime has no reward model; a reward's url can call one", "*reward_model.enable", unless=_OFF),
    unsupported("the script sets this under two names", "*.overlong_buffer*.enable", unless=_OFF),
    unsupported(
        "vime scores each sample by itself",
        "reward_model.reward_manager reward.reward_manager.name",
        unless="naive dapo",
    ),
    unsupported("vime reads the data's rows as they are", "data.custom_cls.* data.sampler.*", unless=_OFF),
    unsupported("vime trains without dropout", "*.model.override_config.*_pdrop", unless=_OFF),
    derived("vime decides how the trainer computes", "*.model.override_config.*attn_implementation"),
    unsupported("model.config_overrides has no such key, or takes it one value at a time", "*.model.override_config.*"),
    unsupported("vime trains and generates in bfloat16", "*.dtype *.param_dtype *.torch_dtype", "bfloat16 bf16"),
    unsupported("vime trains and generates in bfloat16", "*.quantization", unless=_OFF),
    unsupported("vime keeps its master weights in float32", "*.actor.fsdp_config.model_dtype", "fp32 float32"),
    unsupported("main_ppo is imported as a colocated job", "*.hybrid_engine", unless="true"),
    unsupported("train.overlap has no such setting", "async_training.* rollout.*"),
    unsupported("without a filter, its effect depends on the version of verl", "data.gen_batch_size"),
    derived("every sample is saved in the output's rollouts/", "trainer.*_data_dir"),
    unsupported("a job resumes from its own output", "trainer.resume_mode", unless="auto disable"),
    dropped(
        "its feature is off, or is listed as unsupported",
        "critic.* algorithm.kl_ctrl.* algorithm.kl_penalty algorithm.gamma algorithm.lam "
        "*.rollout_correction.rollout_rs_* *.rollout_correction.rollout_is* *.model.lora* *_modules *.multi_turn.* "
        "*.mtp.* *reward_model.model* *reward_model.rollout.* *.overlong_buffer* *.max_resp_len "
        "*.policy_loss.*_cov_* *.policy_loss.ppo_kl_coef trainer.resume_from_path trainer.max_critic_ckpt_to_keep",
    ),
    derived(
        "the reference is laid out as the trainer is",
        "actor_rollout_ref.ref.*_parallel_size actor_rollout_ref.ref.strategy *.ref.megatron.*dist_checkpointing*",
    ),
    derived(
        "from placement",
        "*.megatron.*_offload *.free_cache_engine *.enable_sleep_mode *.multi_stage_wake_up *.load_format "
        "*.layered_summon *.checkpoint_engine.* *.rollout.mode *.rollout.name trainer.device",
    ),
    derived(
        "vime decides how the trainer computes",
        "*.use_remove_padding *.use_dynamic_bsz trainer.balance_batch *mbridge *.fsdp_config.* *_fusion "
        "*_transformer_config.use_fused_* "
        "*.recompute_method *.recompute_num_layers *.moe_router_dtype *.moe_token_dispatcher_type *.moe_grouped_gemm "
        "*.use_flash_attn *.attention_backend *.persist_layer_norm *.deallocate_pipeline_outputs "
        "*.override_optimizer_config.over* *.use_precision_aware_optimizer *.optimizer_offload_fraction "
        "*.checkpoint.*_contents data.return_raw_chat",
    ),
    dropped(
        "vime packs samples up to train.max_tokens_per_device", "*_micro_batch_size* *.log_prob_* data.val_batch_size"
    ),
    dropped("it tunes an engine other than vLLM", "*.engine_kwargs.sglang.* *.engine_kwargs.trtllm.*"),
    dropped(
        "it only changes speed or memory",
        "*.use_torch_compile *.entropy_checkpointing *.entropy_from_logits_with_chunking *.use_fused_kernels "
        "*.use_liger *.use_shm *.enable_activation_offload *.nccl_timeout *.moe_enable_deepep *workers "
        "*.virtual_pipeline_model_parallel_size *_in_pipeline_split *.moe_shared_expert_overlap *.use_prefix_grouper "
        "*.rollout.data_parallel_size *.cudagraph_capture_sizes *.skip_tokenizer_init trainer.use_legacy_worker_impl "
        "reward_model.use_reward_loop ray_kwargs.ray_init.num_cpus trainer.use_v1",
    ),
    derived("the image decides which Python runs", "ray_kwargs.ray_init.runtime_env.py_executable"),
    dropped(
        "it only changes logging",
        "*profiler.* *.trace.* *.prometheus.* *.disable_log_stats *.calculate_log_probs trainer.log_val_generations "
        "trainer.project_name",
    ),
    dropped("vime runs no code from a model's folder", "*.trust_remote_code"),
]
