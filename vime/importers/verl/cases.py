"""verl's overrides that have no spec key. The first matching case applies.

A pattern with a star must not reach a key that changes what is learnt. An unknown key is unsupported.
"""

from vime.importers.options import derived, dropped, unsupported

_OFF = "false null 0"
_BFLOAT16 = "vime trains and generates in bfloat16"

_WHAT_IS_LEARNT = [
    unsupported("vime has no critic", "critic.enable trainer.critic_warmup", unless=_OFF),
    unsupported("vime has no distillation", "distillation.enabled", unless=_OFF),
    unsupported("vime has no KL penalty in the reward", "algorithm.use_kl_in_reward", unless=_OFF),
    unsupported("vime does not resample by reward", "algorithm.use_pf_ppo", unless=_OFF),
    unsupported(
        "vime does not prefer the groups that finish first", "*.over_sample_rate *.use_fire_sampling", unless=_OFF
    ),
    unsupported(
        "vime's correction weights tokens, and rejects none",
        "*.rollout_correction.rollout_rs *_veto_threshold",
        unless=_OFF,
    ),
    unsupported("vime does not normalize the correction's weights", "*.rollout_is_batch_normalize", unless=_OFF),
    unsupported(
        "vime has no REINFORCE loss", "*_correction.loss_type *_correction.use_policy_gradient", f"ppo_clip {_OFF}"
    ),
    unsupported("vime clips the ratio to the trainer's probabilities", "*.actor.use_rollout_log_probs", unless=_OFF),
    unsupported("only algorithm.rollout_correction is read", "*.policy_loss.rollout_correction.*"),
    unsupported("vime generates ahead only on devices of its own", "trainer.v1.trainer_mode", unless="sync"),
    unsupported("vime's adapters start from zero; merge this one into the model", "*.model.lora*adapter_path"),
    unsupported("vime trains on each sample once", "*.actor.ppo_epochs", unless="1"),
    unsupported("vime fills a step's updates in the order of the rows", "*.actor.shuffle", unless=_OFF),
    unsupported("vime's optimizer is AdamW", "*.actor.optim.optimizer *.actor.optim.name", unless="adam adamw"),
    unsupported("vime's optimizer is AdamW", "*.actor.optim.optimizer_impl", unless="torch.optim"),
    unsupported(
        "vime's schedules start and end at 0",
        "*.actor.optim.min_lr* *.actor.optim.lr_min *.actor.optim.lr_warmup_init *.actor.optim.lr_start",
        unless=_OFF,
    ),
    unsupported("vime's schedules last the whole job", "*.actor.optim.lr_decay_ratio", unless="1"),
    unsupported("vime's cosine is half a cycle", "*.actor.optim.num_cycles", unless="0.5"),
    unsupported("vime's weight decay is constant", "*.actor.optim.weight_decay_incr_style", unless="constant"),
    unsupported(
        "vime has no auxiliary loss",
        "*.moe_aux_loss_coeff *.moe_z_loss_coeff *.moe_router_load_balancing_type *.moe_router_bias_update_rate",
        unless=f"none {_OFF}",
    ),
    unsupported("vime always samples", "*.rollout.do_sample", unless="true"),
    unsupported("a response ends at the model's own end token", "*.rollout.ignore_eos", unless=_OFF),
    unsupported("vime has no repetition penalty", "*.rollout.repetition_penalty", unless="1"),
    unsupported(
        "write the loop as rollout.agent, or its tools as functions for rollout.tools (docs/agents.md)",
        "*.multi_turn.enable *.multi_turn.*_path *.agent.default_agent_loop *.agent.agent_loop_*",
        unless=f"single_turn_agent {_OFF}",
    ),
    unsupported("vime has no routing replay", "*.router_replay.mode *_routing_replay", unless=f"disabled {_OFF}"),
    unsupported("vime does not train draft heads", "*.mtp.enable*", unless=_OFF),
    unsupported(
        "vime trains on text alone, without images",
        "data.image_* data.video_key data.audio_key data.mm_processor_kwargs.* *.freeze_vision_tower",
        unless=_OFF,
    ),
    unsupported("vime has no reward model; a reward's url can call one", "*reward_model.enable", unless=_OFF),
    unsupported("vime runs no code for a reward; a function or a url can", "*sandbox_fusion.url"),
    unsupported("the script sets this under two names", "*.overlong_buffer*.enable", unless=_OFF),
    unsupported(
        "vime scores each sample by itself",
        "reward_model.reward_manager reward.reward_manager.name",
        unless="naive dapo",
    ),
    unsupported("vime reads the data's rows as they are", "data.custom_cls.* data.sampler.* data.datagen.*", _OFF),
    unsupported("vime reads all rows; give it a file with fewer", "data.*_max_samples", unless="-1"),
    unsupported("vime always generates, and replays no saved rollouts", "*skip*.enable *.skip_rollout", unless=_OFF),
    unsupported("vime trains without dropout", "*.override_config.*_pdrop *_config.*_dropout", unless=_OFF),
    derived("vime decides how the trainer computes", "*.model.override_config.*attn_implementation"),
    unsupported("model.config_overrides has no such key, or takes it one value at a time", "*.model.override_config.*"),
    unsupported(_BFLOAT16, "*.dtype *.param_dtype *.torch_dtype", "bfloat16 bf16"),
    unsupported(_BFLOAT16, "*.quantization *.qat.enable *.fp8 *.fp8_param *.fp8_recipe", unless=_OFF),
    unsupported(
        "vime keeps its master weights and optimizer in float32",
        "*.actor.fsdp_config.model_dtype *.actor.optim.*_dtype *.actor.veomni.mixed_precision",
        unless="fp32 float32 true",
    ),
    unsupported("verl has no such key either; write model_engine without a prefix", "*.actor.model_engine"),
    unsupported("main_ppo is imported as a colocated job", "*.hybrid_engine", unless="true"),
    unsupported("vime's engines have no pipeline", "*.rollout.pipeline_model_parallel_size", unless="1"),
    unsupported("without a filter, its effect depends on the version of verl", "data.gen_batch_size"),
    unsupported("a job resumes from its own output", "trainer.resume_mode", unless="auto disable"),
]
_THE_REST = [
    dropped(
        "its feature is off, or is listed as unsupported",
        "critic.* algorithm.kl_ctrl.* algorithm.kl_penalty algorithm.gamma algorithm.lam algorithm.pf_ppo.* "
        "*.rollout_correction.rollout_rs_* *.rollout_correction.rollout_is* *.model.lora* *.model.*_modules "
        "*.multi_turn.* *.mtp.* *reward_model.model* *reward_model.rollout.* *reward_model.enable_resource_pool "
        "*reward_model.n_gpus_per_node *reward_model.nnodes *sandbox_fusion.* *.overlong_buffer* *.max_resp_len "
        "*.policy_loss.*_cov_* *.policy_loss.ppo_kl_coef trainer.resume_from_path trainer.max_critic_ckpt_to_keep "
        "distillation.* *.qat.* *.router_replay.* skip.* *.rollout.skip.* *.skip_dump_dir *.actor.data_loader_seed "
        "trainer.v1.colocate_async.* trainer.v1.separate_async.num_* trainer.v1.separate_async.parameter_sync_step",
    ),
    derived("train.overlap bounds the age of every sample", "trainer.v1.sampler.max_off_policy_*"),
    derived("from train.steps or train.epochs", "*.actor.optim.total_training_steps"),
    derived("every sample is saved in the output's rollouts/", "trainer.*_data_dir"),
    derived(
        "the reference is laid out as the trainer is",
        "actor_rollout_ref.ref.*_parallel_size actor_rollout_ref.ref.strategy *.ref.megatron.*dist_checkpointing* "
        "*.ref.fsdp_config.* *.ref.veomni.* *.ref.torchtitan.*",
    ),
    derived(
        "from train.parallel, which has verl's own key for it",
        "*_transformer_config.*_parallel_size *_transformer_config.sequence_parallel *.ref.megatron.sequence_parallel",
    ),
    derived(
        "from the model's config.json",
        "*_transformer_config.normalization *_transformer_config.swiglu *_transformer_config.multi_latent_attention "
        "*_transformer_config.moe_router_enable_expert_bias",
    ),
    derived(
        "from placement",
        "*.megatron.*_offload *.fsdp_config.grad_offload *.free_cache_engine *.enable_sleep_mode *.load_format "
        "*.multi_stage_wake_up *.layered_summon *.checkpoint_engine.* *.update_weights_bucket_megabytes "
        "*.rollout.mode *.rollout.name trainer.device",
    ),
    derived(
        "vime decides how the trainer computes",
        "*.use_remove_padding *.use_dynamic_bsz trainer.balance_batch *mbridge *_fusion *.pad_to_length* "
        "*_transformer_config.use_fused_* *.use_naive_l2norm *.context_parallel_algo *.use_distributed_optimizer "
        "*.use_megatron_fsdp *.fsdp_config.fsdp_size *.fsdp_config.strategy *.fsdp_config.wrap_policy.* "
        "*.offload_policy *.reshard_after_forward *.forward_prefetch *.use_orig_params *.mixed_precision.* "
        "*.turbo_config.* *.recompute_method *.recompute_num_layers *.recompute_modules *.moe_router_dtype "
        "*.moe_token_dispatcher_type *.moe_grouped_gemm *.use_flash_attn *.attention_backend *.persist_layer_norm "
        "*.deallocate_pipeline_outputs *.override_optimizer_config.overlap_* *.use_precision_aware_optimizer "
        "*.optimizer_offload_fraction *.checkpoint.*contents *.checkpoint.strict *.checkpoint.async_save "
        "data.return_raw_* data.return_full_prompt data.return_multi_modal_inputs *.veomni.*_implementation "
        "*.veomni.fsdp_size *.veomni.expert_parallel_size *.veomni.enable_* *.torchtitan.attn_type "
        "*.torchtitan.spmd_backend",
    ),
    dropped(
        "vime packs samples up to train.max_tokens_per_device", "*_micro_batch_size* *.log_prob_* data.val_batch_size"
    ),
    dropped(
        "it tunes an engine other than vLLM",
        "*.engine_kwargs.sglang.* *.engine_kwargs.trtllm.* *.rollout.moe_tensor_parallel_size",
    ),
    dropped(
        "it only changes speed or memory",
        "*.use_torch_compile *.entropy_checkpointing *.entropy_from_logits_* *.use_fused_kernels *.tiled_mlp.* "
        "*.fused_kernel_options.* *.use_liger *.use_shm *.enable_activation_offload *.nccl_timeout *workers "
        "*.moe_enable_deepep *.virtual_pipeline_model_parallel_size *_in_pipeline_split *.moe_shared_expert_overlap "
        "*.pipeline_model_parallel_layout *.dynamic_context_parallel *.max_seqlen_per_dp_cp_rank *.use_prefix_grouper "
        "*.cudagraph_capture_sizes *.skip_tokenizer_init *.standalone_gpu_memory_utilization *.full_determinism "
        "trainer.use_legacy_worker_impl reward_model.use_reward_loop *ray_init.num_?pus trainer.use_v1 "
        "transfer_queue.* trainer.ray_wait_register_center_timeout trainer.v1.separate_async.hybrid_rollout.* "
        "async_training.use_trainer_do_validate async_training.*dynamic_* async_training.concurrent_samples_*",
    ),
    derived("the image decides which Python runs", "ray_kwargs.ray_init.runtime_env.py_executable"),
    dropped("the order of an evaluation's rows does not change its score", "data.validation_shuffle"),
    dropped(
        "vime keeps checkpoints in its output, by checkpoint.keep",
        "trainer.default_hdfs_dir trainer.del_local_ckpt_after_load trainer.remove_previous_ckpt_in_save "
        "trainer.esi_redundant_time",
    ),
    dropped(
        "it only changes logging",
        "*profiler.* *.trace.* *.prometheus.* *.disable_log_stats *.calculate_log_probs *.calculate_entropy "
        "*.calculate_sum_pi_squared *val_generations* trainer.project_name *timeline_json_file hydra.run.* "
        "hydra.output_subdir hydra.job_logging.*",
    ),
    unsupported("train.overlap has no such setting", "async_training.* rollout.*"),
]
CASES = [*_WHAT_IS_LEARNT, *_THE_REST]
