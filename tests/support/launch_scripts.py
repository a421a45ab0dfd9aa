"""Small launch scripts in the styles of upstream vime, slime and verl. They are parsed, and never run."""

USUAL = """
USUAL=(--input-key prompt --label-key label --apply-chat-template --rollout-shuffle --rollout-batch-size 32
  --n-samples-per-prompt 8 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.98 --eps-clip-high 0.28
  --attention-dropout 0 --hidden-dropout 0 --recompute-granularity full --recompute-method uniform)
"""
TWO_NODES = rf"""#!/bin/bash
HOSTS=${{HOSTS:-2}} EACH=8 ME=$(hostname -i)
source /usr/local/Ascend/ascend-toolkit/set_env.sh
source "$(dirname "$0")/models/qwen3-30B-A3B-npu.sh"
export HCCL_DETERMINISTIC=true HYDRA_FULL_ERROR=1 PYTHONPATH=/opt/Megatron-LM:$PYTHONPATH
if [[ ${{ROLE:-head}} != head ]]; then ray start --address "$HEAD:6379" --block; exit; fi
ray start --head --node-ip-address "$ME" --resources "{{\"NPU\": $EACH}}"
{USUAL}
ENV=$(cat <<JSON
{{"env_vars": {{"ATB_MATMUL_SHUFFLE_K_ENABLE": "0", "MASTER_ADDR": "$ME"}}}}
JSON
)
ray job submit --runtime-env-json="$ENV" -- python3 train.py ${{MODEL_ARGS[@]}} "${{USUAL[@]}}" \
  --actor-num-gpus-per-node $EACH --rollout-num-gpus $(((HOSTS - 1) * EACH)) --rollout-num-gpus-per-engine 4 \
  --hf-checkpoint /models/Qwen3-30B-A3B/ --load /models/Qwen3-30B-A3B --save /shared/out --save-interval 10 \
  --prompt-data /data/dapo.jsonl --rm-type deepscaler --num-rollout 10 --rollout-max-response-len 8192 \
  --tensor-model-parallel-size 4 --sequence-parallel --expert-model-parallel-size 8 \
  --expert-tensor-parallel-size 1 --use-dynamic-batch-size --max-tokens-per-gpu 20480 --optimizer-cpu-offload \
  --vllm-enable-expert-parallel --vllm-max-model-len=20480 --vllm-enable-sleep-mode "$@" 2>&1 | tee "$LOG"
"""
SMALL = rf"""{USUAL}
python3 train.py "${{USUAL[@]}}" --colocate --hf-checkpoint /models/Qwen3-4B --prompt-data /data/a.jsonl \
  --rm-type math --num-rollout 5 --rollout-max-response-len 1024 --tensor-model-parallel-size 2 """
BARE = "python train.py --colocate --hf-checkpoint /m/Qwen3-0.6B --prompt-data /d.jsonl --rm-type math "
BARE += "--num-rollout 5 --rollout-batch-size 8 --rollout-max-response-len 512 "
VERL = r"""DATA=${DATA:-$HOME/data}
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
  data.train_files="['$DATA/dapo-math-17k.parquet']" data.val_files=$DATA/aime-2024.parquet \
  data.train_batch_size=256 data.max_response_length=1024 actor_rollout_ref.model.path=/models/Qwen3-8B \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 actor_rollout_ref.actor.use_kl_loss=True \
  actor_rollout_ref.ref.fsdp_config.param_offload=True actor_rollout_ref.rollout.n=5 \
  actor_rollout_ref.rollout.gpu_memory_utilization=0.6 trainer.logger=['console','wandb'] \
  trainer.test_freq=5 trainer.save_freq=5 trainer.total_epochs=15 """
_POOLS = "actor_rollout_ref.hybrid_engine=False trainer.n_gpus_per_node=6 rollout.n_gpus_per_node=2 "
ONE_STEP_OFF = VERL.replace("verl.trainer", "recipe.one_step_off_policy") + _POOLS
FULLY_ASYNC = VERL.replace("trainer.main_ppo", "experimental.fully_async_policy.fully_async_main") + _POOLS
FULLY_ASYNC += "--config-name=fully_async_ppo_trainer.yaml async_training.trigger_parameter_sync_step=2 "
FULLY_ASYNC += "async_training.require_batches=3 rollout.total_rollout_steps=3840 async_training.partial_rollout=True "


def value_of(job, key):
    for name in key.split("."):
        job = job[name] if isinstance(job, dict) else getattr(job, name)
    return job
