"""Taking turns on the device, exporting, and what the megatron trainer refuses."""

import contextlib
import math
import shutil
from enum import Enum

import pytest
from safetensors.torch import load_file, save_file

from tests.runtime.megatron.jobs import ALL_OFFLOADS, assert_refused, megatron_job
from tests.support.parity import PlainTrainer, assert_step_matches, largest_difference, make_groups, train
from tests.support.ranks import ForkedRanks, RankError
from vime.runtime.system.errors import JobError
from vime.spec import rules
from vime.spec.models.defaults import with_values

EVERYTHING = {"weights", "gradients", "moments", "reference"}


def held_on_device(rank):
    trainer = rank.trainer
    parts = trainer.optimizer.megatron.chained_optimizers
    kinds = {
        "weights": trainer.policy.gpt.parameters(),
        "gradients": (parameter.main_grad for parameter in trainer.policy.gpt.parameters()),
        "moments": (state["exp_avg"] for part in parts for state in part.state.values()),
        "reference": trainer.reference.gpt.parameters(),
    }
    return {kind for kind, tensors in kinds.items() if any(t.untyped_storage().nbytes() for t in tensors)}


@pytest.mark.heavy
def test_taking_turns_on_the_device_frees_memory_and_changes_nothing(models, tmp_path):
    compiled = megatron_job(models["moe"], 2, expert=2)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        weights, files = ranks.weights(), ranks.saved_files(tmp_path / "everything")
        assert ranks.call(held_on_device) == [EVERYTHING] * 2
        ranks.call("keep_on_device", "weights")
        assert ranks.saved_files(tmp_path / "weights") == files
        assert ranks.call(held_on_device) == [{"weights"}] * 2
        assert largest_difference(ranks.weights(), weights) == 0
        ranks.call("keep_on_device", "nothing")
        assert ranks.saved_files(tmp_path / "nothing") == files
        assert ranks.call(held_on_device) == [set()] * 2
        ranks.call("keep_on_device", "everything")
        assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))


@pytest.mark.heavy
def test_work_in_the_wrong_order_is_refused(models):
    compiled = megatron_job(models["dense"], 1, {"model.dtype": "bfloat16"})
    with ForkedRanks(compiled) as ranks:
        ranks.call("keep_on_device", "weights")
        with pytest.raises(RankError, match="needs everything on the device"):
            train(ranks, make_groups(compiled.job))
        ranks.call("keep_on_device", "nothing")
        with pytest.raises(RankError, match="needs weights on the device"):
            ranks.weights()


def has_host_masters(rank):
    inner = rank.trainer.optimizer.megatron.optimizer
    return inner.gpu_optimizer is None and all(
        master.data_ptr() != shard.data_ptr() for shard, master in inner.param_to_inner_param.items()
    )


@pytest.mark.heavy
def test_offloads_leave_only_the_gradients_on_the_device(models):
    compiled = megatron_job(models["dense"], 1, {"train.offload": ALL_OFFLOADS})
    with ForkedRanks(compiled) as ranks:
        train(ranks, make_groups(compiled.job))
        assert ranks.call(held_on_device) == [{"gradients", "moments"}]
        assert ranks.call(has_host_masters) == [True]  # so the moments are the host's


@pytest.mark.heavy
def test_a_gradient_that_is_not_finite_leaves_no_trace(models):
    compiled = megatron_job(models["dense"], 2, pipeline=2)
    groups = make_groups(compiled.job)
    groups[0][0][0].reward = math.nan
    with ForkedRanks(compiled) as ranks:
        with pytest.raises(JobError, match="not finite"):
            train(ranks, groups)
        assert_step_matches(ranks, PlainTrainer(compiled.job), make_groups(compiled.job))


def settings_in_use(rank):
    config = rank.trainer.policy.gpt.config
    return config.recompute_method, config.attention_backend.name


@pytest.mark.heavy
def test_backend_arguments_reach_the_model(models):
    arguments = {"recompute_method": "block", "attention_backend": "unfused"}
    compiled = megatron_job(models["dense"], 1, {"train.backend_args": arguments, "train.recompute": "full"})
    with ForkedRanks(compiled) as ranks:
        assert ranks.call(settings_in_use) == [("block", "unfused")]
        assert_step_matches(ranks, PlainTrainer(compiled.job), make_groups(compiled.job))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recompute_metod": "block"}, "did you mean recompute_method"),
        ({"rotary_base": 5}, "set rope_theta in model.config_overrides"),
        ({"hidden_dropout": 0.1}, "is set by vime, to 0.0"),
        ({"moe_router_score_function": "sigmoid"}, "would change the model in the trainer alone"),
        ({"virtual_pipeline_model_parallel_size": 2}, "vime has no virtual pipeline; remove it"),
        ({"fine_grained_activation_offloading": True}, "that vime does not use"),
        ({"deterministic_mode": "very"}, "is 'very': .*boolean"),
        ({"recompute_num_layers": 2}, "does nothing unless train.recompute is full"),
        ({"moe_router_dtype": "fp64"}, "the model has no experts"),
        ({"attention_backend": "fast"}, "not one of flash"),
        ({"apply_rope_fusion": True}, "Megatron refuses these settings: apply_rope_fusion"),
    ],
)
def test_bad_backend_arguments_are_refused(models, arguments, message):
    assert_refused(megatron_job(models["dense"], 1, {"train.backend_args": arguments}), f".*{message}")


def verdicts_by_setting(rank):
    """For each of the provider's settings, at the value that it has: whether lint and the trainer refuse it."""
    from vime.runtime.trainers.megatron.provider import make_provider

    trainer, verdicts = rank.trainer, {}
    for name, value in vars(trainer.provider).items():
        written = value.name if isinstance(value, Enum) else value
        job, original = with_values(trainer.job, {"train.backend_args": {name: written}}), trainer.original
        by_lint, by_trainer = any(found.key == f"train.backend_args.{name}" for found in rules.check(job)), True
        with contextlib.suppress(JobError):
            make_provider(original, job, rank.device.prepare_megatron())
            by_trainer = False
        verdicts[name] = by_lint, by_trainer
    return verdicts


@pytest.mark.heavy
def test_lint_refuses_exactly_the_backend_arguments_that_the_trainer_does(models):
    changes = {"train.recompute": "full", "model.architecture": str(models["moe"] / "config.json")}
    with ForkedRanks(megatron_job(models["moe"], 1, changes)) as ranks:
        (verdicts,) = ranks.call(verdicts_by_setting)
    assert [name for name, (by_lint, by_trainer) in verdicts.items() if by_lint != by_trainer] == []
    assert (verdicts["recompute_method"], verdicts["layernorm_epsilon"]) == ((False, False), (True, True))


@pytest.mark.heavy
def test_a_split_that_cannot_work_is_refused(models):
    assert_refused(megatron_job(models["dense"], 3, tensor=3), "Megatron refuses .*num_attention_heads")
    assert_refused(megatron_job(models["moe"], 2, tensor=2, sequence=False), ".* needs train.parallel.sequence")


@pytest.mark.heavy
def test_weights_that_do_not_fit_are_refused(models, tmp_path):
    other = {"model.reference": models["tied"]}
    assert_refused(megatron_job(models["dense"], 1, other), ".* do not fit model.path: num_layers is 4, not 2")
    shutil.copytree(models["dense"], tmp_path, dirs_exist_ok=True)
    compiled, file = (
        megatron_job(models["dense"], 1, {"model.weights": tmp_path}),
        tmp_path / "model.safetensors",
    )
    weights = load_file(models["dense"] / file.name)
    name = "model.layers.1.self_attn.k_proj.weight"
    save_file(weights | {name: weights[name][:1].clone()}, file)
    assert_refused(compiled, rf"{name} is \[1, 64\] in \S+, but config.json makes it \[64, 64\]")
    save_file({key: tensor for key, tensor in weights.items() if key != name}, file)
    assert_refused(compiled, f"cannot read {name}")
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(compiled, "cannot read .* is the download whole")
