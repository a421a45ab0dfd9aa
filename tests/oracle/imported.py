"""Compares an imported job with the config that Hydra composes for verl from the same words.

`expected_settings` follows verl's code, and uses nothing of the importer's tables.
"""

import json
import math
import re
import subprocess
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.oracle.cases import GROUP_SIZE, NUM_GROUPS, NUM_SAMPLES, by_vime, make_batch
from tests.support.launch_scripts import value_of
from vime.importers.script import import_script, trace_launch
from vime.importers.shell.source import read_script
from vime.spec.loading.loader import load

VERL_PYTHON = Path(__file__).parents[2] / ".venv-verl/bin/python"
AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sample", "seq-mean-token-sum-norm": "constant"}
# What vime lacks must be off in the composed config.
OFF = [
    "algorithm.use_kl_in_reward",
    "algorithm.use_pf_ppo",
    "algorithm.rollout_correction.rollout_rs",
    "critic.enable",
    "algorithm.rollout_correction.rollout_is_batch_normalize",
    "distillation.enabled",
    "reward.reward_model.enable",
    "reward_model.enable",
    "data.custom_cls.path",
    "trainer.critic_warmup",
    "actor.qat.enable",
    "actor.fsdp_config.qat.enable",
    "actor.megatron.qat.enable",
    "actor.megatron.override_transformer_config.moe_aux_loss_coeff",
    "rollout.ignore_eos",
    "actor.megatron.override_transformer_config.fp8",
    "rollout.quantization",
    "rollout.over_sample_rate",
    "model.mtp.enable",
    "rollout.multi_turn.enable",
    "rollout.enable_rollout_routing_replay",
    "model.lora_adapter_path",
    "model.lora.dropout",
]


def ask_verl(side, questions, folder, clone=None):
    """Runs a module of this folder with verl 0.9.1, or with a clone of verl."""
    asked, answered = folder / "questions.json", folder / "answers.json"
    asked.write_text(json.dumps(questions))
    env = {"PYTHONPATH": str(clone or ""), "PYTHONDONTWRITEBYTECODE": "1", "HOME": str(folder)}
    subprocess.run([VERL_PYTHON, "-P", Path(__file__).with_name(side), asked, answered], check=True, env=env)
    return json.loads(answered.read_text())


def filled(text):
    addresses = (f"10.0.{number // 250}.{number % 250 + 1}" for number in range(1000))
    text = re.sub(r"<FILL IN: [^>]*address>", lambda _: next(addresses), text)
    return re.sub(r"<FILL IN: [^>]*>|<path_[\w-]+>", "/x", text)  # some scripts have placeholders of their own


def imported_job(script, folder, env=None, sets=()):
    (folder / "job.yaml").write_text(filled(import_script(script, env=env).as_yaml()))
    return load(folder / "job.yaml", list(sets)).job


def launch_of(script, env=None):
    return trace_launch(script, read_script(script), None, env or {}, ())[1]


def hydra_question(launch, recipes=None):
    text = re.sub(r"(--config-\w+)[=\n]", r"\1=", "\n".join(map(filled, launch.arguments)))
    flags, overrides = dict(re.findall(r"--config-(\w+)=(.*)", text)), re.findall(r"(?m)^[^-\s].*", text)
    package = launch.entry.rpartition(".")[0].replace(".", "/")
    name = package.rpartition("/")[2].replace("policy", "ppo").replace("trainer", "ppo")
    folder = re.sub("^recipe", str(recipes), package.removeprefix("verl/")) + "/config"
    return {"folder": folder, "name": flags.get("name", f"{name}_trainer"), "overrides": overrides}


def at(config, key):
    for name in (f"actor_rollout_ref.{key}" if re.match(r"(actor|rollout|model)\.", key) else key).split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config


def expected_settings(config, entry):
    assert {key: at(config, key) for key in OFF if at(config, key)} == {}
    assert (at(config, "actor.ppo_epochs"), at(config, "rollout.dtype")) == (1, "bfloat16")
    assert at(config, "actor.fsdp_config.model_dtype") in (None, "fp32")
    sampling = {f"rollout.{name}": at(config, f"rollout.{name}") for name in ("temperature", "top_p")}
    parts = (_batches, _optimizer, _loss, _shaping, _model, _layout)
    return sampling | {key: value for part in parts for key, value in part(config, entry).items()}


def _batches(config, entry):
    prompts, group, mini = (at(config, k) for k in ("data.train_batch_size", "rollout.n", "actor.ppo_mini_batch_size"))
    if entry.endswith("dapo.main_dapo") and not at(config, "algorithm.filter_groups.enable"):
        prompts = at(config, "data.gen_batch_size")
    steps = at(config, "trainer.total_training_steps")
    ahead = "one_step_off" in entry or at(config, "trainer.v1.trainer_mode") == "separate_async"
    if stream := config.get("async_training"):
        prompts = mini * stream["require_batches"] * stream["trigger_parameter_sync_step"]
        steps, ahead = config["rollout"]["total_rollout_steps"] // prompts, stream["staleness_threshold"]
    return {
        "rollout.prompts_per_step": prompts,
        "rollout.samples_per_prompt": group,
        "train.samples_per_update": mini * group,
        "train.steps": steps,
        "train.epochs": None if steps else at(config, "trainer.total_epochs"),
        "train.overlap": ahead,
        "rollout.top_k": max(at(config, "rollout.top_k"), 0),
        "rollout.max_response_tokens": at(config, "rollout.response_length"),
        "data.max_prompt_tokens": at(config, "data.max_prompt_length"),
        "data.shuffle": at(config, "data.shuffle"),
        "data.prompt_key": at(config, "data.prompt_key"),
        "data.chat_template": at(config, "data.apply_chat_template_kwargs") or True,
    }


def _optimizer(config, entry):
    optim, strategy = at(config, "actor.optim"), at(config, "actor.strategy")
    more = optim.get("override_optimizer_config") or {}
    megatrons_betas = more.get("adam_beta1", 0.9), more.get("adam_beta2", 0.999)
    warmup = 0 if strategy == "veomni" else max(optim["lr_warmup_steps"], 0)
    warmup = math.ceil(warmup / (at(config, "async_training.trigger_parameter_sync_step") or 1))
    if strategy == "torchtitan":  # whose schedule is vime's only if it is flat, and which always clips at 1
        assert optim["min_lr_factor"] == 1
        more = {"eps": optim["eps"]}
        optim = optim | {"lr_scheduler_type": "constant", "optimizer": optim["name"], "clip_grad": 1}
    schedule = optim.get("lr_decay_style") or optim.get("warmup_style") or optim["lr_scheduler_type"]
    assert schedule == "constant" or not any(map(optim.get, ("min_lr", "min_lr_ratio", "lr_min")))
    assert optim["optimizer"].lower() in ("adam", "adamw")
    settings = {
        **{name: optim[name] for name in ("lr", "weight_decay", "clip_grad")},
        "betas": megatrons_betas if strategy == "megatron" else tuple(optim["betas"]),
        "eps": more.get("adam_eps" if strategy == "megatron" else "eps", 1e-8),
        "schedule": schedule,
        "warmup_steps": warmup
        or int(optim["lr_warmup_steps_ratio"] * (at(config, "trainer.total_training_steps") or 0)),
    }
    return {f"train.optimizer.{name}": value for name, value in settings.items()}


def _loss(config, entry):
    actor, algorithm = config["actor_rollout_ref"]["actor"], config["algorithm"]
    loss, correction = actor["policy_loss"]["loss_mode"].replace("vanilla", "ppo"), algorithm["rollout_correction"]
    by_std = "normalized" if algorithm["norm_adv_by_std_in_grpo"] else "centered"
    settings = {
        "advantage": {"grpo": by_std, "rloo": "leave_one_out"}[algorithm["adv_estimator"]],
        "policy_loss": loss,
        "loss_average": "sample" if loss == "sapo" else AVERAGES[actor["loss_agg_mode"]],
        "entropy_coef": actor["entropy_coeff"],
        "kl_loss_coef": actor["kl_loss_coef"] * actor["use_kl_loss"],
    }
    if settings["kl_loss_coef"]:
        settings["kl_type"] = {"k3+": "k2", "mse": "k2", "kl": "k1"}.get(actor["kl_loss_type"], actor["kl_loss_type"])
    if loss == "sapo":
        settings |= {f"sapo.{name}": actor[name] for name in ("tau_pos", "tau_neg")}
    else:
        settings |= {"clip_low": min(actor["clip_ratio_low"], 1), "clip_high": actor["clip_ratio_high"]}
    has_updates = actor["ppo_mini_batch_size"] != _batches(config, entry)["rollout.prompts_per_step"]
    settings["dual_clip"] = loss == "ppo" and has_updates and actor["clip_ratio_c"]
    assert not (actor["shuffle"] and has_updates)
    if correction["bypass_mode"]:  # docs/import.md has this approximation
        assert "experimental" in entry
        settings |= {"correction.level": "token", "correction.high": 2}
    elif level := correction["rollout_is"]:
        settings |= {"correction.level": level, "correction.high": correction["rollout_is_threshold"]}
    else:
        settings["correction"] = False
    return {f"algorithm.{name}": value for name, value in settings.items()}


def length_penalty(config):
    """The buffer's settings and its end, under the names of whichever version the script has."""
    manager = at(config, "reward_model.reward_manager") or at(config, "reward.reward_manager.name")
    for section in ("reward_model.reward_kwargs", "reward.reward_kwargs"):
        if manager == "dapo" and at(config, f"{section}.overlong_buffer_cfg.enable"):
            return at(config, f"{section}.overlong_buffer_cfg"), at(config, f"{section}.max_resp_len")
    is_on = manager == "dapo" and at(config, "reward_model.overlong_buffer.enable")
    return at(config, "reward_model.overlong_buffer") if is_on else None, at(config, "data.max_response_length")


def has_signed_rewards(config):
    is_custom = at(config, "reward.custom_reward_function.path") or at(config, "custom_reward_function.path")
    return not is_custom and bool(re.search(r"dapo-math-17k(/|\.|$)", str(at(config, "data.train_files")).lower()))


def _shaping(config, entry):
    (buffer, end), settings = length_penalty(config), {"algorithm.overlong": False}
    if buffer:
        tokens = buffer["len"] + at(config, "rollout.response_length") - end
        penalty = buffer["penalty_factor"] * tokens / buffer["len"] / (2 if has_signed_rewards(config) else 1)
        settings = {"algorithm.overlong.buffer_tokens": tokens, "algorithm.overlong.penalty": penalty}
    groups = at(config, "algorithm.filter_groups")
    if not groups["enable"] or "experimental" in entry:
        return settings | {"algorithm.dynamic_sampling": False}
    prompts = "dapo" in entry and groups["max_num_gen_batches"] * at(config, "data.gen_batch_size")
    rounds = math.ceil(prompts / at(config, "data.train_batch_size")) if prompts > 0 else 100
    return settings | {"algorithm.dynamic_sampling.max_rounds": rounds}


def _model(config, entry):
    model = config["actor_rollout_ref"]["model"]
    overrides = model["override_config"].get("model_config", model["override_config"])
    assert not any(value for name, value in overrides.items() if name.endswith("pdrop"))
    kept = {name: value for name, value in overrides.items() if not name.endswith(("pdrop", "attn_implementation"))}
    settings = {"model.path": model["path"].rstrip("/").replace("~", "/x"), "model.config_overrides": kept}
    lora = {"train.lora.rank": model["lora_rank"], "train.lora.alpha": model["lora_alpha"]}
    return settings | (lora if model["lora_rank"] else {"train.lora": None})


def _layout(config, entry):
    settings = {
        "rollout.devices_per_engine": math.prod(
            at(config, f"rollout.{n}_parallel_size") for n in ("tensor_model", "data")
        ),
        "rollout.memory_fraction": at(config, "rollout.gpu_memory_utilization"),
        "train.devices": at(config, "trainer.nnodes") * at(config, "trainer.n_gpus_per_node"),
        "train.backend": "megatron" if at(config, "actor.strategy") == "megatron" else "fsdp",
    }
    if "Qwen3-Next" in at(config, "model.path"):  # which vime trains only with FSDP
        return settings | {"train.backend": "fsdp"}
    if settings["train.backend"] == "megatron":
        names = {"tensor": "tensor_model", "pipeline": "pipeline_model", "context": "context", "expert": "expert_model"}
        return settings | {
            f"train.parallel.{k}": at(config, f"actor.megatron.{n}_parallel_size") for k, n in names.items()
        }
    keys = ("ulysses_sequence", "fsdp_config.ulysses_sequence", "veomni.ulysses", "torchtitan.context")
    return settings | {"train.parallel.context": max(at(config, f"actor.{key}_parallel_size") or 1 for key in keys)}


def differences(job, expected):
    """The keys whose values differ, each with vime's and the expected."""
    ours = {key: value_of(job, key) for key in expected}
    ours["train.samples_per_update"] = (
        job.train.samples_per_update or job.rollout.prompts_per_step * job.rollout.samples_per_prompt
    )
    ours = {key: False if value is None and expected[key] is False else value for key, value in ours.items()}
    return {key: (ours[key], value) for key, value in expected.items() if ours[key] != value}


def compare_gradients(script, config, folder, env=None, clone=None):
    """One update under the script's settings and response limit, by vime and by verl's functions. Returns the error."""
    sizes = [f"rollout.prompts_per_step={NUM_GROUPS}", f"rollout.samples_per_prompt={GROUP_SIZE}"]
    job = imported_job(script, folder, env, [*sizes, "train.samples_per_update=null"])
    batch = make_batch(2, 2, job.rollout.max_response_tokens)
    # These scripts mask no token. vime would take a masked one with a log-probability of 0 for a tool's.
    whole = np.arange(batch.loss_mask.shape[1]) < batch.lengths[:, None]
    batch = replace(batch, rewards=(batch.rewards > 0.5).astype(float), loss_mask=whole)
    if not job.algorithm.dual_clip and job.algorithm.policy_loss == "ppo":  # one update a step
        batch = replace(batch, old_log_probs=batch.log_probs)
    arrays = asdict(replace(batch, rewards=2 * batch.rewards - 1) if has_signed_rewards(config) else batch)
    question = {"batch": {name: values.tolist() for name, values in arrays.items()}, "settings": _for_verl(config)}
    [theirs] = ask_verl("verl_side.py", [question], folder, clone)
    ours = by_vime(job, batch)[0]
    assert np.any(theirs["log_probs_gradient"])
    return max(_error(ours[name], np.array(theirs[name])) for name in ("log_probs_gradient", "entropy_gradient"))


def _error(ours, theirs):
    """Relative to each response's own largest value, since a short response's would hide a long one's."""
    return (np.abs(ours - theirs).max(1) / np.abs(theirs).max(1).clip(1e-30)).max()


def _for_verl(config):
    actor, algorithm = SimpleNamespace(**at(config, "actor_rollout_ref.actor")), config["algorithm"]
    names = "clip_ratio_low clip_ratio_high clip_ratio_c tau_pos tau_neg entropy_coeff kl_loss_type loss_agg_mode"
    (buffer, end), correction = length_penalty(config), algorithm["rollout_correction"]
    return {
        "adv_estimator": algorithm["adv_estimator"],
        "by_std": algorithm["norm_adv_by_std_in_grpo"],
        "loss_mode": actor.policy_loss["loss_mode"],
        "max_resp_len": end,
        "overlong_buffer": buffer and {"log": False} | buffer,
        "correction": correction["rollout_is"] and {n: correction[n] for n in ("rollout_is", "rollout_is_threshold")},
        "actor": {name: getattr(actor, name) for name in names.split()}
        | {"rollout_n": GROUP_SIZE, "kl_loss_coef": actor.kl_loss_coef * actor.use_kl_loss}
        | {"global_batch_info": {"global_batch_size": NUM_SAMPLES, "loss_scale_factor": actor.loss_scale_factor}},
    }
